"""A quick way back to a call's plan, which the launcher takes in C.

Reading a signature from Python takes a microsecond for each tensor, as long as a small kernel runs.
torch.compile's guard checks all of them in one call. It ignores alignment, as CPU kernels do.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tuner.ops import Operator
from tuner.ops.core.torch_internals import guard_of
from tuner.ops.weights.packed import PackedWeight
from tuner.runtime.arguments import Arguments, Options
from tuner.runtime.plans import Plan
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.schedules.toolchain.loader import load_runtime

Probe = Callable[[], object]
Dispatch = Callable[[Operator, Arguments, Tensor | None, Options], Any]

_TRIED = 4  # by a call, among those for its settings and its size
_GPU_ALIGNMENT = 16


class Shortcuts:
    def __init__(self, blockers: Sequence[Probe], probes: Sequence[Probe], slow: Dispatch) -> None:
        """`take` calls `slow` if a blocker holds, or it knows no plan for what the probes say."""
        self.take, self._probes = slow, probes
        self._table: dict[object, tuple[tuple[object, ...], ...]] = {}
        self._state = (*blockers,), (*probes,), self._table, slow

    def clear(self) -> None:
        self._table.clear()

    def add(
        self, plan: Plan, op: Operator, arguments: Arguments, out: Tensor | None, options: Options
    ) -> None:
        """For operands just like these, if a guard can tell."""
        operands = (*arguments, out)
        tensors = {at: own for at, own in enumerate(operands) if isinstance(own, Tensor)}
        if any(isinstance(operand, PackedWeight) for operand in operands):
            return
        if any(own.__class__ not in (Tensor, torch.nn.Parameter) for own in tensors.values()):
            return
        lead, guard = arguments[op.lead], guard_of([*tensors.values()])
        alignment = _GPU_ALIGNMENT if lead.is_cuda else 1
        if guard is None or any(own.data_ptr() % alignment for own in tensors.values()):
            return
        # Places count from one, since C reads them as strings.
        absent = bytes(at + 1 for at, operand in enumerate(operands) if operand is None)
        shortcut = absent, bytes(at + 1 for at in tensors), guard, alignment, plan
        key = op, options, out is None, lead.nbytes, *(probe() for probe in self._probes)
        with suppress(ToolchainError):  # torch's own kernels still run without a launcher
            self.take = load_runtime(lead.device.type).shortcuts(*self._state)
            self._table[key] = (shortcut, *self._table.get(key, ()))[:_TRIED]
