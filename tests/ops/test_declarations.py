import pytest
import torch
import tvm

from tests.schedules.samples import sizes_for
from tuner.measure.operands import Operands
from tuner.ops import OPERATORS
from tuner.schedules.device import find_device

HOST = tvm.target.Target.from_device("cpu")
IN_TENSORIR = {name for name, op in OPERATORS.items() if op.has_function}


@pytest.mark.parametrize("name", sorted(IN_TENSORIR - {"gemm", "quantize_rows"}))
def test_unscheduled_it_matches_the_reference(name):
    """The other two have tests of their own, with every option."""
    op = OPERATORS[name]
    workload = op.workload(sizes_for(op, (9, 70, 37)), "fp32")
    data = Operands(workload, find_device("cpu"), seed=0)
    is_fp8 = [getattr(t, "dtype", None) == torch.float8_e4m3fn for t in data.arguments]
    given = (
        t.view(torch.uint8) if own else t for t, own in zip(data.arguments, is_fp8, strict=True)
    )
    tvm.compile(op.declare(workload), HOST)["main"](*given)
    data.check(op.tolerance(workload))
