"""TIR that decodes a step of a quantised row, derived from its format. Indices may be TIR too."""

from collections.abc import Callable, Iterable
from typing import Any

from tvm.script import tirx as T

from tuner.ops.tir.expressions import as_float, nearest_integer
from tuner.ops.weights.ggml.formats import PANEL, Bits, Format, Numbers

Words = Callable[[Any], Any]  # a step's int32 at an index

_EACH_BYTE = 0x01010101
_LEAST_BITS = 7 << 23  # the least maximum of x, as bits: 127 over anything less would overflow


def _bits_at(words: Words, byte: Any, bit: Any = 0) -> Any:
    """Shift a word down to a byte and a bit. The bits shifted in at the top are not zero."""
    return words(byte // 4) >> T.cast(byte % 4 * 8 + bit, "int32")


def _part(format: Format, words: Words, block: Any, part: Bits, index: Any, count: int) -> Any:
    byte, bit = part.place(index, count)
    return _bits_at(words, byte + (format.moved(block, part.at) - part.at), bit)


def signed_byte(word: Any, which: Any) -> Any:
    return word << T.cast(24 - 8 * which, "int32") >> 24


def zero_of(format: Format) -> int:
    """The zero point: how much the bytes of `code_word` exceed their codes."""
    return 0 if format.codes.flip else format.codes.zero


def _four(
    format: Format, words: Words, block: Any, parts: Iterable[Bits], index: Any, count: int
) -> Any:
    """Four neighbours in a list of `count` numbers, as bytes."""
    word = T.int32(0)
    for part in parts:
        bits = _part(format, words, block, part, index, count)
        if part.width == 8:
            return bits
        if part.run == 1:  # four neighbouring bits, which go to a byte each
            bits = (bits & 15) * 0x204081
        word |= (bits & (2**part.width - 1) * _EACH_BYTE) << part.to
    return word


def code_word(format: Format, words: Words, at: Any) -> Any:
    """Codes `4 * at` to `4 * at + 3`, as signed bytes."""
    block, index = at * 4 // format.size, at * 4 % format.size
    return _four(format, words, block, format.codes.parts, index, format.size)


def number_word(format: Format, words: Words, numbers: Numbers, column: int) -> tuple[Any, int]:
    """The bits of four groups' numbers, and which byte has those of a column's group."""
    block, index = column // format.size, column % format.size // format.group
    parts = (part for part in numbers.parts if part.half in (None, 2 * index // format.groups))
    return _four(format, words, block, parts, index // 4 * 4, format.groups), index % 4


def _number(format: Format, words: Words, block: Any, numbers: Numbers, index: Any) -> Any:
    def of_half(half: int) -> Any:
        number = T.int32(0)
        for part in numbers.parts:
            if part.half in (None, half):
                bits = _part(format, words, block, part, index, format.groups)
                number |= (bits & 2**part.width - 1) << part.to
        return (number ^ numbers.flip) - numbers.zero

    if all(part.half is None for part in numbers.parts):
        return of_half(0)
    second = -T.cast(index // (format.groups // 2), "int32")  # a mask, or a GPU would branch
    return of_half(0) & ~second | of_half(1) & second


def block_factor(format: Format, words: Words, column: Any, at: int) -> Any:
    """The float at a byte of a column's block."""
    bits = _bits_at(words, format.moved(column // format.size, at))
    if format.d_bytes == 4:
        return T.reinterpret("float32", bits)
    return as_float(T.reinterpret("float16", T.cast(bits, "uint16")))


def _factor(format: Format, words: Words, column: Any, at: int, numbers: Numbers | None) -> Any:
    block, index = column // format.size, column % format.size // format.group
    factor = block_factor(format, words, column, at)
    return factor * as_float(_number(format, words, block, numbers, index)) if numbers else factor


def scale_at(format: Format, words: Words, column: Any) -> Any:
    """The scale that the code in a column is multiplied by."""
    return _factor(format, words, column, format.d_at, format.scales)


def offset_at(format: Format, words: Words, column: Any) -> Any:
    """The offset that is added after the scale, in a format that has `dmin_at`."""
    assert format.dmin_at is not None
    factor = _factor(format, words, column, format.dmin_at, format.mins)
    return -factor if format.mins else factor


def element(format: Format, w: Any, row: Any, column: Any) -> Any:
    """One value of a weight's panels, in fp32."""

    def words(at: Any) -> Any:
        return w[row // PANEL, column // format.step, at, row % PANEL]

    place = column % format.step
    code = signed_byte(code_word(format, words, place // 4), place % 4) - zero_of(format)
    value = as_float(code) * scale_at(format, words, place)
    return value if format.dmin_at is None else value + offset_at(format, words, place)


def x_scale(largest_bits: Any) -> Any:
    """The scale of activations with this largest `size_bits`. It is finite only if they all are."""
    return T.reinterpret("float32", T.max(largest_bits, _LEAST_BITS)) * T.float32(1 / 127)


def x_code(value: Any, largest_bits: Any) -> Any:
    """Quantise an activation to an int8 code, held in an int32."""
    largest = T.reinterpret("float32", T.max(largest_bits, _LEAST_BITS))
    return nearest_integer(value * (T.float32(127) / largest))
