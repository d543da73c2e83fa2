"""Quantised blocks in torch: ggml's bytes, the numbers in them, and the kernels' panels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.ops.weights.ggml.formats import PANEL, Format, Numbers

_CHUNK = 1 << 20  # values that are worked on at a time


class Fields(NamedTuple):
    """The fields of some blocks, along the last axis. Those that a format lacks are None."""

    codes: Tensor
    d: Tensor
    scales: Tensor | None = None
    mins: Tensor | None = None
    dmin: Tensor | None = None


def chunks(n: int, k: int) -> Iterator[slice]:
    """Cut the rows into chunks of whole panels, whose unpacked values take little memory."""
    rows = max(_CHUNK // max(k * PANEL, 1), 1) * PANEL
    return (slice(first, min(first + rows, n)) for first in range(0, n, rows))


def _places(numbers: Numbers, count: int, device: torch.device) -> Iterator[tuple[Any, ...]]:
    """Yield each part with the slice of numbers that it holds, and their bytes and bits."""
    for part in numbers.parts:
        some = slice(None)
        if part.half is not None:
            some = slice(part.half * count // 2, (part.half + 1) * count // 2)
        byte, bit = part.place(torch.arange(count, device=device)[some], count)
        yield part, some, byte, bit.to(torch.uint8)


def _read(blocks: Tensor, numbers: Numbers | None, count: int) -> Tensor | None:
    if numbers is None:
        return None
    bits = blocks.new_zeros((*blocks.shape[:-1], count))
    for part, some, byte, bit in _places(numbers, count, blocks.device):
        bits[..., some] |= (blocks[..., byte] >> bit & 2**part.width - 1) << part.to
    return (bits ^ numbers.flip).short() - numbers.zero


def _write(blocks: Tensor, numbers: Numbers | None, values: Tensor | None) -> None:
    if numbers is not None and values is not None:
        bits = (values.short() + numbers.zero).to(torch.uint8) ^ numbers.flip
        for part, some, byte, bit in _places(numbers, values.shape[-1], blocks.device):
            blocks.index_add_(-1, byte, (bits[..., some] >> part.to & 2**part.width - 1) << bit)


def float_type(format: Format) -> torch.dtype:
    return torch.float16 if format.d_bytes == 2 else torch.float32


def encode(format: Format, fields: Fields) -> Tensor:
    """Encode fields as ggml's bytes, [..., nbytes]."""
    codes = fields.codes
    blocks = codes.new_zeros((*codes.shape[:-1], format.nbytes), dtype=torch.uint8)
    _write(blocks, format.codes, codes)
    _write(blocks, format.scales, fields.scales)
    _write(blocks, format.mins, fields.mins)
    sums = None if format.sums_at is None else codes.unflatten(-1, (-1, 16)).sum(-1)
    for at, value, dtype in (
        (format.d_at, fields.d, float_type(format)),
        (format.dmin_at, fields.dmin, float_type(format)),
        (format.sums_at, sums, torch.int16),
    ):
        if at is not None and value is not None:
            raw = value.to(dtype).contiguous().view(torch.uint8)
            blocks[..., at : at + raw.shape[-1]] = raw
    return blocks


def decode(format: Format, blocks: Tensor) -> Tensor:
    """The values of [..., nbytes] in fp32, rounded as ggml rounds them."""

    def scaled(at: int, numbers: Numbers | None, otherwise: int) -> Tensor:
        raw = blocks[..., at : at + format.d_bytes].clone(memory_format=torch.contiguous_format)
        whole = _read(blocks, numbers, format.groups)
        factor = raw.flatten().view(float_type(format)).view(*blocks.shape[:-1], 1).float()
        return (factor * (otherwise if whole is None else whole))[..., None]

    codes = _read(blocks, format.codes, format.size)
    assert codes is not None
    values: Tensor = codes.unflatten(-1, (-1, format.group)) * scaled(format.d_at, format.scales, 1)
    if format.dmin_at is not None:
        values -= scaled(format.dmin_at, format.mins, -1)
    return values.flatten(-2)


def _runs(format: Format) -> Iterator[tuple[int, slice, slice]]:
    """Each block of a step, a run of its bytes, and where those lie in the step."""
    for block in range(format.blocks):
        places = [format.moved(block, byte) for byte in range(format.nbytes)]
        starts = [at for at, to in enumerate(places) if not at or to != places[at - 1] + 1]
        for start, end in zip(starts, [*starts[1:], format.nbytes], strict=True):
            yield block, slice(start, end), slice(places[start], places[start] + end - start)


def to_panels(format: Format, blocks: Tensor) -> Tensor:
    """Reorder [rows, blocks, nbytes] into panels. The padding decodes to zero."""
    rows, count, _ = blocks.shape
    panels, steps, words, _ = format.packed_shape(rows, count * format.size)
    padded = blocks.new_zeros((panels * PANEL, steps, 4 * words))
    for block, source, place in _runs(format):
        own = blocks[:, block :: format.blocks, source]
        padded[:rows, : own.shape[1], place] = own
    by_row = padded.view(torch.int32).view(panels, PANEL, steps, words)
    return by_row.permute(0, 2, 3, 1).contiguous()


def from_panels(format: Format, panels: Tensor, rows: slice, k: int) -> Tensor:
    """Reverse `to_panels`, for the rows of one of `chunks`."""
    own = panels[rows.start // PANEL : -(-rows.stop // PANEL)].permute(0, 3, 1, 2)
    return from_words(format, own.flatten(0, 1)[: rows.stop - rows.start], k)


def from_words(format: Format, words: Tensor, k: int) -> Tensor:
    """ggml's blocks, from the words of some rows: [rows, steps, words]."""
    # `contiguous` would leave an empty tensor's strides.
    padded = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    blocks = padded.new_empty((*padded.shape[:2], format.blocks, format.nbytes))
    for block, source, place in _runs(format):
        blocks[:, :, block, source] = padded[..., place]
    return blocks.flatten(1, 2)[:, : k // format.size]


def decoded(format: Format, panels: Tensor, n: int, k: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield a weight's rows in fp32, a chunk at a time."""
    for rows in chunks(n, k):
        yield rows, decode(format, from_panels(format, panels, rows, k)).flatten(1)


def draw(format: Format, panels: Tensor, n: int, k: int, generator: torch.Generator) -> None:
    """Fill a weight with random bits, under scales that give its rows a norm of about one."""

    def numbers(shape: tuple[int, ...], kind: Numbers | None, count: int) -> Tensor | None:
        if kind is None:
            return None
        made = panels.new_empty((*shape, count), dtype=torch.int16)
        return made.random_(kind.limits[0], kind.limits[1] + 1, generator=generator)

    def factor(shape: tuple[int, ...], *kinds: Numbers | None) -> Tensor:
        size = k**-0.5
        for kind in kinds:
            size *= 2 / kind.limits[1] if kind else 1
        values = panels.new_empty((*shape, 1), dtype=torch.float32)
        return values.uniform_(-1.5 * size, 1.5 * size, generator=generator)

    for rows in chunks(n, k):
        shape = rows.stop - rows.start, k // format.size
        codes = numbers(shape, format.codes, format.size)
        assert codes is not None
        scales = numbers(shape, format.scales, format.groups)
        mins = numbers(shape, format.mins, format.groups)
        d, dmin = factor(shape, format.codes, format.scales), factor(shape, format.mins)
        made = to_panels(format, encode(format, Fields(codes, d, scales, mins, dmin)))
        panels[rows.start // PANEL :][: len(made)] = made
