"""Lay codes and their scales out in low-bit blocks, and decode those, in torch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tuner.ops.core import low_precision
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.lowbit.format import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    FACTOR_BYTES,
    THREADS,
    LowBitFormat,
)

_CHUNK = 1 << 21  # values at a time, which bounds the memory that is needed beside the result
# Rows are (block, warp, half, row of eight), and columns are (step, eight, lane of four, pair).
_CODE_ORDER, _GROUP_ORDER = (0, 4, 1, 3, 6, 7, 5, 2), (0, 4, 5, 1, 3, 2)
_WORD_ORDER = (0, 1, 4, 2, 5, 3, 6)


class Fields(NamedTuple):
    """Some rows of a weight, in the types that a block stores."""

    codes: Tensor  # uint8, one for each value
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # like the scales, in uint8
    factor: Tensor | None = None  # one fp32


def _chunks(blocks: int, steps: int) -> Iterator[tuple[slice, slice]]:
    """Yield some blocks at a time, with their rows."""
    count = max(_CHUNK // max(steps * BLOCK_ROWS * BLOCK_COLUMNS, 1), 1)
    for first in range(0, blocks * bool(steps), count):
        yield slice(first, first + count), slice(first * BLOCK_ROWS, (first + count) * BLOCK_ROWS)


def pack(data: Tensor, format: LowBitFormat, span: int, rows_of: Callable[[slice], Fields]) -> None:
    """Fill blocks with a weight's fields, in which each `span` columns share a scale."""
    width = data.shape[1] * BLOCK_COLUMNS
    groups = torch.arange(0, width, format.group_size, device=data.device) // span
    for blocks, rows in _chunks(*data.shape[:2]):
        codes, scales, zeros, factor = rows_of(rows)
        below = -len(codes) % BLOCK_ROWS
        parts = [_by_thread(pad(codes, (0, width - codes.shape[1], 0, below)), format)]
        for numbers in (scales, zeros):
            if numbers is not None:
                spread = numbers[:, groups.clamp(max=numbers.shape[1] - 1)]
                parts.append(_by_group(pad(spread, (0, 0, 0, below)), format))
        if factor is not None:
            copies = factor.reshape(1).repeat(*parts[0].shape[:2], FACTOR_BYTES // 4)
            parts.append(copies.view(torch.uint8))
        data[blocks] = torch.cat(parts, 2).view(torch.int8)


def _by_thread(codes: Tensor, format: LowBitFormat) -> Tensor:
    blocks, steps = len(codes) // BLOCK_ROWS, codes.shape[1] // BLOCK_COLUMNS
    registers = codes.reshape(blocks, 4, 2, 8, steps, 16, 4, 2).permute(_CODE_ORDER)
    words = registers.reshape(blocks, steps, THREADS, 2, -1, 4, format.per_word)
    ordered = words.permute(_WORD_ORDER).flatten(2)
    return low_precision.join_nibbles(ordered) if format.bits == 4 else ordered


def _by_group(numbers: Tensor, format: LowBitFormat) -> Tensor:
    parts = numbers.reshape(len(numbers) // BLOCK_ROWS, 4, 2, 8, -1, format.groups)
    return parts.permute(_GROUP_ORDER).flatten(2).view(torch.uint8)


def _inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def decoded(data: Tensor, n: int, k: int, format: LowBitFormat) -> Tensor:
    """The matrix [n, k] that blocks stand for, to the last bit as kernels expand it."""
    values = data.new_empty((n, k), dtype=DTYPES[format.dtype].torch)
    for blocks, rows in _chunks(*data.shape[:2]):
        own = values[rows]
        own.copy_(_values(data[blocks].view(torch.uint8), format)[: len(own), :k])
    return values


def _values(data: Tensor, format: LowBitFormat) -> Tensor:
    blocks, steps, _ = data.shape

    def of_rows(numbers: Tensor) -> Tensor:
        parts = numbers.reshape(blocks, steps, format.groups, 4, 8, 2)
        return parts.permute(_inverse(_GROUP_ORDER)).reshape(blocks * BLOCK_ROWS, -1, 1).float()

    ends = [format.scales_at, format.zeros_at, format.factor_at]
    codes, scales, zeros, factors = data.tensor_split(ends, 2)
    codes = low_precision.split_nibbles(codes) if format.bits == 4 else codes
    words = codes.reshape(blocks, steps, -1, THREADS, 4, 2, format.per_word)
    registers = words.permute(_inverse(_WORD_ORDER)).reshape(blocks, steps, 4, 8, 4, 2, 16, 2)
    codes = registers.permute(_inverse(_CODE_ORDER))
    codes = codes.reshape(blocks * BLOCK_ROWS, -1, format.group_size)
    dtype = DTYPES[format.dtype].torch
    if format.codes == "mxfp4":
        scales = scales.to(torch.int16) << 7
    if format.codes == "nvfp4":
        factor = factors[:, :, :4].view(torch.float32)
        scales = (scales.view(DTYPES["fp8"].torch).float() * factor).to(dtype)
    if format.codes == "int4":
        values = codes.float() - (of_rows(zeros) if format.zero_points else 8)
    else:
        codes = low_precision.join_nibbles(codes) if format.bits == 4 else codes
        values = low_precision.decode(codes.view(DTYPES[format.element].torch), torch.float32)
    return (values * of_rows(scales.view(dtype))).flatten(1)
