import pytest
import tvm

from tests.schedules.samples import sizes_for
from tuner.measure.operands import Operands
from tuner.ops import OPERATORS
from tuner.schedules.device import find_device


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"gemm", "quantize_rows"}))
def test_unscheduled_it_matches_the_reference(name):
    """The other two have tests of their own, with every option."""
    op = OPERATORS[name]
    workload = op.workload(sizes_for(op, (9, 70, 37)), "fp32")
    data = Operands(workload, find_device("cpu"), seed=0)
    tvm.compile(op.declare(workload), tvm.target.Target.from_device("cpu"))["main"](*data.arguments)
    data.check(op.tolerance(workload))
