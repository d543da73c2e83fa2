"""Row quantisation in torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tuner.ops.core import low_precision
from tuner.ops.quantize_rows.options import SMALLEST_SCALE, QuantizeSpec
from tuner.ops.weights.sparse.patterns import PATTERNS, lift

if TYPE_CHECKING:
    from torch import Tensor


def quantized(x: Tensor, spec: QuantizeSpec, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes and scales of a matrix. Both divisions round to fp32, whatever x's type."""
    from torch.nn.functional import pad

    k = x.shape[1]
    size = spec.group_size or max(k, 1)
    count = -(-k // size) if spec.group_size else 1
    groups = pad(x, (0, count * size - k)).unflatten(1, (count, size))
    if scale is None:
        # By a tensor: on a GPU, torch would multiply by a number's reciprocal.
        largest = x.new_full((1,), low_precision.LARGEST[spec.out_dtype])
        scale = (groups.abs().amax(2) / largest).float().clamp(min=SMALLEST_SCALE)
    else:
        scale = scale.float().reshape(-1, 1)
    ratios = (groups / scale[..., None]).float().flatten(1)[:, :k]
    codes = low_precision.encode(ratios, spec.out_dtype)
    return lift(codes, PATTERNS[spec.lift]) if spec.lifts else codes, scale


def quantized_rows(x: Tensor, spec: QuantizeSpec, scale: Tensor | None) -> tuple[Tensor, ...]:
    """The results of a call, for x [..., K]: its codes, and its scales unless they are given."""
    import torch

    if torch.is_grad_enabled() and x.requires_grad:
        raise ValueError("an argument needs a gradient, but codes have none; use torch.no_grad()")
    *rows, k = x.shape
    codes, scales = quantized(x.reshape(math.prod(rows), k).float(), spec, scale)
    codes = codes.contiguous().view(*rows, codes.shape[1])
    if scale is not None:
        return (codes,)
    return codes, scales.T.contiguous().T.view(*rows, scales.shape[1])
