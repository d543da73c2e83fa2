"""The language of fused regions, and the checks on its operators' calls."""

import pytest
import torch

import tuner
from tests.helpers import H100
from tuner.measure.operands import Operands
from tuner.measure.results import WrongResultError
from tuner.ops import get_operator
from tuner.ops.core.parsing import parse_pairs
from tuner.ops.core.workload import format_pairs
from tuner.schedules import TEMPLATES, plain_template
from tuner.schedules.device import find_device
from tuner.schedules.knobs import Config

ROWS = get_operator("fused_rows")


@pytest.mark.parametrize(
    "typed",
    ["(s0:=(e0+e1))*max(s0,-2)", " (t := e0 + e1) * max(t, -2.0) ", "(e0+e1)*max(e0+e1,-2e0)"],
)
def test_a_formula_has_one_spelling_that_a_flag_can_hold(typed):
    workload = ROWS.workload((2, 8), "fp32", {"formula": typed, "types": "y0:BF16+e1:half"})
    assert workload.options == {"formula": "(s0:=(e0+e1))*max(s0,-2)", "types": "e1:fp16+y0:bf16"}
    assert parse_pairs([format_pairs(workload.options, ",")], "option") == workload.options


@pytest.mark.parametrize(
    ("op", "formula", "message"),
    [
        ("fused_rows", "__import__('os').getcwd()", "it may have operands"),
        ("fused_rows", "e0**2", "it may have operands"),
        ("fused_rows", "e0+1e999", "it may have operands"),
        ("fused_rows", "max(e0)", "max takes 2, not 1"),
        ("fused_rows", "e0+", "is no expression"),
        ("fused_rows", "-" * 999 + "e0", "at most 1000 characters"),
        ("fused_rows", "-" * 990 + "e0", "is no expression|nested too deeply"),
        ("fused_rows", "e0+z", "not z"),
        ("fused_rows", "c0", "must read e0"),
        ("fused_rows", "mean(e0)", "must have a width of n"),
        ("fused_rows", "e0[0:4]", "cannot be taken of widths n"),
        ("fused_gemm", "p0*mean(p0)", "no reduction"),
        ("fused_gemm", "p1", "one result of p0"),
        ("fused_heads", "(q,q)", "a result for each of q, k"),
        ("fused_heads", "(q[0:8]+q,k)", "widths 8 and 64"),
        ("fused_heads", "(q[0:65],k)", "cannot be taken of widths 64"),
    ],
)
def test_a_bad_formula_is_refused(op, formula, message):
    own = get_operator(op)
    with pytest.raises(ValueError, match=message):
        own.workload(own.example.shape, "fp32", {"formula": formula})


def test_a_type_for_no_tensor_is_refused():
    with pytest.raises(ValueError, match="types has c1"):
        ROWS.workload((2, 8), "fp32", {"formula": "e0*c0", "types": "c1:bf16"})


def test_tensors_that_do_not_match_the_formula_are_refused():
    call, x = torch.ops.tuner.fused_rows, torch.ones(2, 8)
    with pytest.raises(TypeError, match="takes e0, e1, not e0"):
        call(x, formula="e0+e1")
    with pytest.raises(ValueError, match="e1 has the dtype and shape"):
        call(x, x[:1], formula="e0+e1")


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "sparsity", "message"),
    [
        ("1x64x64", "bf16", {"per_tensor": "w"}, "dense", "per_tensor is for fp8, int8"),
        ("1x64x64", "fp8", {"gain": True}, "dense", "applies a norm to codes"),
        ("1x64x131072", "int8", {}, "dense", "K must be at most"),
        ("1x64x64", "fp8", {}, "6:8", "give 2:4 and the lifted K"),
        ("1x72x64", "fp8", {}, "2:4", "a multiple of 64 rows"),
        ("1x64x64", "bf16", {}, "2:4", "sparsity only in fp8, int8"),
    ],
)
def test_a_bad_product_of_codes_is_refused(shape, dtype, options, sparsity, message):
    with pytest.raises(ValueError, match=message):
        get_operator("fused_gemm").workload(shape, dtype, options, sparsity)


def test_fast_sums_reach_the_main_loop_and_mean_nothing_to_int8():
    op, template = get_operator("fused_gemm"), TEMPLATES["hopper.sparse_gemm.fused_gemm"]
    shape, fast = "2048x18944x3584", {"fast_accum": True}

    def widest(options):
        configs = template.configs(op.workload(shape, "fp8", options, "2:4"), H100)
        return max(own.tile_m * own.tile_n for own in configs)

    assert widest(fast) > widest({})  # they need no second set of registers
    assert op.workload(shape, "int8", fast) == op.workload(shape, "int8")


@pytest.mark.parametrize(("dtype", "sparsity"), [("fp8", "dense"), ("int8", "2:4")])
@pytest.mark.parametrize(
    ("name", "shape"), [("fused_gemm", "5x64x512"), ("qkv_gemm", "5x128x64x512")]
)
def test_verification_tells_whose_scale_a_product_took(name, shape, dtype, sparsity, target):
    op, device = get_operator(name), find_device(target)
    workload = op.workload(shape, dtype, {}, sparsity)
    data = Operands(workload, device, seed=0)
    kernel = plain_template(name).bind(Config(), workload, device)
    kernel(*data.arguments)
    data.check(op.tolerance(workload))
    *others, first, second, y = data.arguments
    assert 0.3 < y.float().std() < 3
    kernel(*others, second, first, y)
    with pytest.raises(WrongResultError):
        data.check(op.tolerance(workload))


def test_exp_is_finite_as_far_as_fp32_is(target):
    x = torch.tensor([[-86.0, 0, 1, 88, 88.4, 88.72, 88.73, 1000]], device=target)
    with tuner.autotune(1, ["tvm"]):
        (y,) = torch.ops.tuner.fused_rows(x, formula="exp(e0)")
    torch.testing.assert_close(y, x.exp(), rtol=2e-5, atol=0)
