"""The public elementwise operators, for fp32, fp16 and bf16 tensors of any shape."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from tuner.ops import get_operator
from tuner.runtime.arguments import as_number
from tuner.runtime.dispatch import DISPATCHER

_call: Callable[..., Tensor] = DISPATCHER.call
_SILU, _GELU, _SWIGLU, _ADD, _AXPY = map(get_operator, ("silu", "gelu", "swiglu", "add", "axpy"))


def silu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return _call(_SILU, (x,), out)


def gelu(x: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.gelu`; `approximate` is "none" or "tanh"."""
    return _call(_GELU, (x,), out, (("approximate", approximate),))


def swiglu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. The two halves of one tensor, from `chunk(2, -1)`, are read in place."""
    return _call(_SWIGLU, (gate, up), out)


def add(x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x + y`, of one shape."""
    return _call(_ADD, (x, y), out)


def axpy(a: float, x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a * x + y`, for a number and two tensors of one shape."""
    return _call(_AXPY, (a if a.__class__ is float else as_number("a", a), x, y), out)
