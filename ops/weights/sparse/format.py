"""The bytes of a packed sparse weight.

A block holds 64 rows for one step of the lifted K. Each window of four has two values, and their
2:4 metadata in a nibble, with the lower index in its low bits. A block is four strips of values,
each with a quarter of every row, and then one strip of metadata. So 8 rows of a strip lie together,
as tensor cores read them, and a block is loaded whole.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import join_nibbles, split_nibbles
from tuner.ops.weights.sparse.patterns import Pattern, step_k

if TYPE_CHECKING:
    from torch import Tensor

BLOCK_ROWS = 64
STRIPS = 4  # of values
_CHUNK = 1 << 24  # weights that are worked on at a time, which bounds the memory that takes


@dataclass(frozen=True)
class Block:
    """The layout for one type."""

    strip_values: int  # in each row of a strip
    strip_bytes: int  # in each row of a strip
    metadata_bytes: int  # in each row

    @property
    def metadata_at(self) -> int:
        return BLOCK_ROWS * STRIPS * self.strip_bytes

    @property
    def nbytes(self) -> int:
        return self.metadata_at + BLOCK_ROWS * self.metadata_bytes


@cache
def block_of(dtype: str) -> Block:
    values = step_k(dtype) // 2 // STRIPS
    return Block(values, values * DTYPES[dtype].bits // 8, step_k(dtype) // 8)


def packed_shape(n: int, k: int, dtype: str, pattern: Pattern) -> tuple[int, int, int]:
    """The shape of a packed weight: rows of blocks, steps, and bytes in a block."""
    return -(-n // BLOCK_ROWS), pattern.lifted_k(k, dtype) // step_k(dtype), block_of(dtype).nbytes


def pack(w: Tensor, dtype: str, pattern: Pattern, prune: bool) -> Tensor:
    """Raise `ValueError` at the first group with too few zeros, unless told to `prune` it."""
    import torch

    n, k = len(w), w.shape[1] * DTYPES[dtype].per_element
    packed = torch.empty(packed_shape(n, k, dtype, pattern), dtype=torch.int8, device=w.device)
    rows = _chunk_rows(k)
    for first in range(0, n if k else 0, rows):
        codes = _codes(w[first : first + rows], dtype)
        values, metadata = _claim(codes, dtype, pattern, prune, first)
        blocks = packed[first // BLOCK_ROWS : (first + rows) // BLOCK_ROWS]
        blocks.view(torch.uint8).copy_(_to_blocks(values, metadata, dtype, *blocks.shape[:2]))
    return packed


def unpack(packed: Tensor, n: int, k: int, dtype: str, pattern: Pattern | None) -> Tensor:
    """The dense [n, k] weight; or, with no pattern, the first k columns of the lifted one."""
    import torch

    kind = DTYPES[dtype]
    dense = packed.new_empty((n, k // kind.per_element * kind.itemsize), dtype=torch.uint8)
    rows = _chunk_rows(k)
    for first in range(0, n if k else 0, rows):
        codes = _windows(packed[first // BLOCK_ROWS : (first + rows) // BLOCK_ROWS], dtype)
        if pattern is not None and pattern.slides:
            count, length = pattern.groups(k)
            windows = codes[:, : count * (length // 2 - 1)].unflatten(1, (count, -1))
            codes = windows.new_zeros((len(windows), count, length // 2, 2))
            codes[:, :, :-1] = windows[..., :2]
            codes[:, :, 1:] |= windows[..., 2:]
        dense[first : first + rows] = _bytes(codes.flatten(1)[: n - first, :k], dtype)
    if not dense.numel():
        return dense.new_empty((n, k // kind.per_element), dtype=kind.torch)
    return dense.view(kind.torch)


def _chunk_rows(k: int) -> int:
    return max(_CHUNK // max(k, 1) // BLOCK_ROWS, 1) * BLOCK_ROWS


def _codes(stored: Tensor, dtype: str) -> Tensor:
    """Each value's bits, as an integer."""
    import torch

    if DTYPES[dtype].bits == 16:
        return stored.view(torch.int16)
    codes = stored.view(torch.uint8)
    return split_nibbles(codes) if dtype == "fp4" else codes


def _bytes(codes: Tensor, dtype: str) -> Tensor:
    import torch

    if dtype == "fp4":
        return join_nibbles(codes)
    return codes.contiguous().view(torch.uint8)


def _sizes(codes: Tensor, dtype: str) -> Tensor:
    """Integers that order as the magnitudes do, with NaN above all."""
    import torch

    if dtype == "int8":
        return codes.view(torch.int8).int().abs()
    return (codes & (1 << DTYPES[dtype].bits - 1) - 1).int()


