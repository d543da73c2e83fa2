import pytest
import torch
import tvm

from tests.schedules.samples import sizes_for
from tuner.measure.operands import Operands, compare
from tuner.ops import OPERATORS
from tuner.ops.norm.declaration import declare
from tuner.schedules.device import find_device

HOST = tvm.target.Target.from_device("cpu")


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"gemm", "quantize_rows"}))
def test_unscheduled_it_matches_the_reference(name):
    """The other two have tests of their own, with every option."""
    op = OPERATORS[name]
    workload = op.workload(sizes_for(op, (9, 70, 37)), "fp32")
    data = Operands(workload, find_device("cpu"), seed=0)
    tvm.compile(op.declare(workload), HOST)["main"](*data.arguments)
    data.check(op.tolerance(workload))


@pytest.mark.parametrize("name", ["layer_norm", "softmax"])
def test_the_online_form_does_too(name):
    """The first rows make each lane's running maximum or mean move as far as it can."""
    op = OPERATORS[name]
    workload = op.workload((1, 1), "fp32")
    kernel = tvm.compile(declare(op, workload, 4), HOST)["main"]
    for width in (1, 3, 37, 1000):
        sized = op.workload((9, width), "fp32")
        *inputs, out = Operands(sized, find_device("cpu"), seed=0).arguments
        x, ramp = inputs[0], torch.linspace(-1, 1, width)
        x[0], x[1], x[2], x[3] = ramp * 3e38, ramp * 40, x[2] + 2000, x[3] - 1000
        if name == "softmax":
            x[4, :-1] = -torch.inf
        kernel(*inputs, out)
        compare("out", out, *op.reference(sized, inputs), op.tolerance(sized))
