"""Linear layers, each with the maps that follow it. Two that meet in those are one product."""

import operator
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torch.fx import Node, map_arg

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Editor, Invocation
from tuner.frontend.graph.linears import Linear
from tuner.frontend.graph.lowbit import shared_format
from tuner.frontend.graph.matrices import VIEWS, Matrix
from tuner.frontend.graph.quantized import share_codes, swiglus_for
from tuner.frontend.graph.regions import cone, tensors_of, types_option
from tuner.frontend.graph.scaled import shared_scales
from tuner.frontend.graph.values import (
    RESHAPES,
    aten,
    before_reshapes,
    is_call,
    is_last,
    shape_of,
    value_of,
)
from tuner.ops import OPERATORS
from tuner.ops.declared.nodes import Node as Term, substituted
from tuner.ops.formulas.language import operands_of, term, written

_P, _C, _E = (term("operand", tag=name) for name in ("p0", "c0", "e0"))
# The formulas that `gemm` has options for. The vendors' kernels then compete for them too.
_PLAIN = {
    whole
    for linear in (_P, term("add", _P, _C), term("add", _C, _P))
    for whole in (linear, term("add", linear, _E), term("add", _E, linear))
}


def fuse_products(context: Context) -> None:
    share_codes(context.editor)
    for node in [*context.editor.graph.nodes]:
        _split_in_halves(context.editor, node)
        _flatten(context.editor, node)
    for root in context.backwards():
        if Matrix.may_end_at(root) and not is_call(root, *VIEWS):
            with suppress(ValueError):  # it is more than a formula can say
                _Region(context, root).fuse()


def _flatten(editor: Editor, node: Node) -> None:
    """Give a call of `gemm` an x of two dimensions, as torch's own products have."""
    if (linear := Linear.of(node)) and len(shape_of(node)) != 2:
        target: Any = node.target
        rows = {own: editor.reshaped(own, -1, shape_of(own)[-1]) for own in linear.by_rows}
        args: Any = map_arg(node.args, lambda own: rows.get(own, own))
        flat = editor.add(target, *args, **node.kwargs)
        flat.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
        editor.replace([node], [flat])


