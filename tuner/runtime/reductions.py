"""The public operators that reduce the last dimension of fp32, fp16 and bf16 tensors."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor

from tuner.ops import get_operator
from tuner.runtime.arguments import as_number
from tuner.runtime.dispatch import DISPATCHER

_call = DISPATCHER.call
_RMS_NORM, _LAYER_NORM, _SOFTMAX, _DOT, _GATING, _COSINE = map(
    get_operator, ("rms_norm", "layer_norm", "softmax", "dot", "topk_gating", "cosine_topk")
)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Any:
    """`x / sqrt(mean(x^2) + eps) * (weight + weight_offset)`, over the last dimension.

    With a `residual`, it returns `(rms_norm(x + residual), x + residual)`.
    """
    if eps.__class__ is not float or weight_offset.__class__ is not float:
        eps, weight_offset = as_number("eps", eps), as_number("weight_offset", weight_offset)
    return _call(_RMS_NORM, (x, weight, eps, residual, weight_offset), out)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.layer_norm` over the last dimension."""
    eps = eps if eps.__class__ is float else as_number("eps", eps)
    result: Tensor = _call(_LAYER_NORM, (x, weight, bias, eps), out)
    return result


def softmax(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Over the last dimension."""
    result: Tensor = _call(_SOFTMAX, (x,), out)
    return result


def dot(x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The dot product of two vectors, as a tensor of their type with no dimensions."""
    result: Tensor = _call(_DOT, (x, y), out)
    return result


def topk_gating(logits: Tensor, k: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    """For logits [..., experts]: the k largest of their softmax in fp32, and int32 indices.

    Both are [..., k], largest first. With `renormalize`, each token's weights sum to one.
    """
    options = (("k", k if k.__class__ is int else _as_k(k)), ("renormalize", renormalize))
    results: tuple[Tensor, Tensor] = _call(_GATING, (logits,), None, options)
    return results


def cosine_topk(queries: Tensor, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For queries [..., dim] and vectors [N, dim]: the k least `1 - cosine`, and int32 indices.

    Both are [..., k], nearest first; distances are fp32. A zero vector is at distance 1 from all.
    """
    results: tuple[Tensor, Tensor] = _call(
        _COSINE, (queries, vectors), None, (("k", k if k.__class__ is int else _as_k(k)),)
    )
    return results


def _as_k(k: Any) -> int:
    try:
        return operator.index(k)
    except TypeError:
        raise TypeError(f"k must be an int, not {k!r}") from None
