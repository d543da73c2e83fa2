"""The parameters of a declared operator's kernel. Every size is a run-time value."""

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.declared.graph import Graph, Parameter, kind_of
from tuner.ops.declared.nodes import Node
from tuner.ops.tir.parameters import parameter, scratch_parameter, size_vars
from tuner.schedules.generic.base import scratch_layout
from tuner.schedules.generic.kernels import Fusion
from tuner.schedules.generic.lowering.arithmetic import Arithmetic


def number(own: Parameter) -> tuple[tirx.Var, Node, Expr]:
    """A number's parameter, its node and its value. A call passes an integer as a float64."""
    kind = kind_of(own.dtype)
    var = tirx.Var(own.name, "float32" if kind == "float" else "float64")
    return var, Node("scalar", (), own.name, kind), var if kind == "float" else T.cast(var, "int64")


def sizes_of(graph: Graph, shapes: dict[str, list[Expr]]) -> dict[Node, Expr]:
    """Each size, from the inputs' shapes."""
    known = {
        Node("size", (), f"{name}.{at}", "int"): T.cast(extent, "int64")
        for name, shape in shapes.items()
        for at, extent in enumerate(shape)
    }
    for name, formula in graph.sizes:
        known[Node("size", (), name, "int")] = Arithmetic().expression(formula, known)
    return known


class Operands:
    """Making it declares the parameters of the function that is being traced."""

    def __init__(self, graph: Graph, fusion: Fusion, align: int | None = None) -> None:
        self.values: dict[Node, Expr] = {}  # of the sizes and the numbers
        # By name: a tensor's type, the parameter that it lies in, and its first byte there.
        self.tensors: dict[str, tuple[str, tirx.Buffer, Expr]] = {}
        for own in (*graph.inputs, *graph.results):
            if own.shape:
                shape = size_vars(*(f"{own.name}_size{at}" for at in range(len(own.shape))))
                strides = [self._stride(stride) for stride in own.strides] or None
                own_align = None if strides else align
                buffer = parameter(f"{own.name}_data", shape, own.dtype, strides, own_align)
                self.tensors[own.name] = own.dtype, buffer, T.int64(0)
            else:
                var, node, self.values[node] = number(own)
                T.arg(f"{own.name}_value", var)
        shapes = {name: list(buffer.shape) for name, (_, buffer, _) in self.tensors.items()}
        self.values |= sizes_of(graph, shapes)
        if fusion.temporaries:
            scratch = scratch_parameter(align)
            for own, start in zip(fusion.temporaries, scratch_layout(fusion), strict=False):
                self.tensors[own.name] = own.dtype, scratch, self.size(start)

    def _stride(self, node: Node) -> Expr:
        if node.op == "size":
            (self.values[node],) = size_vars(node.tag.replace(".", "_"))
        return self.size(node)

    def size(self, node: Node) -> Expr:
        return Arithmetic().expression(node, self.values)
