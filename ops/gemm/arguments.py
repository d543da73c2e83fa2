"""Check the tensors of a `tuner.gemm` call, and derive its sizes and options."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tuner.ops.core.arguments import is_per_row
from tuner.ops.core.dtypes import DTYPES, FLOATS, LOW_PRECISION, find_dtype
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.packed import PackedWeight
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS

if TYPE_CHECKING:
    from torch import Tensor


def check_operands(
    x: Tensor, w: Tensor | PackedWeight, bias: Tensor | None, lifted: bool
) -> tuple[str, int, int]:
    """Check the operands against each other, and return their type, N and K."""
    dtype = find_dtype(x.dtype)
    if getattr(w, "order", None) is not None:
        raise TypeError("w has reordered groups; only tuner.gemm itself takes those")
    if dtype is None or dtype not in (*FLOATS, *LOW_PRECISION):
        raise TypeError(f"x has dtype {x.dtype}; gemm takes {', '.join((*FLOATS, *LOW_PRECISION))}")
    is_ggml = hasattr(w, "w_dtype") and dtype in FLOATS  # which takes any of those
    for name, other in (("w", None if is_ggml else w), ("bias", bias if dtype in FLOATS else None)):
        if other is not None and other.dtype != x.dtype:
            raise TypeError(f"{name} has dtype {other.dtype}; it must match x, {x.dtype}")
    if len(w.shape) != 2:
        raise ValueError(f"w has shape {tuple(w.shape)}; it must be [N, K]")
    n, stored_k = w.shape
    k, width, hint = stored_k * DTYPES[dtype].per_element, stored_k, ""
    if isinstance(w, PackedWeight) and w.pattern != DENSE and PATTERNS[w.pattern].slides:
        wide = PATTERNS[w.pattern].lifted_k(k, dtype) // DTYPES[dtype].per_element
        width = wide if lifted else width
        hint = f", or [..., {wide}] with lifted=True"
        hint = f", once lifted for {w.pattern}" if lifted else hint
    if x.shape[-1:] != (width,):
        raise ValueError(
            f"x has shape {tuple(x.shape)}; it must be [..., {width}]"
            f" to match w [{n}, {stored_k}]{hint}"
        )
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be [{n}] to match w")
    return dtype, n, k


def scale_layouts(
    x_scale: Tensor | None, w_scale: Tensor | None, rows: tuple[int, ...], n: int, k: int
) -> dict[str, str]:
    """Tell each scale's layout from its shape. `rows` is x's leading dimensions."""
    m, groups = math.prod(rows), -(-k // BLOCK)
    x_blocks, w_blocks = (*rows, groups), (-(-n // BLOCK), groups)
    if (
        x_scale is not None
        and w_scale is not None
        and x_scale.shape in (x_blocks, (m, groups))
        and w_scale.shape == w_blocks
        and w_scale.numel() > 1
    ):
        return {"x_scale": "block", "w_scale": "block"}

    def layout(name: str, scale: Tensor | None, own: tuple[int, ...]) -> str:
        if scale is None:
            return "none"
        if scale.numel() == 1 or is_per_row(scale, own):
            return "tensor" if scale.numel() == 1 else "row"
        raise ValueError(
            f"{name} has shape {tuple(scale.shape)}; it must have one value, or {math.prod(own)}"
            f" for the rows. Block scales are x_scale {[*x_blocks]} with w_scale {[*w_blocks]}"
        )

    x_layout, w_layout = layout("x_scale", x_scale, rows), layout("w_scale", w_scale, (n,))
    if m == 1 and (x_layout, w_layout) == ("tensor", "row"):
        x_layout = "row"  # a single row's scale is both; this is the pair that libraries take
    return {"x_scale": x_layout, "w_scale": w_layout}


def check_like_result(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}, as y is")
    if find_dtype(tensor.dtype) != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {dtype}, as y is")


def implied_out_dtype(dtype: str, typed: Sequence[Tensor], options: Mapping[str, object]) -> object:
    """The result's type where the caller names none. Codes take that of a bias or its like."""
    if dtype in FLOATS:
        return dtype
    if typed:
        return typed[0].dtype
    plain = all(options.get(n, "none") == "none" for n in ("x_scale", "w_scale", "activation"))
    return "int32" if dtype == "int8" and plain else "bf16"
