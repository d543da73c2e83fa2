import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from tests.helpers import GEMM
from tuner.ops import get_operator
from tuner.ops.core.dtypes import parse_dtype
from tuner.ops.core.parsing import parse_pairs
from tuner.ops.core.workload import format_shape

CLEAN = GEMM.workload("64x128x256", "bf16")
sizes = st.integers(1, 2**20)


@pytest.mark.parametrize(
    "shape",
    [
        "64X128X256", " 64 x 128 x 256 ", "64\N{MULTIPLICATION SIGN}128\N{MULTIPLICATION SIGN}256",
        "64*128*256", "64,128,256", "(64, 128, 256)", "m=64,n=128,k=256", "K = 256, M = 64; N=128",
        (64, 128, 256), [64, 128, np.int64(256)], torch.Size([64, 128, 256]),
        {"n": 128, "M": 64, "k": 256},
    ],
)  # fmt: skip
def test_shapes_as_typed(shape):
    assert GEMM.workload(shape, "bf16") == CLEAN


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        (["BF16", "bfloat16", "torch.bfloat16", torch.bfloat16, " bf16 "], "bf16"),
        (["FP16", "half", "float16", torch.half], "fp16"),
        (["float", "F32", torch.float32], "fp32"),
        (["fp8e4m3", "FP8_E4M3", torch.float8_e4m3fn], "fp8"),
        (["fp4e2m1", torch.float4_e2m1fn_x2], "fp4"),
    ],
)
def test_dtypes_as_typed(spellings, name):
    assert {parse_dtype(spelling) for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("64x128", "must give 3 sizes, as MxNxK"),
        ("", "must give 3 sizes"),
        ("4,096x64", "must give 3 sizes"),
        ("m=1,n=2,z=3", "must give 3 sizes"),
        ("m=1,m=2,n=2,k=3", "given twice"),
        ("0x1x1", "m must be a whole number from 1"),
        ("1x-4x1", "n must be a whole number"),
        ("1x1x1.5", "k must be a whole number"),
        ((1, 1, 2**41), r"from 1 to 2\^40"),
        ((True, 1, 1), "m must be a whole number"),
    ],
)
def test_bad_shapes(shape, message):
    with pytest.raises(ValueError, match=message):
        GEMM.workload(shape, "bf16")


def test_defaults_stay_out_of_the_key():
    assert GEMM.workload((64, 128, 256), "bf16", {"bias": "No"}) == CLEAN
    biased = GEMM.workload((64, 128, 256), "bf16", parse_pairs(["Bias = TRUE"], "option"))
    assert biased.to_json() == {
        "op": "gemm",
        "shape": {"m": 64, "n": 128, "k": 256},
        "dtype": "bf16",
        "sparsity": "dense",
        "options": {"bias": True},
    }


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (
            "float64",
            {},
            "gemm takes dtype bf16, fp16, fp32, fp8, int8, fp4, int4, mxfp4, nvfp4, not 'float64'",
        ),
        ("bf16", {"bais": True}, "no option 'bais'; its options: bias"),
        ("bf16", {"bias": "maybe"}, "bias must be true or false"),
        ("bf16", {"x_scale": "row"}, "are for fp8, int8, fp4, not bf16"),
        ("int8", {"w_scale": "block"}, "block scales are for fp8, on both operands"),
        ("fp8", {"x_scale": "row", "w_scale": "block"}, "block scales are for fp8, on both"),
        ("fp8", {"out_dtype": "int32"}, "int32 is for int8 without scales"),
        ("int8", {"out_dtype": "int32", "bias": True}, "int32 is for int8 without scales"),
        ("fp4", {}, "K must be even, not 1"),
    ],
)
def test_bad_dtypes_and_options(dtype, options, message):
    with pytest.raises(ValueError, match=message):
        GEMM.workload((1, 1, 1), dtype, options)


def test_a_weights_type_as_the_dtype_points_to_its_option():
    with pytest.raises(ValueError, match="not 'fp8'; for the weights' type alone, set the option"):
        get_operator("moe").workload("4x8x2x256x128", "fp8")
    with pytest.raises(ValueError, match=r"not 'fp8'$"):
        get_operator("softmax").workload("4x8", "fp8")


@pytest.mark.parametrize(
    ("dtype", "given", "kept"),
    [
        ("fp8", {"x_scale": "Per_Row", "out_dtype": torch.bfloat16}, {}),
        ("fp8", {"w_scale": "block", "fast_accum": 1}, {"w_scale": "block", "x_scale": "block"}),
        ("fp16", {"allow_tf32": 1, "activation": "swish"}, {"activation": "silu"}),
    ],
)
def test_one_computation_has_one_key(dtype, given, kept):
    assert GEMM.workload((1, 1, 1), dtype, given).options == kept


def test_int8_sums_cannot_overflow():
    assert GEMM.workload((1, 1, 2**17 - 1), "int8").shape["k"] * 128**2 < 2**31
    with pytest.raises(ValueError, match="K must be at most 131071, not 131072"):
        GEMM.workload((1, 1, 2**17), "int8")


def test_operator_names():
    assert get_operator(" GEMM ") is get_operator("matmul") is GEMM
    with pytest.raises(ValueError, match="unknown operator 'conv'; known: gemm"):
        get_operator("conv")


@given(sizes, sizes, sizes)
def test_a_printed_shape_reads_back(m, n, k):
    workload = GEMM.workload((m, n, k), "fp16")
    assert GEMM.workload(format_shape(workload.shape), "fp16") == workload


@given(sizes, sizes, sizes)
def test_probes_keep_an_alignment_and_reach_the_smallest_size(m, n, k):
    workload = GEMM.workload((m + 1, n * 16, k * 16), "bf16")
    shapes = [tuple(sized.shape.values()) for sized in GEMM.test_shapes(workload)]
    assert (1, n * 16, k * 16) in shapes
    assert (m // 2 + 1, n * 8, k * 8) in shapes
    assert any(rows == m + 6 and width % 16 == depth % 16 == 0 for rows, width, depth in shapes)
    assert min(map(min, shapes)) >= 1


def test_an_epsilon_must_be_a_number():
    with pytest.raises(ValueError, match="eps must be a number from 0 up, not None"):
        get_operator("fused_gemm").workload("1x64x64", "bf16", {"gain": True, "eps": None})
