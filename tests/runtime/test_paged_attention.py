"""`tuner.paged_attention` and `tuner.append_kv`, by generated kernels and by torch."""

import pytest
import torch

import tuner
from tuner.ops import get_operator

FP8 = torch.float8_e4m3fn
SCALED = {"kv_dtype": "fp8", "k_scale": "head", "v_scale": "tensor"}
TUNED = [
    ("paged_attention", "4x16x4x2x4x64x32", {"causal": True, "q_starts": True}),
    ("append_kv", "8x2x4x32", {}),
    ("append_kv", "8x2x4x32", SCALED),
]


def workloads_on(target):
    return [get_operator(op).workload(shape, "fp16", own) for op, shape, own in TUNED]


@pytest.fixture(params=["tvm", "torch"])
def served(request, databases, target, monkeypatch):
    """A call runs on that backend, or raises. Tensors are made on the target."""
    monkeypatch.setenv("TUNER_DB", str(databases(target)))
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    monkeypatch.setenv("TUNER_BACKENDS", request.param)
    with torch.device(target):
        yield


def contiguous(q, k, v):
    """One sequence's attention on torch, for tensors of [tokens, heads, dim]."""
    q, k, v = (t.double().transpose(0, 1) for t in (q, k, v))
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q[None], k[None], v[None], seen, enable_gqa=True)[0].transpose(0, 1).half()


@pytest.mark.usefixtures("served")
def test_a_mixed_batch_on_shuffled_and_shared_pages_of_a_strided_cache():
    """The cache and the table are far larger than the tuned ones, and all garbage."""
    k_cache, v_cache = torch.full((900, 2, 2, 16, 32), torch.nan).half().transpose(2, 3).unbind(1)
    table = torch.full((4, 300), 2**40)
    table[0, :3], table[1, :2], table[3, 0] = torch.tensor([7, 899, 0]), torch.tensor([7, 3]), 40
    lens, starts = torch.tensor([37, 17, 0, 9]), torch.tensor([0, 20, 21, 23, 32])
    k, v = torch.randn(2, 4, 37, 2, 32).half()
    k[1, :16], v[1, :16] = k[0, :16], v[0, :16]
    for at, count in enumerate(lens.tolist()):
        slots = table[at, torch.arange(37) // 16] * 16 + torch.arange(37) % 16
        tuner.append_kv(k[at], v[at], k_cache, v_cache, slots.where(torch.arange(37) < count, -1))
    q = torch.randn(35, 8, 32).half()[:, 2:6]
    expected = torch.zeros_like(q)
    for at in (0, 1, 3):
        own = slice(starts[at], starts[at + 1])
        expected[own] = contiguous(q[own], k[at, : lens[at]], v[at, : lens[at]])
    got = tuner.paged_attention(q, k_cache, v_cache, table, lens, starts)
    torch.testing.assert_close(got, expected, rtol=3e-3, atol=3e-3)
    assert int(k_cache.isfinite().sum()) == (37 + 1 + 9) * 2 * 32


@pytest.mark.usefixtures("served")
def test_an_fp8_cache_gets_scaled_values_that_saturate():
    cache, (k, v) = torch.ones(2, 3, 16, 2, 32).to(FP8), torch.randn(2, 4, 2, 32).half()
    k[0, 0, 0], k_scale, expected = 1e4, torch.tensor([0.5, 0.02]), cache.float().flatten(1, 2)
    for slots in ([-1] * 4, [47, -1, 0, -5]):
        tuner.append_kv(k, v, *cache, torch.tensor(slots).int(), k_scale=k_scale, v_scale=0.25)
    scaled = torch.stack([k.float() / k_scale[:, None], v.float() * 4])
    expected[:, [47, 0]] = scaled[:, ::2].clamp(-448, 448).to(FP8).float()
    assert torch.equal(cache.float().flatten(1, 2), expected)
    assert expected[0, 47, 0, 0] == 448


@pytest.mark.usefixtures("served")
@pytest.mark.parametrize("target", ["cpu"])  # a GPU's kernel traps, as torch's does
def test_a_slot_past_the_cache_is_refused_with_nothing_written():
    cache, new = torch.zeros(2, 3, 16, 2, 32).half(), torch.ones(2, 2, 2, 32).half()
    with pytest.raises(IndexError, match="slot 48 is out of bounds for 48 slots"):
        tuner.append_kv(*new, *cache, torch.tensor([0, 48]))
    assert not cache.any()


@pytest.mark.gpu
@pytest.mark.usefixtures("served")
@pytest.mark.parametrize("target", ["cuda"])
def test_a_graph_follows_its_lengths():
    q, cache = torch.randn(9, 4, 32).half(), torch.randn(2, 99, 16, 2, 32).half()
    table, lens, starts = torch.randint(99, (2, 64)), torch.tensor([9, 30]), torch.tensor([0, 8, 9])
    before = tuner.paged_attention(q, *cache, table, lens, starts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = tuner.paged_attention(q, *cache, table, lens, starts)
    lens[0], starts[1] = 1000, 1
    graph.replay()
    assert torch.equal(replayed, tuner.paged_attention(q, *cache, table, lens, starts))
    assert not torch.equal(replayed, before)


@pytest.mark.parametrize(("batch", "tokens", "width"), [(0, 0, 2), (0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_empty_sizes(batch, tokens, width):
    q, cache, table = torch.ones(tokens, 2, 4), torch.ones(3, 2, 1, 4), torch.ones(batch, width)
    starts = torch.arange(batch + 1).clamp(max=tokens)
    got = tuner.paged_attention(q, cache, cache, table.int(), torch.ones(batch).int(), starts)
    assert torch.equal(got, torch.zeros_like(q))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(1, 2, 4, 8)}, r"it must be \[tokens, heads, dim\]"),
        ({"q": torch.ones(3, 4, 8)}, "3 tokens for 2 sequences, so q_starts must be given"),
        ({"k_cache": torch.ones(5, 16, 16)}, r"must be \[pages, page, kv_heads, 8\] to match q"),
        ({"k_cache": None}, "k_cache must be a torch.Tensor, not None"),
        ({"v_cache": torch.ones(5, 2, 16, 8)}, r"must be \[5, 16, 2, dim\] to match k_cache"),
        ({"k_cache": torch.ones(5, 16, 2, 8).half()}, "must match q, torch.float32, or be"),
        ({"block_table": torch.ones(2, 3)}, "block_table has dtype torch.float32"),
        ({"kv_lens": torch.ones(3).int()}, r"it must be \(2,\) to match block_table"),
        ({"q_starts": torch.ones(2).int()}, r"q_starts has shape \(2,\); it must be \(3,\)"),
        ({"sinks": torch.ones(2)}, r"sinks has shape \(2,\); it must be \(4,\)"),
        ({"v_scale": torch.ones(3)}, r"it must be one value, or \(2,\)"),
        ({"k_scale": 0.0}, "k_scale is 0.0; it must be above zero"),
        ({"score_mod": max}, "must come from @tuner.score_mod"),
        ({"score_mod": "table(0,0)", "score_table": torch.ones(3)}, "a row for each head"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = dict.fromkeys(("k_cache", "v_cache"), torch.ones(5, 16, 2, 8))
    given |= {"q": torch.ones(2, 4, 8), "block_table": torch.ones(2, 3).int()}
    with pytest.raises((ValueError, TypeError), match=message):
        tuner.paged_attention(**given | {"kv_lens": torch.ones(2).int()} | change)
