"""A dense weight as a CPU keeps it: in panels, where the 32-bit words of 16 rows lie together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.ggml.formats import PANEL

if TYPE_CHECKING:
    from torch import Tensor


def per_word(dtype: str) -> int:
    """Count the torch elements in a 32-bit word."""
    return 4 // DTYPES[dtype].itemsize


def packed_shape(n: int, stored_k: int, dtype: str) -> tuple[int, int, int]:
    return -(-n // PANEL), -(-stored_k // per_word(dtype)), PANEL * per_word(dtype)


def pack(w: Tensor, dtype: str) -> Tensor:
    """Zeros pad the rows and the last word."""
    import torch

    panels, words, _ = packed_shape(len(w), w.shape[1], dtype)
    raw = torch.uint8 if w.itemsize == 1 else w.dtype  # torch cannot copy fp4
    padded = w.new_zeros((panels * PANEL, words * per_word(dtype)), dtype=raw)
    padded[: len(w), : w.shape[1]] = w.view(raw)
    by_row = padded.flatten().view(torch.int32).view(panels, PANEL, words)
    return by_row.transpose(1, 2).contiguous().view(panels, words, PANEL).view(w.dtype)


def unpack(data: Tensor, n: int, stored_k: int) -> Tensor:
    """Recover the matrix, whose rows may not be contiguous."""
    import torch

    panels, words, width = data.shape
    by_row = data.view(torch.int32).transpose(1, 2).contiguous().flatten()
    return by_row.view(data.dtype).view(panels * PANEL, words * width // PANEL)[:n, :stored_k]
