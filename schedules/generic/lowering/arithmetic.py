"""A graph's functions and stored types in TIR. Floats are fp32, and integers int64."""

from collections.abc import Callable, Mapping
from functools import cache, partial

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES, LOW_PRECISION
from tuner.ops.declared.expressions import MATH, Expressions
from tuner.ops.declared.nodes import OPERATIONS, Node
from tuner.ops.tir import expressions
from tuner.schedules.common import polynomials

TYPES = {"float": "float32", "int": "int64", "bool": "bool"}
_NATIVE = {
    "abs": T.abs, "sqrt": T.sqrt, "floor": T.floor, "ceil": T.ceil, "trunc": T.trunc,
    "nearest": T.nearbyint, "not": tirx.Not, "select": T.Select, "eq": tirx.EQ, "ne": tirx.NE,
}  # fmt: skip
SCALAR_CALLS = {*MATH} - {*_NATIVE, "exp", "erf", "tanh"}  # those that the C library computes
_ACTIVATED = Node("scalar", (), "x", "float")
_TANH = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)  # its series, which is used below 0.3


class Arithmetic:
    """It selects rather than branches, so that loops over it can be vectorised."""

    def kept(self, value: Expr) -> Expr:
        """A value that is about to be used several times."""
        return value

    def exp(self, x: Expr) -> Expr:
        return T.exp(self.kept(x))

    def div(self, a: Expr, b: Expr) -> Expr:
        return a / b

    def divider(self, divisor: Expr) -> Callable[[Expr], Expr]:
        """A correctly rounded division, of many values by one."""
        return lambda value: value / divisor

    def quotient(self, a: Expr, b: Expr) -> Expr:
        """A correctly rounded division, of one value for a whole row."""
        return a / b

    def rsqrt(self, x: Expr) -> Expr:
        return T.float32(1) / T.sqrt(x)

    def inverse(self, x: Expr) -> Expr:
        """One over a value that is not subnormal."""
        return T.float32(1) / x

    def extreme(self, op: str, a: Expr, b: Expr) -> Expr:
        """The `max` or the `min` of two floats. As in torch, it is NaN if either is."""
        return T.Select(tirx.Or(a > b if op == "max" else a < b, _is_nan(a)), a, b)

    def combining(self, reduction: Node) -> Callable[[Expr, Expr], Expr]:
        """How a reduction joins two values."""
        return partial(self.apply, reduction.tag)

    def inside(self, index: Expr, extent: Expr) -> Expr:
        """An index that is to be inside its extent. On a CPU, the caller has made sure."""
        return self.apply("clamp", index, extent)

    def apply(self, op: str, *args: Expr) -> Expr:
        first, one = args[0], T.float32(1)
        if op in ("min", "max"):
            is_float = first.ty.dtype == "float32"
            return self.extreme(op, *args) if is_float else getattr(T, op)(*args)
        if first.ty.dtype == "bool" and op in ("and_", "or_"):
            return (tirx.And if op == "and_" else tirx.Or)(*args)
        if first.ty.dtype == "bool" and op in ("xor", "eq", "ne"):  # LLVM cannot compare those
            return (tirx.EQ if op == "eq" else tirx.NE)(*(T.Select(arg, 1, 0) for arg in args))
        if op == "ne" and first.ty.dtype == "float32":  # TVM's own is false for NaN
            return tirx.Or(tirx.Or(_is_nan(first), _is_nan(args[1])), tirx.NE(*args))
        own: dict[str, Callable[..., Expr]] = {
            "exp": self.exp,
            "div": self.div,
            "tanh": self._tanh,
            "erf": lambda x: polynomials.erf(x, self.kept),
            "rsqrt": self.rsqrt,
            "sigmoid": lambda x: self.inverse(one + self.exp(-x)),
            "to_float": expressions.as_float,
            "to_int": lambda x: T.cast(x, "int64"),
            "to_int32": lambda x: T.cast(T.cast(x, "int32"), "int64"),  # any CPU has it for vectors
            "clamp": lambda index, extent: T.max(T.min(index, extent - 1), T.int64(0)),
            "inside": self.inside,
        }
        if function := (OPERATIONS | _NATIVE | own).get(op):
            return function(*args)
        assert op in SCALAR_CALLS
        return T.call_pure_extern("float32", f"{op}f", *args)

    def node(self, node: Node, *args: Expr) -> Expr:
        if node.op == "const":
            return tirx.const(node.tag, TYPES[node.kind])
        if node.op == "round":
            return self.decoded(self.kept(self.encoded(args[0], node.tag)), node.tag)
        return self.apply(node.op, *args)

    def expression(self, root: Node, given: Mapping[Node, Expr]) -> Expr:
        """One value, from those of its loads, sizes and numbers."""
        known = dict(given)

        def value(node: Node) -> Expr:
            if node not in known:
                made = self.node(node, *map(value, node.args))
                known[node] = self.kept(made) if node.kind == "float" and node.args else made
            return known[node]

        return value(root)

    def activate(self, value: Expr, name: str) -> Expr:
        """One of the activations that a GEMM's epilogue declares."""
        return self.expression(_activation(name), {_ACTIVATED: self.kept(value)})

    def decoded(self, bits: Expr, dtype: str) -> Expr:
        """The value of an element, from an unsigned integer that has it in its low bits."""
        if dtype == "fp8":
            return expressions.fp8_value(T.cast(bits, "uint8"))
        if dtype == "bf16":
            return T.reinterpret("float32", T.cast(bits, "uint32") << T.uint32(16))
        value = T.reinterpret(DTYPES[dtype].long_name, T.cast(bits, unsigned(dtype)))
        return T.cast(value, "int64" if "int" in dtype else "float32")

    def encoded(self, value: Expr, dtype: str) -> Expr:
        """The bits of the nearest value of a stored type."""
        if dtype in LOW_PRECISION and value.ty.dtype == "float32":
            return T.cast(expressions.nearest_code(value, dtype), "uint8")
        if dtype == "bf16":
            bits = T.reinterpret("uint32", value)
            to_even = bits + T.uint32(0x7FFF) + (bits >> T.uint32(16) & T.uint32(1))
            return T.cast(
                T.Select(_is_nan(value), T.uint32(0x7FC0), to_even >> T.uint32(16)), "uint16"
            )
        return T.reinterpret(unsigned(dtype), T.cast(value, DTYPES[dtype].long_name))

    def _tanh(self, x: Expr) -> Expr:
        square, series = self.kept(x * x), T.float32(_TANH[0])
        for coefficient in _TANH[1:]:
            series = series * square + T.float32(coefficient)
        far = T.float32(1) - T.float32(2) * self.inverse(self.exp(x + x) + T.float32(1))
        return T.Select(square < T.float32(0.09), series * x, far)


@cache
def _activation(name: str) -> Node:
    reader, x = Expressions("fp32", _no_load), tirx.Var("x", "float32")
    reader.values[x] = _ACTIVATED
    return reader.read(expressions.activate(x, name))


def _no_load(*_: object) -> Node:
    raise ValueError("an activation reads no tensor")


def unsigned(dtype: str) -> str:
    return f"uint{DTYPES[dtype].bits}"


def _is_nan(value: Expr) -> Expr:
    """By its bits, since TVM takes any value to equal itself."""
    return expressions.size_bits(value) > 0x7F800000
