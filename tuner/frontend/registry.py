"""Make a declared operator known: here, and in each process that is sent one of its workloads."""

import copyreg
import pickle
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

from tuner.ops import OPERATORS, Workload
from tuner.ops.declared.op import Declaration, DeclaredOperator
from tuner.schedules import TEMPLATES
from tuner.schedules.generic.registry import templates_for


def register(declaration: Declaration) -> DeclaredOperator:
    """It replaces an earlier one of its name, unless that computes the same."""
    op, earlier = DeclaredOperator(declaration), OPERATORS.get(declaration.name)
    if (
        isinstance(earlier, DeclaredOperator)
        and op.graphs
        and earlier.fingerprint == op.fingerprint
    ):
        earlier.adopt(declaration)
        return earlier
    unregister(op.name)
    OPERATORS[op.name] = op
    TEMPLATES.update((template.name, template) for template in templates_for(op, TEMPLATES))
    return op


def unregister(name: str) -> None:
    OPERATORS.pop(name, None)
    for template in [template for template in TEMPLATES.values() if template.op == name]:
        del TEMPLATES[template.name]


class _Sent:
    """A function that is pickled by value, so that one from a script or a notebook travels.

    It is unpickled at its first call, since it may import torch, which compilers go without.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        import cloudpickle

        self._data = cloudpickle.dumps(function)

    def __call__(self, *arguments: Any) -> Any:
        return pickle.loads(self._data)(*arguments)


def _sendable(op: DeclaredOperator) -> tuple[Any, ...]:
    reference = op.declaration.reference
    if reference and not isinstance(reference, _Sent):
        reference = _Sent(reference)
    return register, (replace(op.declaration, reference=reference),)


def _with_operator(workload: Workload) -> tuple[Any, ...]:
    op = OPERATORS.get(workload.op)
    return _received, (op if isinstance(op, DeclaredOperator) else None, *astuple(workload))


def _received(op: DeclaredOperator | None, *fields: Any) -> Workload:
    """Unpickling `op` has registered it."""
    return Workload(*fields)


copyreg.pickle(DeclaredOperator, _sendable)
copyreg.pickle(Workload, _with_operator)
