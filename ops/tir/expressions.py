"""TIR for what `core.low_precision` does in torch, and for the activations.

TVM's own software casts of fp8 are wrong for 18 codes, so kernels take fp8 and fp4 as bytes.
Everything here selects rather than branches, so that loops over it can be vectorised.
"""

import math
from typing import Any

from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import LARGEST

_FP8_NAN = 0x7F


def as_float(value: Any) -> Any:
    return T.cast(value, "float32")


def rounded(value: Any, dtype: str) -> Any:
    """The nearest value to an fp32 that a type of floats has, in fp32."""
    if dtype != "bf16":
        return as_float(T.cast(value, DTYPES[dtype].long_name))
    bits = T.reinterpret("uint32", value)  # TVM would drop a cast to bf16 and back
    return T.reinterpret("float32", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16)


def fp8_value(byte: Any) -> Any:
    code = T.cast(byte, "int32")
    size = code & 0x7F
    normal = T.reinterpret("float32", (size << 20) + ((127 - 7) << 23))
    finite = T.Select(size < 8, as_float(size) * T.float32(2.0**-9), normal)
    value = T.Select(size == _FP8_NAN, T.reinterpret("float32", size << 24 | 0xC00000), finite)
    return T.Select(code > 0x7F, -value, value)


def fp4_value(byte: Any, which: Any) -> Any:
    """The value of a byte's low (0) or high (1) nibble."""
    code = T.cast(byte, "int32") >> T.cast(which, "int32") * 4
    halves = as_float(T.uint32(0xC8643210) >> T.cast((code & 7) * 4, "uint32") & 15)
    return halves * T.Select(code & 8 == 8, T.float32(-0.5), T.float32(0.5))


def nearest_code(value: Any, dtype: str) -> Any:
    """Round a value to the nearest fp8, int8 or fp4 code, held in an int32."""
    is_nan = size_bits(value) > 0x7F800000
    if dtype == "int8":
        rounded = nearest_integer(T.min(T.max(value, T.float32(-128)), T.float32(127)))
        return T.Select(is_nan, 0, rounded)
    fraction, bias, nan = (3, 7, _FP8_NAN) if dtype == "fp8" else (1, 1, 0)
    size = T.min(T.abs(value), T.float32(LARGEST[dtype]))
    least = T.float32(2.0 ** (1 - bias))  # subnormals are as far apart as the values above it
    exponent, dropped = T.reinterpret("int32", T.max(size, least)) & 0x7F800000, 23 - fraction
    big = exponent + (dropped << 23)  # adding it leaves no bits below the type's last
    steps = T.reinterpret("int32", size + T.reinterpret("float32", big)) - big
    code = steps + (exponent >> dropped) - ((128 - bias) << fraction)
    negative = T.reinterpret("int32", value) < 0 if dtype == "fp8" else value < T.float32(0)
    return T.Select(is_nan, nan, T.Select(negative, code + (1 << DTYPES[dtype].bits - 1), code))


def size_bits(value: Any) -> Any:
    """An fp32's magnitude as an int32: these order as the values do, with NaN above all."""
    return T.reinterpret("int32", value) & 0x7FFFFFFF


def nearest_integer(value: Any) -> Any:
    """Round a small fp32 to an int32: adding 1.5 * 2^23 leaves no bits for a fraction."""
    return T.reinterpret("int32", value + T.float32(1.5 * 2**23)) - 0x4B400000


def activate(value: Any, name: str) -> Any:
    """NaN stays NaN."""
    if name == "relu":
        return T.Select(value < T.float32(0), T.float32(0), value)
    if name == "silu":
        return value * T.sigmoid(value)
    if name == "gelu":
        return value * T.float32(0.5) * (T.float32(1) + T.erf(value * T.float32(0.5**0.5)))
    if name == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        slope = T.float32(1) + T.float32(0.044715) * value * value
        return value * T.sigmoid(value * slope * T.float32(math.sqrt(8 / math.pi)))
    raise ValueError(f"there is no activation named {name!r}")
