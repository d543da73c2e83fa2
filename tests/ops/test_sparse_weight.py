"""Patterns, packing, and the saved form."""

import copy

import pytest
import safetensors.torch
import torch
from hypothesis import given, strategies as st

import tuner
from tests.helpers import GEMM, ROOT, same_bits, script, values_of
from tuner.ops.core import low_precision
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import SPARSE_DTYPES
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import PATTERNS, lift, parse_sparsity

FIXTURE = ROOT / "tests/ops/fixtures/sparse_v1.safetensors"


def drawn(n, k, dtype, device="cpu"):
    values = torch.randn(n, k, device=device) * 3
    return (
        low_precision.encode(values, dtype)
        if dtype in low_precision.LARGEST
        else values.to(DTYPES[dtype].torch)
    )


def lifted_values(w):
    n, k, dtype, pattern = w.format
    width = PATTERNS[pattern].lifted_k(k, dtype)
    return values_of(sparse_format.unpack(w.data, n, width, dtype, None))


@pytest.mark.parametrize(
    ("typed", "name"),
    [("2_4", "2:4"), ("2_8", "6:8"), (" 14 : 16", "14:16"), ("2_INF", "2_inf"), ("Dense", "dense")],
)
def test_spellings(typed, name):
    assert parse_sparsity(typed) == name


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("2:8", "2:8 is not 2_8: 2:8 would keep only 2 of every 8 .* has 2 zeros .* is 6:8"),
        ("2:inf", "is 2_inf"),
        *((typed, "known: dense, 2:4, 4:6") for typed in ("2_5", "2_18", "1:4", "", "0.5")),
    ],
)
def test_other_patterns_are_refused(typed, message):
    with pytest.raises(ValueError, match=message):
        parse_sparsity(typed)


@pytest.mark.parametrize("length", range(4, 17, 2))
def test_every_legal_mask_comes_back_and_keeps_the_product(length):
    masks = torch.arange(2**length)[:, None] >> torch.arange(length) & 1
    legal = masks[masks.sum(1) <= length - 2]
    rows = torch.cat([legal, legal[: -len(legal) % 4]]) * torch.arange(1, length + 1)
    dense = rows.view(-1, 4 * length).to(torch.int8)
    w = tuner.sparsify(dense, f"2_{length}")
    assert torch.equal(w.to_dense(), dense)
    x = drawn(3, 4 * length, "int8")
    product = lift(x, PATTERNS[w.pattern]).double() @ lifted_values(w).T
    assert torch.equal(product, x.double() @ dense.double().T)


def test_each_window_claims_its_first_two_unclaimed_weights():
    w = tuner.sparsify(torch.tensor([[1, 2, 3, 0, 4, 5, 0, 6]], dtype=torch.int8), "6:8")
    assert lifted_values(w)[0, :12].tolist() == [1, 2, 0, 0, 3, 0, 4, 0, 0, 5, 0, 6]
    x = torch.arange(1, 11, dtype=torch.int8)[None]
    expected = [1, 2, 3, 4, 3, 4, 5, 6, 5, 6, 7, 8, 9, 10] + [0] * 114
    assert lift(x, PATTERNS["6:8"])[0].tolist() == expected