def _split_in_halves(editor: Editor, node: Node) -> None:
    """Make two products of one whose result is only cut in two, as a joined gate and up is."""
    if not is_call(node, aten.split.Tensor) or len(value_of(node)) != 2:
        return
    source, parts = node.all_input_nodes[0], value_of(node)
    product, chain = before_reshapes(source), source
    while is_call(chain, *RESHAPES) and len(chain.users) == 1:
        chain = chain.all_input_nodes[0]
    linear = Linear.of(product)
    if (
        not linear
        or not is_call(product, aten.mm.default)
        or chain is not product
        or len(product.users) != 1
    ):
        return
    rows, dim = shape_of(linear.w)[0], (*node.args, 0)[2]
    if not (is_last(source, dim) and shape_of(source)[-1] == rows == 2 * node.args[1]):  # type: ignore[arg-type,operator]
        return
    for user in [user for user in node.users if is_call(user, operator.getitem)]:
        at: Any = user.args[1]
        w = editor.add(aten.slice.Tensor, linear.w, 0, at * rows // 2, (at + 1) * rows // 2)
        half = editor.add(aten.mm.default, linear.x, editor.add(aten.permute.default, w, [1, 0]))
        half.meta["nn_module_stack"] = product.meta.get("nn_module_stack", {})
        editor.replace([user], [editor.reshaped(half, *parts[at].shape)])


class _Region(Matrix):
    """All that only the root needs, back to one product, or to two of the same x."""

    def __init__(self, context: Context, root: Node) -> None:
        super().__init__(context.editor, root, context.dtypes)
        self._context, self._root, self._linears = context, root, dict[Node, Linear]()
        self._origins: list[Node] = []  # the products, as the formula numbers them

    def fits(self, node: Node, with_totals: bool = False) -> bool:
        if not (linear := Linear.of(node)):
            return super().fits(node)
        others = [*self._linears.values()]
        if (
            self.kind(node) == "e"
            and (linear.bias is None or self.kind(linear.bias))
            and len(others) < 2
            and all(other.rows(self._editor) is linear.rows(self._editor) for other in others)
        ):
            self._linears[node] = linear
        return node in self._linears

    def inner(self, node: Node, inside: Collection[Node]) -> Term:
        if node not in self._linears:
            return super().inner(node, inside)
        linear, sums = self._linears[node], term("operand", tag=f"p{len(self._origins)}")
        self._origins.append(node)
        return term("add", sums, self.read(linear.bias, inside)) if linear.bias else sums

    def fuse(self) -> None:
        root = self._root
        if self.kind(root) != "e" or not self.fits(root):
            return
        inside, _ = cone(root, self.fits, sources=self._sources)
        if not self._linears:
            return
        formula = self.read(root, inside)
        linears = [self._linears[node] for node in self._origins]
        x = linears[0].rows(self._editor)
        if value_of(root).dtype != value_of(self._origins[0]).dtype:
            return  # the cast is left for what follows it
        types = types_option(root, self.operands)
        if formula in _PLAIN and not types:
            bias, residual = map(self.operands.get, ("c0", "e0"))
            self._replace(linears[0].call(x, bias=bias, residual=residual))
        elif self.operands.keys() <= {*OPERATORS["fused_gemm"].arguments}:
            products = {
                f"w{at}": own.call(x, bias=own.bias if own.x_scale else None)
                for at, own in enumerate(linears)
            }
            scales, options = shared_scales(self._editor, products)
            tensors = {"x": x, **{name: own.tensors["w"] for name, own in products.items()}}
            options |= {"formula": written([formula]), **types}
            options |= shared_format([*products.values()])
            call = Invocation("fused_gemm", tensors | scales | self.operands, options)
            if scales:
                self._choose_scaled(call, [*products.values()], inside)
            else:
                self._choose(call, [*products.values()], formula)

    def _choose(self, call: Invocation, products: list[Invocation], formula: Term) -> None:
        parts = [*products, self._map(formula, self._origins)]
        if (reason := self._context.reason_against(call, parts)) is None:
            self._replace(call)
        elif reason:  # the very calls that were timed, so that none of them is a miss
            pairs = zip(products, self._origins, strict=True)
            self._replace(
                self._map(formula, [self._editor.call(own, [of])[0] for own, of in pairs])
            )

    def _choose_scaled(
        self, call: Invocation, products: list[Invocation], inside: set[Node]
    ) -> None:
        """The fused call must beat each way to finish the products. Apart, they keep their biases.

        A SwiGLU that is quantised is left for `fuse_quantization`, which chooses among its ways.
        """
        context, editor, root = self._context, self._editor, self._root
        swiglus = swiglus_for(context, root)
        ways = swiglus or [self._maps_alone(inside - {*self._linears})]
        reasons = (context.reason_against(call, [*products, way]) for way in ways)
        if (reason := next((own for own in reasons if own is not None), None)) is None:
            self._replace(call)
            return
        if reason and not swiglus:
            self._replace(ways[0])
        for own, node in zip(products, self._origins, strict=True):
            editor.replace([node], editor.call(own, [node]))

    def _replace(self, call: Invocation) -> None:
        self._editor.replace([self._root], self._editor.call(call, self._linears))

    def _sources(self, node: Node) -> list[Node]:
        """The region ends at a product's x and w, and at the bias of one that has scales."""
        if not (linear := self._linears.get(node)):
            return tensors_of(node)
        return [linear.bias] if linear.bias and not linear.x_scale else []

    def _map(self, formula: Term, products: list[Node]) -> Invocation:
        """The formula alone, on the results of its products."""
        matrices = [name for name in operands_of(formula) if name[0] in "pe"]
        names = {old: f"e{at}" for at, old in enumerate(matrices)}
        renamed = {term("operand", tag=a): term("operand", tag=b) for a, b in names.items()}
        given = {f"p{at}": node for at, node in enumerate(products)} | self.operands
        tensors = {names.get(name, name): node for name, node in given.items()}
        return self._rows_call(substituted(formula, renamed), tensors)

    def _maps_alone(self, maps: set[Node]) -> Invocation:
        """Likewise, but on results to which any biases have been added."""
        matrix = Matrix(self._editor, self._root, self._context.dtypes)
        return self._rows_call(matrix.read(self._root, maps), matrix.operands)

    def _rows_call(self, formula: Term, tensors: dict[str, Node]) -> Invocation:
        options = {"formula": written([formula])}
        options |= types_option(tensors["e0"], tensors | {"y0": self._root})
        return Invocation("fused_rows", tensors, options)
