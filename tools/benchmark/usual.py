"""A small operator against torch as people write it, both eager and through `torch.compile`.

The torch templates of the two selections take care over ties and values that are not finite, and
so are slower than the usual code. That would make them weak peers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.ops import Workload, get_operator
from tuner.schedules import plain_template
from tuner.schedules.vendor.baselines.rows import usual_cosine, usual_gating
from tuner.search.session import Session

_SELECTIONS: dict[str, Callable[..., object]] = {
    "topk_gating": usual_gating,
    "cosine_topk": usual_cosine,
}


def _race(session: Session, workload: Workload) -> Result:
    op, data = get_operator(workload.op), Operands(workload, session.device, seed=0)
    ours = winners.checked(session, data, {}, LATE)
    inputs = op.named(workload, data.arguments[: len(op.inputs(workload))])
    for tensor in filter(torch.is_tensor, inputs.values()):
        tensor.normal_()  # the extreme values of test data could slow a peer down
    arguments = [inputs.get(name) for name in op.arguments]

    usual: Callable[..., object] = plain_template(op.name).function(workload)
    if op.name in _SELECTIONS:
        usual = partial(_SELECTIONS[op.name], k=workload.shape["k"])
        arguments = [*inputs.values()]
    torch.compiler.reset()  # or it gives up after a few shapes
    forms = {"torch": usual, "torch.compile": torch.compile(usual, dynamic=False)}
    peers = {name: partial(_call, form, arguments) for name, form in forms.items()}
    launches = [partial(_call, kernel, data.arguments) for kernel in ours]
    for launch in peers.values():
        launch(())  # compiles
    return winners.race(session, data, launches, peers)


def _call(function: Callable[..., object], arguments: Sequence[Any], _: object) -> object:
    """No operand is a weight, so there is no rotation to follow."""
    return function(*arguments)


tune = partial(winners.tune, _race, None)
