"""Every template's result for random declarations and ragged shapes, against NumPy's."""

import random

import numpy as np
import pytest
import torch

import tuner
from tests.frontend.drawn import Drawn
from tests.schedules.kernel import Kernel
from tuner.candidates import Candidate
from tuner.measure.operands import Operands
from tuner.ops import get_operator
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.schedules import templates_of
from tuner.schedules.device import find_device

pytestmark = pytest.mark.slow

FORMS = {"map": "map", "rows": "rows", "product": "gemv", "gated": "gemv", "general": "stages"}


# The last three are products whose epilogues are vectorised, read a number and nest exponentials.
@pytest.mark.parametrize("seed", [*range(10), 12, 17, 42])
def test_it_agrees_with_numpy(pool, target, seed):
    drawn, draw, device = Drawn(seed), random.Random(seed), find_device(target)
    dtype = FLOATS[seed % 3 if target == "cpu" or "product" != drawn.kind != "gated" else seed % 2]
    tuner.operator(shape="m n k", dtypes=[dtype], name="drawn")(drawn.declare)
    op = get_operator("drawn")
    tuned = op.workload((12, 144, 64), dtype)
    built = [
        (candidate, pool.build(candidate, tuned, device))
        for template in templates_of("drawn")
        for configs in [template.configs(tuned, device)]
        for config in draw.sample(configs, min(len(configs), 1 + (target == "cuda")))
        for candidate in [Candidate(template, config)]
    ]
    assert any(f".{FORMS[drawn.kind]}." in candidate.template.name for candidate, _ in built)
    ragged = [[draw.randint(1, most) for most in (70, 300, 99)] for _ in range(2)]
    for shape in ((12, 144, 64), (1, 1, 1), (3, 5, 2), (70, 2120, 72), *ragged):
        workload = op.workload(shape, dtype)
        data = Operands(workload, device, seed)
        arrays = {
            name: value.cpu().to(torch.long if name == "ids" else torch.double).numpy()
            if name != "c"
            else value
            for name, value in zip(op.arguments, data.arguments, strict=False)
        }
        expected = [np.broadcast_to(function(arrays), shape[:2]) for function in drawn.functions]
        for candidate, library in (
            pair for pair in built if pair[0].serves(workload, tuned, device)
        ):
            kernel = Kernel(candidate, workload, device, library.result())
            data.poison_outputs()
            kernel(*data.arguments)
            data.check(op.tolerance(workload), kernel.scratch)
            results = zip(
                op.outputs(workload), data.arguments[len(arrays) :], expected, strict=True
            )
            for operand, got, wanted in results:
                rounding = DTYPES[operand.dtype].epsilon + 2e-5
                got = got.double().cpu().numpy()
                np.testing.assert_allclose(
                    got, wanted, rounding, 1e-4, err_msg=f"{candidate} {shape}"
                )
