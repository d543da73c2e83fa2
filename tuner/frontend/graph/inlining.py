"""Our own operators as torch's, so that a patched model is fused as far as a stock one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional


def _gemm(x: Tensor, w: Tensor, bias: Tensor | None = None, *others: Any, **options: Any) -> Any:
    if x.dtype.itemsize == 1 or any(options.values()) or any(other is not None for other in others):
        return None
    return functional.linear(x, w, bias)


def _rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    residual: Any = None,
    offset: float = 0,
) -> Any:
    if weight is None or residual is not None:
        return None
    wide, gain = x.float(), weight.float() + offset if offset else weight
    return [(gain * (wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt())).to(x.dtype)]


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _gelu(x: Tensor, approximate: str | None = None) -> Tensor:
    return functional.gelu(x, approximate=approximate or "none")


def _inlined(function: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    op = getattr(torch.ops.tuner, function.__name__[1:]).default

    def inlined(*given: Any, **options: Any) -> Any:
        """Our operators' results are contiguous, whatever their inputs are."""
        found = function(*given, **options)
        if found is None:
            return op(*given, **options)
        return [found[0].contiguous()] if isinstance(found, list) else found.contiguous()

    return op, inlined


_INLINED = dict([_inlined(_gemm), _inlined(_rms_norm), _inlined(_swiglu), _inlined(_gelu)])


def inline_operators(module: GraphModule) -> None:
    """In the graph that Dynamo gives, which is yet to be traced through."""
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _INLINED:
            node.target = _INLINED[node.target]
    module.recompile()
