import pytest
import torch
import tvm

from tests.helpers import GEMM, assert_linear, operands
from tuner.measure.operands import compare
from tuner.measure.results import WrongResultError
from tuner.ops.core.dtypes import DTYPES, FLOATS


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_declaration_runs_unscheduled(dtype, bias):
    workload = GEMM.workload((1, 1, 1), dtype, {"bias": bias})
    kernel = tvm.compile(GEMM.declare(workload), tvm.target.Target.from_device("cpu"))["main"]
    for m, n, k in ((1, 1, 1), (7, 33, 130)):
        inputs = operands(m, n, k, DTYPES[dtype].torch, "cpu", bias)
        y = torch.full((m, n), torch.nan, dtype=DTYPES[dtype].torch)
        kernel(*inputs, y)
        assert_linear(y, *inputs)
        sized = GEMM.workload((m, n, k), dtype, {"bias": bias})
        compare("y", y, *GEMM.reference(sized, inputs), GEMM.tolerance(sized))


def test_counts():
    workload = GEMM.workload((2, 3, 5), "fp16", {"bias": True})
    assert GEMM.flops(workload) == 60
    assert GEMM.traffic(workload) == 2 * (10 + 15 + 3 + 6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_tolerance_notices_one_lost_product(dtype):
    workload = GEMM.workload((32, 32, 18944), dtype)
    x, w = operands(32, 32, 18944, DTYPES[dtype].torch, "cpu")
    y = (x[:, 1:].float() @ w[:, 1:].float().T).to(x.dtype)
    with pytest.raises(WrongResultError):
        compare("y", y, *GEMM.reference(workload, (x, w)), GEMM.tolerance(workload))


def test_the_tolerance_tells_tf32_from_fp32():
    workload = GEMM.workload((64, 64, 4096), "fp32")
    x, w = operands(64, 64, 4096, torch.float32, "cpu")
    rounded = x.half().float() @ w.half().float().T  # TF32 has fp16's ten bits
    with pytest.raises(WrongResultError):
        compare("y", rounded, *GEMM.reference(workload, (x, w)), GEMM.tolerance(workload))
