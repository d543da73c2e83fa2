"""Check the tensors of a call on experts, and derive its sizes and options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.ops.core.arguments import check_float
from tuner.ops.core.dtypes import find_dtype
from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.options import SCALED_DTYPES
from tuner.ops.weights.sparse.patterns import DENSE

if TYPE_CHECKING:
    from torch import Tensor


def check_indices(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if (dtype := str(getattr(tensor, "dtype", None))) not in ("torch.int32", "torch.int64"):
        raise TypeError(f"{name} has dtype {dtype}; it must be int32 or int64")
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def sizes_of(name: str, w: Any, transposed: bool) -> tuple[int, int, int]:
    """A weight's E, N and K."""
    if w is None:
        raise TypeError(f"{name} must be a torch.Tensor, not None")
    if len(shape := tuple(w.shape)) != 3:
        raise ValueError(f"{name} has shape {shape}; it must have a matrix for each expert")
    return (shape[0], shape[2], shape[1]) if transposed else (shape[0], shape[1], shape[2])


def storage_of(
    x: Tensor, weights: Mapping[str, Any], scales: Sequence[Tensor | None]
) -> tuple[dict[str, Any], str]:
    """The options that say how all of these weights are stored, and their sparsity."""
    forms = [_form(name, w, x) for name, w in weights.items()]
    if forms[0] != forms[-1]:
        found = " and ".join(str(w if hasattr(w, "packing") else w.dtype) for w in weights.values())
        raise TypeError(f"{' and '.join(weights)} must have one format, not {found}")
    (options, sparsity), layouts = forms[0], ["tensor", "row", "block"]
    needs_scale = "w_dtype" in options and "group_size" not in options
    for (name, w), scale in zip(weights.items(), scales, strict=True):
        if needs_scale != (scale is not None):
            verb = "needs" if needs_scale else "is not fp8 or int8 codes, so it takes no"
            raise TypeError(f"{name} {verb} {name}_scale")
        if scale is not None:
            layouts = [own for own in _layouts(name, w, scale) if own in layouts]
    if not layouts:
        raise ValueError(f"the scales of {' and '.join(weights)} must have one layout")
    return options | ({"w_scale": layouts[0]} if needs_scale else {}), sparsity


def _form(name: str, w: Any, x: Tensor) -> tuple[dict[str, Any], str]:
    dtype, sparsity = find_dtype(w.dtype), getattr(w, "pattern", DENSE)
    if dtype in SCALED_DTYPES:
        return {"w_dtype": dtype}, sparsity
    if w.dtype != x.dtype and hasattr(w, "packing"):
        raise TypeError(f"{name} is packed for an x in {w.dtype}, and x is {x.dtype}; cast x")
    if w.dtype != x.dtype:
        raise TypeError(f"{name} has dtype {w.dtype}; it must match x, {x.dtype}, or be codes")
    return low_bit.options if (low_bit := getattr(w, "low_bit", None)) else {}, sparsity


def _layouts(name: str, w: Any, scale: Tensor) -> list[str]:
    """Those that a scale's shape allows."""
    check_float(f"{name}_scale", scale)
    count, n, k = w.shape
    blocks = count, -(-n // BLOCK), -(-k // BLOCK)
    shapes = {
        "tensor": [(count,), (count, 1), (count, 1, 1)],
        "row": [(count, n), (count, n, 1)],
        "block": [blocks],
    }
    if found := [layout for layout, own in shapes.items() if tuple(scale.shape) in own]:
        return found
    raise ValueError(
        f"{name}_scale has shape {tuple(scale.shape)}; it must be {(count,)}, {(count, n)} or,"
        f" for blocks, {blocks}"
    )
