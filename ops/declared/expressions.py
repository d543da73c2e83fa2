"""Read TensorIR's expressions."""

import math
from collections.abc import Callable
from typing import Any

from tuner.ops.core.dtypes import find_dtype
from tuner.ops.declared.graph import STORED
from tuner.ops.declared.nodes import ONE, ZERO, Node, call, const

Guards = tuple[Node, ...]  # the conditions under which an expression is evaluated

# The functions that torch and the C library both have, under these names.
MATH = (
    "exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "erf", "sin", "cos", "tan", "asin",
    "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "trunc",
    "pow", "fmod", "atan2", "hypot", "copysign",
)  # fmt: skip
_CALLS = {name: name for name in (*MATH, "rsqrt", "sigmoid")}
_CALLS |= {"fabs": "abs", "round": "nearest", "nearbyint": "nearest"}
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Min": "min", "Max": "max", "LT": "lt", "LE": "le",
    "EQ": "eq", "NE": "ne", "BitwiseAnd": "and_", "BitwiseOr": "or_", "BitwiseXor": "xor",
    "LShift": "lshift", "RShift": "rshift",
}  # fmt: skip
_INTEGERS = {f"int{bits}": (-(2 ** (bits - 1)), 2**bits) for bits in (8, 16, 32, 64)}
_INTEGERS["uint8"] = 0, 256  # the least value, and how many there are


class Expressions:
    """`values` has the variables that are bound, and `load` reads a buffer's element."""

    def __init__(self, dtype: str, load: Callable[[Any, list[Node], Guards], Node]) -> None:
        self.values: dict[Any, Node] = {}
        self._dtype, self._load = dtype, load

    def read(self, expr: Any, guards: Guards = ()) -> Node:
        kind = type(expr).__name__
        if kind == "Var":
            if expr not in self.values:
                raise ValueError(f"{expr.name} is neither a size, a parameter nor a loop's index")
            return self.values[expr]
        if kind in ("IntImm", "FloatImm"):
            return const(bool(expr.value) if str(expr.ty.dtype) == "bool" else expr.value)
        if kind == "TensorLoad":
            return self._load(expr.source, [self.read(i, guards) for i in expr.indices], guards)
        if kind == "Cast":
            return self._cast(self.read(expr.value, guards), str(expr.ty.dtype))
        if kind == "Let":
            self.values[expr.var] = self.read(expr.value, guards)
            return self.read(expr.body, guards)
        if kind == "Select":
            return self._select(expr.condition, expr.true_value, expr.false_value, guards)
        if kind == "Call":
            return self._call(expr.op.name.rpartition(".")[2], list(expr.args), guards)
        if kind in ("Not", "BitwiseNot"):
            value = self.read(expr.a, guards)
            return call("not", value) if value.kind == "bool" else call("sub", const(-1), value)
        if kind in ("And", "Or"):
            a = self.read(expr.a, guards)
            b = self.read(expr.b, (*guards, a if kind == "And" else call("not", a)))
            return call(f"{kind.lower()}_", a, b)
        if kind not in (*_BINARY, "GT", "GE", "Div", "Mod", "FloorDiv", "FloorMod"):
            raise ValueError(f"TensorIR's {kind} is not supported")
        a, b = self.read(expr.a, guards), self.read(expr.b, guards)
        if kind in ("GT", "GE"):
            return call("lt" if kind == "GT" else "le", b, a)
        if a.kind == "bool" and kind in ("Min", "Max"):
            return call("and_" if kind == "Min" else "or_", a, b)
        return call(_BINARY[kind], a, b) if kind in _BINARY else _divided(kind, a, b)

    def _select(self, condition: Any, a: Any, b: Any, guards: Guards) -> Node:
        test = self.read(condition, guards)
        branches = self.read(a, (*guards, test)), self.read(b, (*guards, call("not", test)))
        return call("select", test, *branches)

    def _call(self, name: str, args: list[Any], guards: Guards) -> Node:
        if name == "if_then_else":
            return self._select(args[0], args[1], args[2], guards)
        if name not in (*_CALLS, "isnan", "likely"):
            raise ValueError(f"the function {name} is not supported")
        first, *others = (self.read(arg, guards) for arg in args)
        if name in ("isnan", "likely"):
            return call("ne", first, first) if name == "isnan" else first
        if name == "pow" and others[0].op == "const" and others[0].tag in (2, 3):
            square = call("mul", first, first)
            return square if others[0].tag == 2 else call("mul", square, first)
        return call(_CALLS[name], first, *others)

    def _cast(self, value: Node, to: str) -> Node:
        """Floats are computed in fp32, so only a cast to another narrow type rounds one."""
        if to == "bool":
            zero = const(0.0 if value.kind == "float" else 0)
            return value if value.kind == "bool" else call("ne", value, zero)
        if to in _INTEGERS:
            return _as_int(value, *_INTEGERS[to])
        if (dtype := "fp32" if to == "float64" else find_dtype(to)) not in STORED:
            raise ValueError(f"a cast to {to} is not supported")
        value = value if value.kind == "float" else call("to_float", value)
        is_kept = dtype == "fp32" or (dtype == self._dtype and dtype != "fp8")
        return value if is_kept else Node("round", (value,), dtype, "float")


def _as_int(value: Node, least: int, count: int) -> Node:
    """A float saturates, and NaN becomes zero. An integer wraps around below 32 bits."""
    if value.kind == "float":
        most = math.floor((least + count) * (1 - 2**-24))  # the largest that fp32 holds
        inside = call("min", call("max", value, const(float(least))), const(float(most)))
        number = call("select", call("ne", value, value), const(0.0), inside)
        return call("to_int" if count > 2**32 else "to_int32", number)
    if value.kind == "bool":
        return call("to_int", value)
    if count >= 2**32:
        return value
    return call("add", call("mod", call("sub", value, const(least)), const(count)), const(least))


def _divided(kind: str, a: Node, b: Node) -> Node:
    """An integer's divisor of zero counts as one, since both sides of a condition are computed."""
    if a.kind == "float":
        quotient = call("div", a, b)
        if kind in ("Div", "Mod"):
            return quotient if kind == "Div" else call("fmod", a, b)
        whole = call("floor", quotient)
    else:
        b = b if b.op == "size" else call("select", call("eq", b, ZERO), ONE, b)
        if kind.startswith("Floor"):
            return call("floordiv" if kind == "FloorDiv" else "mod", a, b)
        is_negative = call("xor", call("lt", a, ZERO), call("lt", b, ZERO))
        upwards = call("sub", ZERO, call("floordiv", call("sub", ZERO, a), b))
        whole = call("select", is_negative, upwards, call("floordiv", a, b))
    return whole if kind.endswith("Div") else call("sub", a, call("mul", whole, b))
