"""exp and erf as polynomials in TIR. TVM's own become scalar calls on a CPU; these vectorise."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.tir.expressions import nearest_integer

_LN2_HIGH = 0.693359375  # of few bits, so that its product with a whole number is exact
# Weighted fits at Chebyshev nodes, highest power first. (exp(r) - 1 - r) / r^2, to 1e-8:
_EXP = (0.00137488231, 0.00836962837, 0.0416696463, 0.166665125, 0.499999879)
# The fourth root of erfc, from 0 to 4:
_ERFC_ROOT = (
    -6.28517979e-05, 0.000766401332, -0.00284258154, -0.000412257281, 0.0182565513, 0.0155189927,
    -0.119357731, -0.28209684, 1,
)  # fmt: skip


def _horner(x: Any, coefficients: Sequence[float]) -> Any:
    total = T.float32(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + T.float32(coefficient)
    return total


def _exp(x: Any) -> Any:
    """The error is under 2e-7. It is zero from -87 down, and NaN stays NaN."""
    low, high = T.float32(-87.5), T.float32(89)
    x = T.Select(x < low, low, T.Select(x > high, high, x))
    power = nearest_integer(x * T.float32(math.log2(math.e)))
    whole = T.cast(power, "float32")
    rest = x - whole * T.float32(_LN2_HIGH) - whole * T.float32(math.log(2) - _LN2_HIGH)
    doubled = _horner(rest, [2 * each for each in (*_EXP, 1, 1)])  # since fp32 has no 2^128
    return doubled * T.reinterpret("float32", power + 126 << 23)


def erf(x: Any, kept: Callable[[Any], Any] = lambda value: value) -> Any:
    """The error is under 6e-7, and the magnitude is exactly one from 4 on. NaN stays NaN.

    `kept` may name a value that is used several times.
    """
    cut = kept(T.Select(T.abs(x) > T.float32(4), T.float32(4), T.abs(x)))
    root = kept(_horner(cut, _ERFC_ROOT))
    size = T.reinterpret("int32", T.float32(1) - (root * root) * (root * root))
    return T.reinterpret("float32", size ^ T.reinterpret("int32", x) >> 31 << 31)


def expanded(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Replace every exp and erf with its polynomial."""

    def expand(call: tvm.ir.Call) -> Any:
        polynomial = {"exp": _exp, "erf": erf}.get(getattr(call.op, "name", "").split(".")[-1])
        return polynomial(call.args[0]) if polynomial else call

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, expand)))
