"""From a complete sum to an element of y: scales, bias, activation and rounding."""

import math
from typing import Any

from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import GemmSpec
from tuner.ops.tir.expressions import activate, as_float

PTX_TYPES = {
    "fp16": "f16",
    "bf16": "bf16",
    "fp32": "tf32",
    "fp8": "e4m3",
    "int8": "s8",
    "fp4": "s8",
}


def acc_type(spec: GemmSpec) -> str:
    """Of the registers that hold sums. TVM's bindings take int32 sums as uint32."""
    return "uint32" if spec.whole_sums else "float32"


@T.inline
def fetch(bits: Any, vector: Any, index: Any) -> None:
    """Start loading a scale or a bias into a uint32. Nothing waits until `widened` is used.

    An index past the end reads the last element: that is all a per-tensor scale has, and results
    past y's edge are never stored. In PTX, or the compiler may move the load above the wait for
    the previous kernel.
    """
    at = T.meta_var(vector.ptr_to([T.min(index, vector.shape[0] - 1)]))
    T.ptx[f"ld.global.b{vector.dtype.bits}"](bits, at)


def to_float(bits: Any, dtype: str) -> Any:
    """The fp32 value of what `fetch` has loaded."""
    if dtype == "fp32":
        return T.reinterpret("float32", bits)
    return as_float(T.reinterpret(DTYPES[dtype].long_name, T.cast(bits, "uint16")))


def exp(value: Any) -> Any:
    """By the hardware's power of two."""
    power = T.local_scalar("float32")
    T.evaluate(T.ptx.ex2.approx.ftz.f32(power, value * T.float32(math.log2(math.e))))
    return power.scalar


def sigmoid(value: Any) -> Any:
    """Within two units in the last place, and with none of an exact division's branches."""
    power, result = T.local_scalar("float32"), T.local_scalar("float32")
    T.evaluate(T.ptx.ex2.approx.ftz.f32(power, value * T.float32(-math.log2(math.e))))
    T.evaluate(T.ptx.rcp.approx.ftz.f32(result, power.scalar + T.float32(1)))
    return result.scalar


@T.inline
def finish(word: Any, spec: GemmSpec, total: Any, x_scale: Any, w_scale: Any, bias: Any) -> None:
    """Put a result's 32 bits in `word`. The last three are as `fetch` has loaded them."""
    if spec.out_dtype == "int32":
        T.ptx.mov.b32(word, total)
    else:
        value: T.float32 = as_float(T.reinterpret("int32", total)) if spec.whole_sums else total
        if spec.x_dtype == "fp4":
            value *= T.float32(0.25)  # both operands were doubled
        if spec.scales_result("x"):
            value *= to_float(x_scale, "fp32")
        if spec.scales_result("w"):
            value *= to_float(w_scale, "fp32")
        if spec.bias:
            value += to_float(bias, spec.bias_dtype)
        value = activate(value, spec.activation, sigmoid)
        # Seeing only its bits used, NVVM would copy a sum to an integer while wgmma writes it.
        T.ptx.mov.f32(value, value)
        T.ptx.mov.b32(word, T.reinterpret("uint32", value))


@T.inline
def round_pair(packed: Any, low: Any, high: Any, dtype: str) -> None:
    """Round two of `finish`'s words into the halves of a uint32."""
    T.ptx[f"cvt.rn.{PTX_TYPES[dtype]}x2.f32"](packed, to_float(high, "fp32"), to_float(low, "fp32"))
