"""Low-bit codes to pairs of 16-bit floats, in registers. Only the last product rounds."""

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.weights.lowbit.format import LowBitFormat
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES, instruction
from tuner.schedules.device import Device

_FRACTIONS = {"bf16": 7, "fp16": 10, "fp8": 3, "fp4": 1}
_BIASES = {"bf16": 127, "fp16": 15, "fp8": 7, "fp4": 1}
_A_AND_B_OR_C = 0xEA


def _both(bits: int) -> Expr:
    return T.uint32(bits * 0x10001)


def _power_of_two(exponent: int, dtype: str) -> int:
    return (_BIASES[dtype] + exponent) << _FRACTIONS[dtype]


def _integer_base(dtype: str) -> int:
    """The float whose last place is worth 1, so that an integer in its low bits is added to it."""
    return _power_of_two(_FRACTIONS[dtype], dtype)


def _word(name: str, *operands: Expr) -> Expr:
    return instruction(name, *operands, dtype="uint32")


def _merged(word: Expr, left: int, mask: int, others: Expr) -> Expr:
    """Shift a word to the left, keep `mask` of each half, and add other bits."""
    shifted = word << T.uint32(left) if left > 0 else word >> T.uint32(-left)
    return _word("lop3.b32", shifted, _both(mask), others, _A_AND_B_OR_C)


def scale_of(stored: Expr, row: int, factor: Expr | None, format: LowBitFormat) -> Expr:
    """One row's scale in both halves of a register, from the stored scales of two rows."""
    if factor is not None:  # an fp8 in the low bits of fp32's exponent is 2^-120 of its value
        small = T.reinterpret("float32", stored << T.uint32(20 - 8 * row) & T.uint32(0x7F << 20))
        scale = instruction("mul.f32", instruction("mul.f32", small, T.float32(2.0**120)), factor)
        return _word(f"cvt.rn.{PTX_TYPES[format.dtype]}x2.f32", scale, scale)
    if format.scale_bytes == 2:
        return _word("prmt.b32", stored, stored, T.uint32(0x1010 + 0x2222 * row))
    return _word("prmt.b32", stored, T.uint32(0), T.uint32(0x4040 + 0x0101 * row)) << T.uint32(7)


def zero_of(stored: Expr | None, row: int, format: LowBitFormat) -> Expr:
    """Likewise its zero point, added to the base that the codes are added to."""
    base = _integer_base(format.dtype)
    if stored is None:
        return _both(base + 8)
    return _word("prmt.b32", stored, T.uint32(base), T.uint32(0x5050 + 0x0101 * row))


def needs_fma(dtype: str, device: Device) -> bool:
    """Whether the card has no other arithmetic for pairs of this type."""
    return dtype == "bf16" and not device.has("bf16x2")


def expand(
    to: Expr,
    word: Expr,
    at: int,
    scale: Expr,
    zero: Expr,
    format: LowBitFormat,
    by_fma: bool = False,
) -> None:
    """Set a register to the values of the codes that lie at a bit of each half of a word."""
    codes, dtype, pairs = format.element, format.dtype, f"{PTX_TYPES[format.dtype]}x2"
    base = _both(_integer_base(dtype))

    def minus(a: Expr, b: Expr) -> tuple[Expr, ...]:
        minus_one = _both(0x8000 | _power_of_two(0, dtype))
        return (f"fma.rn.{pairs}", b, minus_one, a) if by_fma else (f"sub.{pairs}", a, b)

    def times(a: Expr, b: Expr) -> tuple[Expr, ...]:
        return (f"fma.rn.{pairs}", a, b, _both(0x8000)) if by_fma else (f"mul.{pairs}", a, b)

    if codes == "int4":
        values = _word(*minus(_merged(word, -at, 0xF, base), zero))
    elif codes == "int8":  # in two's complement, the top bit is worth -128
        low, top = (_merged(word, -at, mask, base) for mask in (0x7F, 0x80))
        values = _word(*minus(low, top))
    else:  # in the low bits of the exponent, a code's size is off by the biases' difference
        places = _FRACTIONS[dtype] - _FRACTIONS[codes]
        size = _merged(word, places - at, (1 << format.bits - 1) - 1 << places, T.uint32(0))
        signed = _merged(word, 16 - format.bits - at, 0x8000, size)
        factor = _both(_power_of_two(_BIASES[dtype] - _BIASES[codes], dtype))
        values = _word(*times(signed, factor))
    name, *operands = times(values, scale)
    T.evaluate(T.ptx[name](to, *operands))
