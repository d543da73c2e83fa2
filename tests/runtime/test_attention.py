"""`tuner.attention`, by generated kernels and by torch."""

import os

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import tuner
from tests.helpers import cli_json
from tuner.ops import get_operator

SHAPE = 2, 4, 2, 24, 40, 64
MASKED = {"causal": True, "window": 9, "kv_starts": True, "kv_lens": True}
DTYPES = {"cpu": torch.float32, "cuda": torch.float16}


def workloads_on(target):
    return [
        get_operator("attention").workload(SHAPE, DTYPES[target], options)
        for options in ({}, MASKED)
    ]


@pytest.fixture(params=["tvm", "torch"])
def draw(request, databases, target, monkeypatch):
    """Makes q, k and v; a call then runs on that backend, or raises."""
    monkeypatch.setenv("TUNER_DB", str(databases(target)))
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    monkeypatch.setenv("TUNER_BACKENDS", request.param)

    def tensors(batch=2, queries=24, keys=40):
        shapes = (batch, 4, queries, 64), *[(batch, 2, keys, 64)] * 2
        return [torch.randn(shape, device=target).to(DTYPES[target]) for shape in shapes]

    return tensors


def assert_attends(got, q, k, v, **keywords):
    wide = (t.double() for t in (q, k, v))
    expected = scaled_dot_product_attention(*wide, enable_gqa=True, **keywords).nan_to_num()
    assert (got.dtype, got.is_contiguous()) == (q.dtype, True)
    error = 3e-3 if q.is_cuda else 1e-5
    torch.testing.assert_close(got.double(), expected, rtol=error, atol=error)


def test_any_layout_scale_and_nearby_size(draw, target, monkeypatch):
    if (target, os.environ["TUNER_BACKENDS"]) == ("cuda", "torch"):
        monkeypatch.setenv("TUNER_ON_MISS", "ignore")  # cuDNN's records serve no other length
    q, k, v = draw(3, 31, 29)
    assert_attends(tuner.attention(q, k, v, scale=0.3), q, k, v, scale=0.3)
    for relaid in (
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.mT.contiguous().mT,
        lambda t: t[:1].expand_as(t),
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    ):
        tensors = [relaid(t) for t in (q, k, v)]
        assert_attends(tuner.attention(*tensors), *tensors)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_padded_batch_in_a_part_filled_cache(draw, target, dtype):
    q, k, v = draw()
    starts, lens = torch.tensor([[0, 40], [19, 30]], dtype=dtype, device=target).T
    key, query = torch.arange(40, device=target), torch.arange(24, device=target)[:, None]
    last = lens[:, None, None] - 24 + query
    mask = (key >= starts[:, None, None]) & (key <= last) & (key > last - 9)
    dirty = [t.masked_fill(~mask.any(1)[:, None, :, None], 7) for t in (k, v)]
    for t in dirty:
        t[1, :, :19] = t[1, :, 30:] = torch.nan
    got = tuner.attention(q, *dirty, causal=True, window=9, kv_starts=starts, kv_lens=lens)
    assert_attends(got, q, k, v, attn_mask=mask[:, None])
    assert not got[1, :, :13].any()


def test_out_may_be_the_queries(draw):
    q, k, v = draw()
    out = q.clone()
    assert tuner.attention(out, k, v, out=out) is out
    assert_attends(out, q, k, v)


def test_a_loaded_kernel_has_the_usual_scale(draw, target):
    kernel = tuner.load("attention", SHAPE, DTYPES[target], device=target)
    q, k, v = draw(1, 5, 300)
    assert_attends(kernel(q, k, v), q, k, v)
    assert_attends(kernel(q, k, v, scale=0.2), q, k, v, scale=0.2)


@pytest.mark.parametrize("sizes", [(0, 24, 40), (2, 0, 40), (2, 24, 0)])
def test_empty_sizes(draw, sizes):
    q, k, v = draw(*sizes)
    assert torch.equal(tuner.attention(q, k, v, causal=True), torch.zeros_like(q))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda"])
def test_a_graph_follows_its_bounds(draw):
    tensors, bounds = draw(), torch.tensor([[0, 3], [40, 30]], dtype=torch.int32, device="cuda")

    def call():
        return tuner.attention(
            *tensors, causal=True, window=9, kv_starts=bounds[0], kv_lens=bounds[1]
        )

    before = call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = call()
    bounds[1] -= 5
    graph.replay()
    assert torch.equal(replayed, call())
    assert not torch.equal(replayed, before)


def test_128k_keys(draw, target):
    q, k, v = draw(1, 2, 2**17)
    assert_attends(tuner.load("attention", SHAPE, q.dtype, device=target)(q, k, v), q, k, v)


def test_a_gradient_passes_rows_that_see_no_key():
    tensors = [torch.randn(1, 1, n, 4, requires_grad=True) for n in (4, 2, 2)]
    got = tuner.attention(*tensors, causal=True)
    expected = scaled_dot_product_attention(tensors[0][:, :, 2:], *tensors[1:], is_causal=True)
    assert not got[:, :, :2].any()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in (got, expected)))


def test_counts_are_listed_beside_times(databases):
    rows = cli_json("db", "show", "--db", databases("cpu"))
    assert {row["backend"] for row in rows} == {"tvm", "torch"}
    for row in rows:
        counts = row["traffic_bytes"], row["synchronisations"]
        assert min(counts) > 0 if row["backend"] == "tvm" else counts == (None, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(4, 3, 8)}, r"q has shape \(4, 3, 8\); it must be \[batch"),
        ({"q": torch.ones(1, 3, 3, 8)}, "3 heads, which is no multiple of the 2"),
        ({"q": torch.ones(1, 4, 3, 16)}, r"k has shape .* must be \[1, kv_heads, keys, 16\]"),
        ({"q": [1.0]}, "q must be a"),
        ({"v": torch.ones(1, 2, 6, 8)}, "v has shape"),
        ({"v": torch.ones(1, 2, 5, 8).half()}, "v has dtype"),
        ({"kv_lens": torch.ones(1)}, "kv_lens has dtype torch.float32"),
        ({"kv_lens": 5}, "kv_lens must be a"),
        ({"kv_starts": torch.ones(2).int()}, r"kv_starts has shape \(2,\); it must be \(1,\)"),
        ({"scale": 0}, "scale is 0; it must be above zero"),
        ({"window": 0}, "window must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = {"q": torch.ones(1, 4, 3, 8), "k": torch.ones(1, 2, 5, 8), "v": torch.ones(1, 2, 5, 8)}
    with pytest.raises((ValueError, TypeError), match=message):
        tuner.attention(**given | change)
