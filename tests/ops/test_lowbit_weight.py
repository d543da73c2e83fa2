"""`tuner.quantize` to int4, int8, fp8, mxfp4 and nvfp4, against the formats' own arithmetic."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tuner
from tests.helpers import GEMM, same_bits

pytestmark = pytest.mark.filterwarnings("ignore::tuner.MissWarning")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
CODES = {
    "int4": torch.arange(-7.0, 8),
    "int8": torch.arange(-127.0, 128),
    "fp8": torch.arange(256).byte().view(torch.float8_e4m3fn).float().nan_to_num(),
    **dict.fromkeys(("mxfp4", "nvfp4"), torch.cat([E2M1, -E2M1])),
}


def exact(codes, n=70, k=320):
    """Every code, times a power of two for each group, whose first code is the largest."""
    group = 16 if codes == "nvfp4" else 32
    values = CODES[codes][torch.arange(n * k).view(n, -1, group) * 7 % 1009 % len(CODES[codes])]
    values[:, :, 0] = CODES[codes].max()
    if codes == "int4":
        values[:, :, 1] = -8
    return (values * 2.0 ** (torch.arange(n * k // group).view(n, -1, 1) % 5 - 6)).view(n, k)


@pytest.mark.parametrize("codes", CODES)
def test_values_that_a_format_holds_come_back_exactly(codes):
    w = exact(codes).bfloat16()
    group = None if codes == "nvfp4" else 32
    packed = tuner.quantize(w, codes, group_size=group, symmetric=codes != "int4")
    assert (packed.shape, packed.dtype) == (w.shape, w.dtype)
    assert torch.equal(packed.to_dense(), w)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group", [16, 64, 96, 128, 256, -1])
@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_is_the_nearest_code_of_its_group(dtype, group, symmetric):
    w = (torch.randn(67, 300) * torch.rand(300) + 0.3).to(dtype)
    w[5] = 0

    def rounded(own):
        low, high = own.amin(1, True).clamp(max=0), own.amax(1, True).clamp(min=0)
        if symmetric:
            low, high = -own.abs().amax(1, True), own.abs().amax(1, True)
        scale = (high / 15 - low / 15).to(dtype).float()
        zero = 8 if symmetric else (-low / scale).round()
        return ((((own / scale).round() + zero).clamp(0, 15) - zero) * scale).nan_to_num()

    expected = torch.cat([*map(rounded, w.float().split(300 if group < 0 else group, 1))], 1)
    packed = tuner.quantize(w.T.contiguous().T, "INT4", group_size=group, symmetric=symmetric)
    assert torch.equal(packed.to_dense(), expected.to(dtype))


@pytest.mark.parametrize(
    ("codes", "bits"),
    [("int4", 4.125), ("mxfp4", 4.25), ("nvfp4", 4.5625), (torch.int8, 8.125), ("fp8", 8.125)],
)
def test_its_size(codes, bits):
    assert tuner.quantize(torch.ones(128, 256).bfloat16(), codes).nbytes == 128 * 256 * bits / 8


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_an_empty_weight(shape):
    assert tuner.quantize(torch.ones(shape).half(), "int4").to_dense().shape == shape


@pytest.mark.parametrize(
    ("dtype", "codes", "given", "message"),
    [
        (torch.float32, "int4", {}, "cast it to x's type"),
        (torch.float16, "mxfp4", {}, "mxfp4 weights are for bf16, not fp16"),
        (torch.bfloat16, "mxfp4", {"group_size": 64}, "groups of 32"),
        (torch.bfloat16, "int4", {"group_size": 40}, "group_size is 40"),
        (torch.bfloat16, "int4", {"group_size": "128"}, "whole number"),
        (torch.bfloat16, "int4", {"symmetric": "no"}, "True or False"),
        (torch.bfloat16, "int8", {"symmetric": False}, "only int4 has zero points"),
        (torch.bfloat16, "q4_k", {"group_size": 32}, "groups of its own"),
        (torch.bfloat16, "int3", {}, "one of int4, int8, fp8, mxfp4, nvfp4, q4_0"),
    ],
)
def test_bad_arguments_are_named(dtype, codes, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuner.quantize(torch.ones(4, 256, dtype=dtype), codes, **given)


def test_a_value_that_is_not_finite_is_refused():
    w = torch.ones(9, 64).half()
    w[7, 3] = torch.inf
    with pytest.raises(ValueError, match="not finite, in row 7"):
        tuner.quantize(w, "int4")


def test_a_workload_names_only_what_matters():
    int4 = GEMM.workload("1x64x128", "int4", {"prepacked": True, "group_size": "128"})
    assert (int4.dtype, int4.options) == ("bf16", {"w_dtype": "int4"})
    assert GEMM.workload("1x64x128", "bf16", {"group_size": 32, "zero_points": True}).options == {}
    with pytest.raises(ValueError, match="cannot be sparse"):
        GEMM.workload("1x64x128", "int4", sparsity="2:4")
    with pytest.raises(ValueError, match="for bf16 or fp16, not fp8"):
        GEMM.workload("1x64x128", "fp8", {"w_dtype": "int4"})


@pytest.mark.parametrize("version", range(1, tuner.LowBitWeight.version + 1))
@pytest.mark.parametrize("codes", CODES)
def test_every_version_opens_whole(version, codes):
    tensors = load_file(Path(__file__).parent / "fixtures" / f"lowbit_v{version}.safetensors")
    w = tuner.LowBitWeight.from_state_dict(tensors, f"{codes}.")
    assert torch.equal(w.to_dense(), exact(codes, 64, 128).bfloat16())
    assert same_bits(type(w).from_state_dict(w.state_dict()).data, w.data)


def test_reordered_groups_open_whole():
    tensors = load_file(Path(__file__).parent / "fixtures/lowbit_v1.safetensors")
    w = tuner.LowBitWeight.from_state_dict(tensors, "reordered.")
    expected = exact("int4", 64, 128).bfloat16().view(64, 4, 32).mT.flatten(1)
    assert torch.equal(tuner.gemm(torch.eye(128).bfloat16(), w).T, expected)
    with pytest.raises(TypeError, match="reordered groups"):
        GEMM.describe([expected, w, *[None] * 4], {})
    w.order[5] = 128
    with pytest.raises(ValueError, match="does not name each column once"):
        tuner.LowBitWeight.from_state_dict(w.state_dict())


@pytest.mark.parametrize(
    ("at", "value", "message"),
    [(1, 65, r"needs torch.int8 \[2, 1, 4224\]"), *((at, 7, "damaged") for at in range(3, 8))],
)
def test_damage_is_named(at, value, message):
    tensors = tuner.quantize(torch.ones(3, 8).half(), "int4").state_dict()
    tensors["header"][at] = value
    with pytest.raises(ValueError, match=message):
        tuner.LowBitWeight.from_state_dict(tensors)
