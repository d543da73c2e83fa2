"""Codes and their values, and the declarations that use them."""

import pytest
import torch
import tvm

from tests.helpers import GEMM, values_of
from tuner.measure.operands import Operands
from tuner.ops import get_operator
from tuner.ops.core import low_precision
from tuner.ops.core.dtypes import DTYPES, LOW_PRECISION
from tuner.ops.core.parsing import parse_pairs
from tuner.schedules.device import find_device

BYTES = torch.arange(256).to(torch.uint8)


@pytest.mark.parametrize("dtype", LOW_PRECISION)
def test_every_code_decodes(dtype):
    codes = BYTES.view(DTYPES[dtype].torch)
    for wide in (torch.float16, torch.bfloat16, torch.float64):
        decoded = low_precision.decode(codes, wide).double()
        torch.testing.assert_close(decoded, values_of(codes), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", LOW_PRECISION)
def test_encoding_takes_the_nearest_value(dtype):
    known = values_of(BYTES.view(DTYPES[dtype].torch))
    known = known[~known.isnan()].unique()
    values = torch.randn(4096) * torch.logspace(-4, 3, 4096)
    nearest = known[(values.double()[:, None] - known).abs().argmin(1)]
    assert torch.equal(values_of(low_precision.encode(values, dtype)), nearest)


def test_fp4_ties_go_to_even_codes_low_nibble_first():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -torch.inf])
    assert low_precision.encode(ties, "fp4").view(torch.uint8).tolist() == [0x20, 0x42, 0x64, 0xF6]


@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        ("gemm", "fp8", "bias=1 activation=gelu"),
        ("gemm", "fp8", "x_scale=block activation=gelu_tanh out_dtype=fp32"),
        ("gemm", "fp8", "x_scale=none w_scale=none out_dtype=fp16"),
        ("gemm", "int8", "out_dtype=int32"),
        ("gemm", "int8", "x_scale=tensor activation=silu"),
        ("gemm", "fp4", "w_scale=tensor activation=relu"),
        ("quantize_rows", "bf16", "group_size=128"),
        ("quantize_rows", "fp32", "out_dtype=fp4"),
        ("quantize_rows", "fp16", "out_dtype=int8 scale=row"),
    ],
)
def test_declarations_run_unscheduled(op, dtype, options):
    operator = get_operator(op)
    shape = {name: {"m": 19, "n": 131, "k": 262}[name] for name in operator.size_names}
    workload = operator.workload(shape, dtype, parse_pairs([options], "option"))
    built = tvm.compile(operator.declare(workload), tvm.target.Target.from_device("cpu"))["main"]
    data = Operands(workload, find_device("cpu"), seed=0)
    is_narrow = lambda t: t.is_floating_point() and t.itemsize == 1  # noqa: E731
    built(*(t.view(torch.uint8) if is_narrow(t) else t for t in data.arguments))
    data.check(operator.tolerance(workload))


@pytest.mark.parametrize("dtype", LOW_PRECISION)
@pytest.mark.parametrize("layout", ["none", "tensor", "row"])
def test_the_tolerance_is_small_beside_the_test_datas_sums(dtype, layout):
    workload = GEMM.workload((64, 64, 4096), dtype, {"x_scale": layout, "w_scale": layout})
    inputs = Operands(workload, find_device("cpu"), seed=0).arguments[:-1]
    typical = GEMM.reference(workload, inputs)[0].std()
    assert 50 < typical / GEMM.tolerance(workload).absolute < 250
