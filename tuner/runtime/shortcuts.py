"""A quick way back to a call's plan.

Reading a signature from Python takes a microsecond for each tensor, as long as a small kernel runs.
torch.compile's guard checks all of them in one call. It ignores alignment, as CPU kernels do.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.ops.core.torch_internals import guard_of
from tuner.ops.weights.packed import PackedWeight
from tuner.runtime.plans import Gather, Plan, picker

# The operands that must be absent, what picks the tensors, their guard, and the plan that it leads
# to. It is a plain tuple, since Python unpacks those fastest.
Shortcut = tuple[Sequence[int], Gather, Callable[..., bool], Plan]


def shortcut_to(plan: Plan, operands: Sequence[Any]) -> Shortcut | None:
    """For operands just like these; None where a guard cannot tell."""
    if any(isinstance(operand, PackedWeight) for operand in operands):
        return None
    tensors = picker([at for at, operand in enumerate(operands) if isinstance(operand, Tensor)])
    if any(tensor.__class__ not in (Tensor, torch.nn.Parameter) for tensor in tensors(operands)):
        return None
    guard = guard_of(tensors(operands))
    if guard and any(tensor.is_cuda for tensor in tensors(operands)):
        guard = _when_aligned(guard)
        guard = guard if guard(*tensors(operands)) else None
    absent = [at for at, operand in enumerate(operands) if operand is None]
    return None if guard is None else (absent, tensors, guard, plan)


def _when_aligned(guard: Callable[..., bool]) -> Callable[..., bool]:
    def check(*tensors: Tensor) -> bool:
        if not guard(*tensors):
            return False
        for tensor in tensors:  # noqa: SIM110 (a generator takes twice as long)
            if tensor.data_ptr() & 15:
                return False
        return True

    return check
