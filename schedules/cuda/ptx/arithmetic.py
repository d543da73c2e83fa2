"""Conversions between 8, 16 and 32 bits, and the hardware's approximate functions."""

import math
from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.tir.expressions import as_float

PTX_TYPES = {"fp16": "f16", "bf16": "bf16", "fp32": "tf32", "fp8": "e4m3"}
PTX_TYPES |= {"int8": "s8", "fp4": "s8"}  # fp4 is dequantised to int8 first


def to_float(bits: Expr, dtype: str) -> Expr:
    """The fp32 value of the float in the low bits of a uint32."""
    if dtype == "fp32":
        return T.reinterpret("float32", bits)
    return as_float(T.reinterpret(DTYPES[dtype].long_name, T.cast(bits, "uint16")))


@T.inline
def round_pair(packed: Expr, low: Expr, high: Expr, dtype: str) -> None:
    """Round the fp32 values in two uint32 into the halves of a third."""
    T.ptx[f"cvt.rn.{PTX_TYPES[dtype]}x2.f32"](packed, to_float(high, "fp32"), to_float(low, "fp32"))


def in_registers(values: Sequence[Expr], dtype: str) -> list[Expr]:
    """Compute these values now, so that later uses read a register."""
    registers = T.alloc_local((len(values),), dtype)
    for at, value in enumerate(values):
        T.buffer_store(registers, T.cast(value, dtype), [at])
    return [registers[at] for at in range(len(values))]


def instruction(name: str, *operands: Expr, dtype: str = "float32") -> Expr:
    """The result of one PTX instruction, in a register."""
    result = T.alloc_local((1,), dtype)
    T.evaluate(T.ptx[name](result[0], *operands))
    return result[0]


def _shifted_fp8_pair(codes: Expr) -> Expr:
    """Low in fp16's exponent, a code is 2^-8 of its value. That of NaN carries into the top."""
    spread = instruction("prmt.b32", T.cast(codes, "uint32"), 0, 0x4140, dtype="uint32")
    sizes, tops = spread & T.uint32(0x007F007F), T.uint32(0x00800080)
    small = (sizes | sizes + T.uint32(0x00010001) & tops) << T.uint32(7)
    signed = small | (spread & tops) << T.uint32(8)
    return instruction("mul.f16x2", signed, T.uint32(0x5C005C00), dtype="uint32")


def from_fp8_pair(codes: Expr, dtype: str, has_fp8: bool = True) -> Expr:
    """The two fp8 codes in a uint16, as two 16-bit floats in a uint32."""
    pair = (
        instruction("cvt.rn.f16x2.e4m3x2", codes, dtype="uint32")
        if has_fp8
        else _shifted_fp8_pair(codes)
    )
    if dtype == "fp16":
        return pair
    high, low = to_float(pair >> T.uint32(16), "fp16"), to_float(pair, "fp16")
    return instruction("cvt.rn.bf16x2.f32", high, low, dtype="uint32")


def opaque(bits: Expr) -> Expr:
    """Copy 32 bits through a `mov`, which hides their origin from the compiler."""
    return instruction("mov.b32", bits, dtype=bits.ty.dtype)


def exp2(exponent: Expr) -> Expr:
    return instruction("ex2.approx.ftz.f32", exponent)


def exp(value: Expr) -> Expr:
    return exp2(value * T.float32(math.log2(math.e)))
