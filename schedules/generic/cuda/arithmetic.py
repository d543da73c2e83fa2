"""A graph's functions and roundings, in a GPU's own instructions."""

from collections.abc import Callable

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.declared.nodes import Node
from tuner.schedules.cuda.ptx import arithmetic
from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.generic.lowering.arithmetic import Arithmetic


class GpuArithmetic(Arithmetic):
    def kept(self, value: Expr) -> Expr:
        return arithmetic.in_registers([value], str(value.ty.dtype))[0]

    def exp(self, x: Expr) -> Expr:
        return arithmetic.exp(x)

    def div(self, a: Expr, b: Expr) -> Expr:
        """It is within two ulps, and has none of an exact division's branches."""
        return instruction("div.full.f32", a, b)

    def divider(self, divisor: Expr) -> Callable[[Expr], Expr]:
        """Markstein's correction of a product with the reciprocal, which has no branches either.

        Both sides are first scaled to put the divisor near 1, so the remainder cannot underflow.
        """
        bits = T.reinterpret("int32", divisor)
        exponent = T.min(bits >> 23 & 0xFF, 252)
        power = self.kept(T.reinterpret("float32", 253 - exponent << 23 | bits >> 31 << 31))
        near_one = self.kept(divisor * power)
        rough = self.inverse(near_one)  # one step of Newton's rounds it correctly
        error = instruction("fma.rn.f32", -near_one, rough, T.float32(1))
        reciprocal = self.kept(_unless_nan(instruction("fma.rn.f32", rough, error, rough), rough))

        def divide(value: Expr) -> Expr:
            scaled = self.kept(value * power)
            guess = self.kept(scaled * reciprocal)
            excess = instruction("fma.rn.f32", guess, near_one, -scaled)
            exact = instruction("fma.rn.f32", -excess, reciprocal, guess)
            return _unless_nan(exact, guess)

        return divide

    def quotient(self, a: Expr, b: Expr) -> Expr:
        """By a reciprocal in fp64. An fp32 division calls a routine, around which ptxas spills."""
        wide = T.cast(b, "float64")
        rough = instruction("rcp.approx.ftz.f64", wide, dtype="float64")
        error = self.kept(T.float64(1) - wide * rough)
        exact = rough + rough * (error + error * error)
        return T.cast(T.cast(a, "float64") * _unless_nan(self.kept(exact), rough), "float32")

    def rsqrt(self, x: Expr) -> Expr:
        return instruction("rsqrt.approx.f32", x)

    def inverse(self, x: Expr) -> Expr:
        return instruction("rcp.approx.ftz.f32", x)

    def extreme(self, op: str, a: Expr, b: Expr) -> Expr:
        return instruction(f"{op}.NaN.f32", a, b)

    def inside(self, index: Expr, extent: Expr) -> Expr:
        """Stop the kernel otherwise, as torch's own assertions on the device do."""
        T.evaluate(T.cuda.trap_when_assert_failed(T.And(index >= 0, index < extent)))
        return index

    def node(self, node: Node, *args: Expr) -> Expr:
        if (node.op, node.tag) == ("round", "bf16"):
            high = instruction("cvt.rn.bf16x2.f32", *args, T.float32(0), dtype="uint32")
            return T.reinterpret("float32", high)
        value = super().node(node, *args)
        # TVM's CUDA cannot take the bits of a literal.
        return self.kept(value) if (node.op, node.kind) == ("const", "float") else value


def _unless_nan(corrected: Expr, plain: Expr) -> Expr:
    """A correction makes NaN of a zero or an infinity, which needs none."""
    return T.Select(T.isnan(corrected), plain, corrected)
