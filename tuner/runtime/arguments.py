"""The checks that every operator's tensors must pass."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.ops import Operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Call
from tuner.ops.core.torch_internals import no_torch_function
from tuner.ops.weights.packed import PackedWeight

Arguments = Sequence[Any]  # the public function's tensors, with None for those left out
Options = tuple[tuple[str, object], ...]  # as the caller gave them

_LEAST_POSITIVE = 2.0**-100  # kernels work in fp32


def check_tensors(op: Operator, arguments: Arguments, out: object, meta: bool = False) -> None:
    """Raise unless each argument is absent or a dense tensor, and all are on one device."""
    first: tuple[str, torch.device] | None = None
    for name, value in zip((*op.arguments, "out"), (*arguments, out), strict=True):
        if value is None or name in op.scalars:
            continue
        if isinstance(value, PackedWeight) and name in op.packable:
            value = value.data
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            kind = "nested" if value.is_nested else value.layout
            raise TypeError(f"{name} is a {kind} tensor; it must be dense")
        if not (value.is_cuda or value.is_cpu or (meta and value.is_meta)):
            raise ValueError(f"{name} is on {value.device}; it must be on a CPU or a CUDA device")
        first = first or (name, value.device)
        if value.device != first[1]:
            raise ValueError(
                f"{name} is on {value.device}; it must be with {first[0]}, on {first[1]}"
            )


def is_overridden(value: object) -> bool:
    """Whether it is a tensor whose class changes what torch's operators do with it."""
    if not isinstance(value, Tensor) or type(value) is Tensor:
        return False
    kind: Any = type(value)
    return (
        kind.__torch_function__ is not no_torch_function
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def as_number(name: str, value: Any, positive: bool = False) -> float:
    """A tensor would have to be read back from its device, so it is refused."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if positive and not _LEAST_POSITIVE <= float(value) <= 1 / _LEAST_POSITIVE:
        raise ValueError(f"{name} is {value}; it must be above zero, from 2^-100 to 2^100")
    return float(value)


def check_out(op: Operator, call: Call, out: Tensor) -> None:
    """Raise unless `out` can take the call's one result."""
    if len(call.result_shapes) > 1:
        raise ValueError(f"out is for one result; {op.name} has {len(call.result_shapes)}")
    (shape,), (output,) = call.result_shapes, op.returned(call.workload)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be {shape}")
    if out.dtype != DTYPES[output.dtype].torch:
        raise TypeError(f"out has dtype {out.dtype}; it must be {DTYPES[output.dtype].torch}")
    if out.numel() and any(n > 1 and not step for n, step in zip(shape, out.stride(), strict=True)):
        raise ValueError(f"out has strides {out.stride()}; its elements must not share memory")