def _claim(
    codes: Tensor, dtype: str, pattern: Pattern, prune: bool, first_row: int
) -> tuple[Tensor, Tensor]:
    """Assign non-zeros to windows. Return each row's values, two a window, and their metadata."""
    import torch
    from torch.nn.functional import pad

    k = codes.shape[1]
    if not pattern.length:  # each window takes its first two columns
        values = pad(codes * (_sizes(codes, dtype) > 0), (0, k % 2))
        lanes = torch.arange(values.shape[1], device=codes.device) % 2
        return values, lanes.to(torch.uint8).expand_as(values)
    count, length = pattern.groups(k)
    groups = pad(codes, (0, count * length - k)).unflatten(1, (count, length))
    sizes = _sizes(groups, dtype)
    lanes = torch.arange(length, dtype=torch.int32, device=codes.device)
    kept = sizes > 0
    if prune:
        rank = sizes * length - lanes  # of two equals, the first is kept
        least = rank.amin(2, keepdim=True)
        kept &= rank > torch.where(rank == least, 2**30, rank).amin(2, keepdim=True)
    elif (crowded := kept.sum(2) > length - 2).any():
        row, group = divmod(int(crowded.byte().argmax()), count)
        raise ValueError(
            f"w is not {pattern.name}: in row {first_row + row}, group {group} (columns"
            f" {group * length} to {min(group * length + length, k) - 1}) has"
            f" {int(kept[row, group].sum())} non-zeros, where {length - 2} fit;"
            " pass prune=True to drop the smallest"
        )
    masks = (kept.int() << lanes).sum(2, dtype=torch.int32)
    slots = _claims(length).to(codes.device)[masks]
    metadata = slots & 3
    columns = metadata.long() + lanes[: length - 2] // 2 * 2
    return (groups.gather(2, columns) * (slots > 3)).flatten(1), metadata.flatten(1)


@cache
def _claims(length: int) -> Tensor:
    """Tabulate each slot's metadata, plus 4 if it is in use, for each mask of non-zeros.

    From left to right, a window claims its first two non-zeros that no window has yet.
    """
    import torch

    choices = []
    for waiting in range(16):
        used = [lane for lane in range(4) if waiting >> lane & 1][:2]
        pair = sorted([*used, *(lane for lane in range(4) if lane not in used)][:2])
        choices.append([*(lane + 4 * (lane in used) for lane in pair), sum(1 << u for u in used)])
    table, masks = torch.tensor(choices, device="cpu"), torch.arange(1 << length, device="cpu")
    slots = []
    for _ in range(length // 2 - 1):
        chosen = table[masks & 15]
        slots.append(chosen[:, :2])
        masks = (masks ^ chosen[:, 2]) >> 2
    return torch.cat(slots, 1).to(torch.uint8)


def _to_blocks(values: Tensor, metadata: Tensor, dtype: str, count: int, steps: int) -> Tensor:
    import torch
    from torch.nn.functional import pad

    padding = (0, steps * step_k(dtype) // 2 - values.shape[1], 0, count * BLOCK_ROWS - len(values))
    # Padding too must name two indices in rising order: 0 and 1.
    nibbles = metadata[:, 0::2] | (metadata[:, 1::2] ^ 1) << 2
    nibbles = pad(nibbles, (0, padding[1] // 2, *padding[2:]))
    strips = [
        part.view(count, BLOCK_ROWS, steps, number, -1).permute(0, 2, 3, 1, 4).flatten(2)
        for part, number in (
            (_bytes(pad(values, padding), dtype), STRIPS),
            (_bytes(nibbles ^ 4, "fp4"), 1),
        )
    ]
    return torch.cat(strips, 2)


def _windows(blocks: Tensor, dtype: str) -> Tensor:
    """The lifted rows' codes, as [rows, windows, 4]."""
    import torch

    def by_row(part: Tensor, number: int) -> Tensor:
        strips = part.view(torch.uint8).unflatten(2, (number, BLOCK_ROWS, -1))
        rows: Tensor = strips.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)
        return rows.contiguous()

    at = block_of(dtype).metadata_at
    values: Tensor = _codes(by_row(blocks[..., :at], STRIPS), dtype).unflatten(1, (-1, 2))
    nibbles = _codes(by_row(blocks[..., at:], 1), "fp4")[..., None]
    lanes = torch.arange(4, dtype=torch.uint8, device=blocks.device)
    return values[..., :1] * (nibbles & 3 == lanes) | values[..., 1:] * (nibbles >> 2 == lanes)
