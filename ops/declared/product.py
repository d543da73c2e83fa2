"""Recognise `x @ w.T` with an elementwise epilogue, which a GEMM's main loop can compute."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.epilogue import InputNorm, Per
from tuner.ops.declared.graph import Graph, Parameter, Stage
from tuner.ops.declared.inlining import reductions_and_results
from tuner.ops.declared.nodes import Node, walk
from tuner.ops.weights.expanded import Expanded


@dataclass(frozen=True)
class ProductForm:
    """All that a GEMM's space needs to know of a product, besides its sizes."""

    dtype: str
    out_dtype: str
    weights: int
    operands: tuple[tuple[Per, str], ...] = ()  # of the epilogue, each with its type
    stack: tuple[int, ...] = ()  # the rows of each tensor, if its one weight is several
    norm: InputNorm | None = None
    low_bit: Expanded | None = None  # of its weights, which its graph reads as floats
    fast_accum: bool = False  # as a GEMM's option


@dataclass(frozen=True, eq=False)
class Product:
    """`epilogue` is the result's element. It reads the `accumulators` and the `operands`."""

    x: Parameter
    weights: tuple[Parameter, ...]
    accumulators: tuple[Node, ...]  # the load of each weight's product, or of all side by side
    operands: Mapping[Node, tuple[Parameter, Per]]  # by its load
    epilogue: Node
    result: Parameter
    parameters: tuple[Parameter, ...]  # the tensors that it reads, in the order of a GEMM's kernel
    norm: InputNorm | None = None

    def form(self, sizes: Mapping[str, int]) -> ProductForm:
        operands = tuple((per, own.dtype) for own, per in self.operands.values())
        count = len(self.accumulators)
        stack = tuple(own.sized(sizes)[0] for own in self.weights if self.weights[count:])
        return ProductForm(self.x.dtype, self.result.dtype, count, operands, stack, self.norm)


@lru_cache(256)
def product_of(graph: Graph) -> Product | None:
    inputs, (result, *more) = {own.name: own for own in graph.inputs}, graph.results
    *sums, last = reductions_and_results(graph.stages, {result.name})
    if more or len(sums) not in (1, 2) or len(last.axes) != 2 or len(last.shape) != 2:
        return None
    pairs = [_factors(stage, inputs) if stage.shape == last.shape else None for stage in sums]
    if not (pairs[0] and pairs[-1]) or pairs[0][0] != pairs[-1][0] or result.dtype not in FLOATS:
        return None
    (row, column), accumulators = last.axes, tuple(stage.load() for stage in sums)
    kinds = {(row,): Per.ROW, (column,): Per.COLUMN, (row, column): Per.ELEMENT}
    operands = {}
    for node in walk(last.body):
        if node.op != "load":
            if row in node.args or column in node.args:  # the epilogue is not told its place
                return None
        elif node not in accumulators:
            own = inputs.get(node.tag)
            if not (own and node.args in kinds and _is_whole(node, own)):
                return None
            operands[node] = own, kinds[node.args]
    x, weights = pairs[0][0], tuple(pair[1] for pair in pairs if pair)
    used = [x, *weights, *(own for own, _ in operands.values())]
    if sorted(own.name for own in used) != sorted(own.name for own in graph.inputs if own.shape):
        return None  # a tensor has two roles, or none
    return Product(x, weights, accumulators, operands, last.body, result, tuple(used))


def _is_whole(load: Node, own: Parameter) -> bool:
    extents = tuple(index.args[0] for index in load.args)
    return own.dtype in FLOATS and not own.strides and extents == own.shape


def _factors(stage: Stage, inputs: Mapping[str, Parameter]) -> tuple[Parameter, Parameter] | None:
    """The x and the w whose product the stage is."""
    if len(stage.reduced) != 1 or (stage.body.tag, stage.body.args[0].op) != ("add", "mul"):
        return None
    found = {
        factor.args: inputs[factor.tag]
        for factor in stage.body.args[0].args
        if factor.op == "load"
        and factor.tag in inputs
        and all(index.op == "axis" for index in factor.args)
        and _is_whole(factor, inputs[factor.tag])
    }
    x, w = (found.get((each, *stage.reduced)) for each in stage.axes)
    return (x, w) if x and w and x.dtype == w.dtype else None
