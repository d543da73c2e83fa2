"""Checks of a call's tensors that several operators share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tuner.ops.core.dtypes import FLOATS, find_dtype

if TYPE_CHECKING:
    from torch import Tensor


def check_alike(tensors: Mapping[str, Tensor | None]) -> tuple[str, tuple[int, ...]]:
    """Check that the tensors have one float type and one shape, and return those."""
    lead, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor is None or first is None:
            raise TypeError(f"{name} must be a torch.Tensor, not None")
        check_like(name, tensor, lead, first, tuple(first.shape))
    assert first is not None
    return str(find_dtype(first.dtype)), tuple(first.shape)


def check_like(name: str, tensor: Tensor, lead: str, first: Tensor, shape: tuple[int, ...]) -> None:
    """Raise unless a tensor has the type of the first, whose name is `lead`, and this shape."""
    check_float(lead, first)
    if tensor.dtype != first.dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must match {lead}, {first.dtype}")
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; it must be {shape} to match {lead}"
        )


def check_float(name: str, tensor: Tensor | None) -> None:
    if tensor is not None and find_dtype(tensor.dtype) not in FLOATS:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {', '.join(FLOATS)}")


def is_per_row(scale: Tensor, rows: Sequence[int]) -> bool:
    """Whether a scale has one value for each row, flat or in the rows' shape, ignoring ones."""
    return _squeezed(scale.shape) in (_squeezed(rows), _squeezed([math.prod(rows)]))


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
