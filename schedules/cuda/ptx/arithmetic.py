"""Conversions between 16 and 32 bits, and the hardware's approximate functions."""

import math
from collections.abc import Sequence
from typing import Any

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.tir import expressions
from tuner.ops.tir.expressions import as_float

PTX_TYPES = {
    "fp16": "f16",
    "bf16": "bf16",
    "fp32": "tf32",
    "fp8": "e4m3",
    "int8": "s8",
    "fp4": "s8",
}


def to_float(bits: Any, dtype: str) -> Any:
    """The fp32 value of the float in the low bits of a uint32."""
    if dtype == "fp32":
        return T.reinterpret("float32", bits)
    return as_float(T.reinterpret(DTYPES[dtype].long_name, T.cast(bits, "uint16")))


@T.inline
def round_pair(packed: Any, low: Any, high: Any, dtype: str) -> None:
    """Round the fp32 values in two uint32 into the halves of a third."""
    T.ptx[f"cvt.rn.{PTX_TYPES[dtype]}x2.f32"](packed, to_float(high, "fp32"), to_float(low, "fp32"))


def in_registers(values: Sequence[Expr], dtype: str) -> list[Expr]:
    """Compute these values now, so that later uses read a register."""
    registers = T.alloc_local((len(values),), dtype)
    for at, value in enumerate(values):
        T.buffer_store(registers, T.cast(value, dtype), [at])
    return [registers[at] for at in range(len(values))]


def opaque(bits: Expr) -> Expr:
    """The same 32 bits, which the compiler no longer knows to be the same."""
    word = T.alloc_local((1,), bits.ty.dtype)
    T.evaluate(T.ptx.mov.b32(word[0], bits))
    return word[0]


def exp2(exponent: Expr) -> Expr:
    power = T.alloc_local((1,), "float32")
    T.evaluate(T.ptx.ex2.approx.ftz.f32(power[0], exponent))
    return power[0]


def exp(value: Expr) -> Expr:
    return exp2(value * T.float32(math.log2(math.e)))


def _sigmoid(value: Expr) -> Expr:
    """It is within two units in the last place, and has none of an exact division's branches."""
    power, result = exp2(value * T.float32(-math.log2(math.e))), T.alloc_local((1,), "float32")
    T.evaluate(T.ptx.rcp.approx.ftz.f32(result[0], power + T.float32(1)))
    return result[0]


def activate(value: Expr, name: str) -> Expr:
    return expressions.activate(in_registers([value], "float32")[0], name, _sigmoid)
