"""Linear layers, each with the maps that follow it. Two that meet in those are one product."""

import operator
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Editor, Invocation
from tuner.frontend.graph.lowbit import is_low_bit, shared_format
from tuner.frontend.graph.matrices import VIEWS, Matrix
from tuner.frontend.graph.regions import cone, tensors_of, types_option
from tuner.frontend.graph.values import (
    RESHAPES,
    aten,
    before_reshapes,
    has_dense_rows,
    is_call,
    is_float,
    is_last,
    shape_of,
    value_of,
)
from tuner.ops import OPERATORS
from tuner.ops.declared.nodes import Node as Term, substituted
from tuner.ops.formulas.language import operands_of, term, written

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_P, _C, _E = (term("operand", tag=name) for name in ("p0", "c0", "e0"))
# The formulas that `gemm` has options for. The vendors' kernels then compete for them too.
_PLAIN = {
    whole
    for linear in (_P, term("add", _P, _C), term("add", _C, _P))
    for whole in (linear, term("add", linear, _E), term("add", _E, linear))
}


@dataclass(frozen=True)
class Linear:
    x: Node
    w: Node  # [N, K]
    bias: Node | None
    packing: str | None = None  # if w is a low-bit weight's bytes

    @classmethod
    def of(cls, node: Node) -> Self | None:
        """A product by a matrix whose rows run along K, as a linear layer's do."""
        if (call := Invocation.traced(node, "gemm")) and is_float(node):
            x, w, bias, *others = call.tensors.values()
            packing = call.options.get("packing", "")
            is_plain = len(call.options) == 1 and not any(others)
            return cls(x, w, bias, packing) if is_plain and is_low_bit(packing) else None
        if not (is_call(node, *_PRODUCTS) and is_float(node)) or node.kwargs:
            return None
        given: Any = node.args
        *bias, x, transposed = given
        if not (is_call(transposed, aten.permute.default) and transposed.args[1] == [1, 0]):
            return None
        w, value = transposed.args[0], value_of(node)
        is_tf32 = value.is_cuda and value.dtype == torch.float32 and _allows_tf32()
        fits = is_float(x) and has_dense_rows(w) and all(isinstance(n, int) for n in shape_of(w))
        return cls(x, w, bias[0] if bias else None) if fits and not is_tf32 else None

    def rows(self, editor: Editor) -> Node:
        return editor.reshaped(self.x, -1, shape_of(self.x)[-1])

    def call(self, x: Node, **others: Node | None) -> Invocation:
        options = {"packing": self.packing} if self.packing else {}
        return Invocation("gemm", {"x": x, "w": self.w, **others}, options)


def _allows_tf32() -> bool:
    """Inductor's kernels then beat exact ones, so those products are left to it."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def fuse_products(context: Context) -> None:
    for node in [*context.editor.graph.nodes]:
        _split_in_halves(context.editor, node)
        _flatten(context.editor, node)
    for root in context.backwards():
        if Matrix.may_end_at(root) and not is_call(root, *VIEWS):
            with suppress(ValueError):  # it is more than a formula can say
                _Region(context, root).fuse()


def _flatten(editor: Editor, node: Node) -> None:
    """Give a low-bit product an x of two dimensions, as torch's own products have."""
    if (linear := Linear.of(node)) and len(shape_of(node)) != 2:
        target: Any = node.target
        flat = editor.add(target, linear.rows(editor), *node.args[1:], **node.kwargs)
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
        or linear.bias
        or linear.packing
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
        products = [own.call(x) for own in linears]
        if value_of(root).dtype != value_of(x).dtype:
            return  # the cast is left for what follows it
        types = types_option(x, self.operands)
        if formula in _PLAIN and not types:
            call = linears[0].call(
                x, bias=self.operands.get("c0"), residual=self.operands.get("e0")
            )
        elif self.operands.keys() <= {*OPERATORS["fused_gemm"].arguments}:
            tensors = {"x": x, **{f"w{at}": own.w for at, own in enumerate(linears)}}
            options = {"formula": written([formula]), **types, **shared_format(products)}
            call = Invocation("fused_gemm", tensors | self.operands, options)
            parts = [*products, self._map(formula, self._origins)]
            if (reason := self._context.reason_against(call, parts)) == "":
                return
            if reason:  # the very calls that were timed, so that none of them is a miss
                pairs = zip(products, self._origins, strict=True)
                call = self._map(formula, [self._editor.call(own, [of])[0] for own, of in pairs])
        else:
            return
        self._editor.replace([root], self._editor.call(call, self._linears))

    def _sources(self, node: Node) -> list[Node]:
        """The region ends at a product's x and w."""
        if node not in self._linears:
            return tensors_of(node)
        return [bias] if (bias := self._linears[node].bias) else []

    def _map(self, formula: Term, products: list[Node]) -> Invocation:
        """The formula alone, on the results of its products."""
        matrices = [name for name in operands_of(formula) if name[0] in "pe"]
        names = {old: f"e{at}" for at, old in enumerate(matrices)}
        renamed = {term("operand", tag=a): term("operand", tag=b) for a, b in names.items()}
        given = {f"p{at}": node for at, node in enumerate(products)} | self.operands
        tensors = {names.get(name, name): node for name, node in given.items()}
        options = {"formula": written([substituted(formula, renamed)])}
        options |= types_option(tensors["e0"], tensors | {"y0": self._root})
        return Invocation("fused_rows", tensors, options)
