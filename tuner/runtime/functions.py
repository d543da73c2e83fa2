"""The public operators."""

from __future__ import annotations

from torch import Tensor

from tuner.ops import get_operator
from tuner.runtime.dispatch import DISPATCHER

_call = DISPATCHER.call
_GEMM = get_operator("gemm")


def gemm(x: Tensor, w: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias`, as `torch.nn.functional.linear`, by the fastest kernel in the database.

    x is [..., K], w is [N, K], bias is [N] and the result is [..., N]. All are fp16, bf16 or fp32
    alike, and on one device. With `out`, the result is written there.
    """
    result: Tensor = _call(_GEMM, (x, w, bias), out)
    return result
