"""The public operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tuner.ops import get_operator
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.ops.weights.prepacked.weight import PrepackedWeight
from tuner.ops.weights.sparse.weight import SparseWeight
from tuner.runtime.arguments import Options, as_number
from tuner.runtime.dispatch import DISPATCHER

_call = DISPATCHER.call
_GEMM, _QUANTIZE_ROWS, _ATTENTION = map(get_operator, ("gemm", "quantize_rows", "attention"))
_QUANT_GEMV, _DEQUANTIZE = map(get_operator, ("quant_gemv", "dequantize"))


def gemm(
    x: Tensor,
    w: Tensor | PrepackedWeight | SparseWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    x_scale: Tensor | float | None = None,
    w_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | str | None = None,
    fast_accum: bool = False,
    allow_tf32: bool = False,
    lifted: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ w.T * scales + bias)`, by the fastest kernel in the database.

    x is [..., K], w is [N, K], bias is [N] and the result is [..., N], as in
    `torch.nn.functional.linear`. With `out`, the result is written there.

    x and w share a type: bf16, fp16, fp32, fp8 (e4m3), int8 or fp4. The last three take scales:
    one for the tensor, one for each row or, for fp8, [..., K/128] and [N/128, K/128] for blocks.
    `activation` is "relu", "gelu", "gelu_tanh" or "silu". `fast_accum` lets fp8 sums stay in the
    tensor cores' 14 bits, and `allow_tf32` lets fp32 operands be rounded to TF32.

    w may come from `prepack` or `sparsify`. `lifted` says that x comes from
    `quantize_rows(lift=w.pattern)`.
    """
    if x_scale is not None or w_scale is not None:
        x_scale, w_scale = _as_tensor(x_scale, x), _as_tensor(w_scale, x)
        if out_dtype is None and isinstance(out, Tensor):
            out_dtype = out.dtype
    options: Options = ()
    if activation is not None or out_dtype is not None or fast_accum or allow_tf32 or lifted:
        options = (
            ("activation", activation), ("out_dtype", out_dtype),
            ("fast_accum", fast_accum), ("allow_tf32", allow_tf32), ("lifted", lifted),
        )  # fmt: skip
    result: Tensor = _call(_GEMM, (x, w, bias, x_scale, w_scale), out, options)
    return result


def quantize_rows(
    x: Tensor,
    dtype: torch.dtype | str,
    group_size: int | None = None,
    scale: Tensor | float | None = None,
    *,
    lift: str | None = None,
) -> tuple[Tensor, Tensor]:
    """fp8, int8 or fp4 codes for x [..., K], and the scales that turn them back into x.

    The scales are fp32: [..., 1], or [..., K / group_size] rounded up. A `scale` that is given, for
    the tensor or for each row, is used instead and returned. fp4 codes are [..., K / 2] pairs.

    With `lift`, the codes are laid out for a weight of that sparsity, and `gemm(lifted=True)`.
    """
    if isinstance(scale, int | float) and not 0 < scale < torch.inf:
        raise ValueError(f"scale is {scale}; it must be above zero and finite")
    given = _as_tensor(scale, x)
    options = (("out_dtype", dtype), ("group_size", group_size), ("lift", lift))
    result = _call(_QUANTIZE_ROWS, (x, given), None, options)
    return tuple(result) if given is None else (result, given)


def _as_tensor(scale: Any, beside: object) -> Any:
    """Anything but a number is left for dispatch to check."""
    if isinstance(scale, int | float) and isinstance(beside, Tensor):
        return torch.full((1,), scale, dtype=torch.float32, device=beside.device)
    return scale


def quant_gemv(x: Tensor, w: QuantWeight, *, out: Tensor | None = None) -> Tensor:
    """`x @ w.T` for x [..., K] in bf16, fp16 or fp32, without ever decoding w in memory.

    As in ggml, x is first rounded to int8, with a scale for each 32 values. Kernels are fastest up
    to 16 rows.
    """
    result: Tensor = _call(_QUANT_GEMV, (x, w), out)
    return result


def dequantize(
    w: QuantWeight, dtype: torch.dtype | str | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The values of w, as [N, K]. They are in `dtype`, or else that of `out`, or else fp32."""
    dtype = getattr(out, "dtype", torch.float32) if dtype is None else dtype
    result: Tensor = _call(_DEQUANTIZE, (w,), out, (("dtype", dtype),))
    return result


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    window: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v`, for tensors of [batch, heads, seq, dim].

    k and v may have fewer heads than q. A sequence's keys j count for `kv_starts <= j < kv_lens`.
    With `causal`, the last query sees up to the last of those, and each before it one fewer. A
    query sees only the last `window` of its keys, and one that sees none gives zeros.
    """
    if scale is None:  # a q that is no tensor is refused below
        scale = max([1, *map(int, getattr(q, "shape", ())[-1:])]) ** -0.5
    arguments = q, k, v, as_number("scale", scale, positive=True), kv_starts, kv_lens
    result: Tensor = _call(_ATTENTION, arguments, out, (("causal", causal), ("window", window)))
    return result
