"""The norms and softmax in TensorIR. Each gives its result's element, in fp32."""

from collections.abc import Mapping
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.tir.blocks import Element, compute, reduce
from tuner.ops.tir.expressions import as_float
from tuner.ops.tir.parameters import operand_parameters, prim_func, size_vars

_SMALL = 2.0**-20  # a factor under which sums and differences cannot overflow
_TINY = 2.0**-80  # one for rows whose squares do overflow


def _normalised(value: Element, unit: float, given: Mapping[str, Any]) -> Element:
    """Values, which come multiplied by `unit`, over their root mean square."""
    m, k = given["x"].shape

    def sum_of_squares(name: str, factor: float) -> Any:
        def square(i: Any, j: Any) -> Any:
            scaled = value(i, j) * T.float32(factor / unit)
            return scaled * scaled

        return reduce(name, (m, k), square)

    plain, tiny = sum_of_squares("squares", 1), sum_of_squares("tiny_squares", _TINY)

    def either(i: Any, usual: Any, otherwise: Any) -> Any:
        return T.Select(plain[i] < T.float32(3e38), usual, otherwise)

    def variance(i: Any) -> Any:
        return either(i, plain[i], tiny[i]) / as_float(k) + either(i, given["eps"], T.float32(0))

    factor = compute(
        "factor", (m,), lambda i: either(i, T.float32(1 / unit), T.float32(_TINY / unit))
    )
    inverse = compute("inverse", (m,), lambda i: T.rsqrt(variance(i)))

    def result(i: Any, j: Any) -> Any:
        own = value(i, j) * factor[i] * inverse[i]
        if "weight" in given:
            own *= as_float(given["weight"][j]) + given.get("weight_offset", 0)
        return own + as_float(given["bias"][j]) if "bias" in given else own

    return result


def rms_norm(given: Mapping[str, Any]) -> Element:
    x, residual = given["x"], given.get("residual")

    def added(i: Any, j: Any) -> Any:
        return as_float(x[i, j]) + as_float(given["residual"][i, j])

    total = x if residual is None else compute("add", x.shape, added, given["total"])
    return _normalised(lambda i, j: as_float(total[i, j]), 1, given)


def _layer_norm(given: Mapping[str, Any]) -> Element:
    x = given["x"]

    def shifted(i: Any, j: Any) -> Any:
        """Less the row's first value, so that a large mean costs no accuracy."""
        return as_float(x[i, j]) * T.float32(_SMALL) - as_float(x[i, 0]) * T.float32(_SMALL)

    total = reduce("total", x.shape, shifted)
    return _normalised(lambda i, j: shifted(i, j) - total[i] / as_float(x.shape[1]), _SMALL, given)


def _softmax(given: Mapping[str, Any]) -> Element:
    x = given["x"]
    largest = reduce("largest", x.shape, lambda i, j: as_float(x[i, j]), is_max=True)
    power = compute("power", x.shape, lambda i, j: T.exp(as_float(x[i, j]) - largest[i]))
    total = reduce("total", x.shape, lambda i, j: power[i, j])
    return lambda i, j: power[i, j] * (T.float32(1) / total[i])


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    element = {"rms_norm": rms_norm, "layer_norm": _layer_norm, "softmax": _softmax}[op.name]
    shape = size_vars("m", "k")

    @prim_func
    def main() -> None:
        given = operand_parameters(op, workload, shape)
        compute("result", shape, element(given), given["out"])

    return main