@given(
    st.sampled_from(SPARSE_DTYPES), st.sampled_from(list(PATTERNS)), st.integers(0, 130),
    st.integers(0, 150),
)  # fmt: skip
def test_pruning_drops_only_the_smallest(dtype, pattern, n, pairs):
    k = 2 * pairs + (dtype != "fp4" and pairs % 2)
    dense = drawn(n, k, dtype)
    w = tuner.sparsify(dense, pattern, prune=True)
    assert (
        (w.shape, w.dtype) == (w.to_dense().shape, w.to_dense().dtype) == (dense.shape, dense.dtype)
    )
    expected = values_of(dense)
    if length := PATTERNS[pattern].length:
        groups = torch.nn.functional.pad(expected, (0, -k % length)).unflatten(
            1, (-(-k // length), length)
        )
        order = groups.abs().argsort(dim=2, descending=True, stable=True)
        expected = groups.scatter(2, order[..., -2:], 0).flatten(1)[:, :k]
    assert torch.equal(values_of(w.to_dense()), expected)
    assert torch.equal(tuner.sparsify(w.to_dense(), pattern).data, w.data)


def test_positions_rise_even_in_padding():
    """The tensor cores' result is undefined otherwise."""
    w = tuner.sparsify(drawn(70, 50, "fp8"), "4:6", prune=True)
    pairs = w.data[..., sparse_format.block_of("fp8").metadata_at :].view(torch.uint8)
    assert all((nibble & 3 < nibble >> 2).all() for nibble in (pairs & 15, pairs >> 4))


def test_negative_zero_is_zero_and_nan_is_not(target):
    dense = torch.tensor([[-0.0, torch.nan, -0.0, -torch.inf]], device=target).half()
    assert same_bits(tuner.sparsify(dense, "2:4").to_dense(), torch.where(dense == 0, 0, dense))


def test_a_crowded_group_is_named(monkeypatch):
    monkeypatch.setattr(sparse_format, "_CHUNK", 1)
    dense = torch.zeros(200, 22, dtype=torch.bfloat16)
    dense[131, 8:11] = dense[199, :4] = 1
    before = dense.clone()
    with pytest.raises(ValueError, match=r"row 131, group 2 \(columns 8 to 11\) has 3 non-zeros"):
        tuner.sparsify(dense, "2:4")
    assert tuner.sparsify(dense, "2:4", prune=True).to_dense().sum(1).nonzero().tolist() == [
        [131],
        [199],
    ]
    assert torch.equal(dense, before)


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_any_strides_are_packed(dtype):
    wide = drawn(100, 70, dtype)
    for dense in (wide.T, wide[1::2, 3:], wide[:1].expand(5, -1)):
        packed = (tuner.sparsify(t, "6:8", prune=True).data for t in (dense, dense.contiguous()))
        assert torch.equal(*packed)


@pytest.mark.parametrize(
    ("w", "pattern", "error", "message"),
    [
        (torch.zeros(4, 4), "2:4", TypeError, "w has dtype torch.float32; sparsify takes bf16"),
        (torch.zeros(4).half(), "2:4", ValueError, r"w has shape \(4,\)"),
        ([[0] * 4], "2:4", TypeError, "not list"),
        (torch.zeros(4, 4).half(), "dense", ValueError, "pattern is 'dense'"),
        (torch.zeros(4, 4, device="meta").half(), "2:4", ValueError, "w is on meta"),
    ],
)
def test_bad_arguments(w, pattern, error, message):
    with pytest.raises(error, match=message):
        tuner.sparsify(w, pattern)


@pytest.mark.parametrize(("dtype", "share"), [("bf16", 0.5625), ("int8", 0.625), ("fp4", 0.75)])
def test_the_share_of_dense_bytes(dtype, share):
    dense = drawn(128, 256, dtype)
    assert tuner.sparsify(dense, "2:4", prune=True).nbytes == share * dense.nbytes


def test_it_moves_and_is_saved(target, tmp_path):
    w = tuner.sparsify(drawn(70, 100, "fp8", target), "6:8", prune=True)
    assert w.cpu().to(target).device == w.device
    safetensors.torch.save_file(w.state_dict("up."), tmp_path / "w.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "w.safetensors", target)
    for again in (tuner.SparseWeight.from_state_dict(loaded, "up."), copy.deepcopy(w)):
        assert again.format == w.format
        assert same_bits(again.to_dense(), w.to_dense())
    torch.save({"w": w, "dense": w.to_dense()}, tmp_path / "w.pt")
    script(
        f"""
        import torch, tuner
        saved = torch.load("{tmp_path}/w.pt", weights_only=True, map_location="cpu")
        assert torch.equal(saved["w"].to_dense().float(), saved["dense"].float())
        """
    )


def test_version_1_opens():
    tensors = safetensors.torch.load_file(FIXTURE)
    for dtype in SPARSE_DTYPES:
        w = tuner.SparseWeight.from_state_dict(tensors, f"{dtype}.")
        assert w.dtype == DTYPES[dtype].torch
        assert torch.equal(values_of(w.to_dense()), tensors["values"].double())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("header", lambda t: t + 1, "format version 2, .* upgrade"),
        ("header", lambda t: t[:3], "header is damaged"),
        ("header", lambda t: t * torch.tensor([1, -1, 1, 1, 1]), "header is damaged"),
        ("header", lambda t: t.half(), "header is damaged: torch.float16"),
        ("header", lambda t: None, "no tensor named 'header'"),
        ("data", lambda t: t[..., 1:], r"data is torch.int8 \[1, 1, 4607\]; a 2:4 bf16 weight"),
        ("data", lambda t: t.bfloat16(), "data is torch.bfloat16"),
    ],
)
def test_a_damaged_weight_is_refused(name, change, message):
    state = tuner.sparsify(torch.zeros(8, 8, dtype=torch.bfloat16), "2:4").state_dict()
    with pytest.raises(ValueError, match=message):
        tuner.SparseWeight.from_state_dict(state | {name: change(state[name])})


def test_workloads_count_the_original_k():
    workload = GEMM.workload((2, 64, 256), "int8", {"lifted": True}, "2_8")
    assert str(workload) == "gemm 2x64x256 int8 6:8 lifted=true"
    assert GEMM.flops(workload) == 2 * 2 * 64 * 256
    assert GEMM.inputs(workload)[0].shape == (2, 384)
    assert GEMM.workload((2, 64, 256), "int8", {"lifted": True}, "2:4").options == {}
    with pytest.raises(ValueError, match=r"only in bf16, .*, not in fp32"):
        GEMM.workload((2, 64, 256), "fp32", {}, "2:4")
