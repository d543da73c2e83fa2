"""A region whose tensors are all one matrix's shape, or have a value for each row or column."""

import math
from collections.abc import Collection

import torch
from torch.fx import Node

from tuner.frontend.graph.editor import Editor
from tuner.frontend.graph.regions import Operands, is_map, is_total, tensors_of, term_of
from tuner.frontend.graph.values import (
    RESHAPES,
    aten,
    is_call,
    is_contiguous,
    is_float,
    shape_of,
    value_of,
)
from tuner.ops.declared.nodes import Node as Term

VIEWS = (*RESHAPES, aten.clone.default, aten.alias.default)


class Matrix:
    """The root's leading dimensions are the rows. Its width must be a constant."""

    def __init__(self, editor: Editor, root: Node, dtypes: Collection[torch.dtype]) -> None:
        *rows, self.width = shape_of(root)
        self._editor, self._rows, self._dtypes = editor, math.prod(rows), dtypes
        self._device = value_of(root).device
        self.operands, self._terms = Operands(), dict[Node, Term]()

    @staticmethod
    def may_end_at(node: Node) -> bool:
        width = shape_of(node)[-1:] if is_float(node) else ()
        return bool(width) and isinstance(width[0], int) and width[0] > 1 and is_contiguous(node)

    def kind(self, node: Node) -> str | None:
        """Whether it has a value for each element (e), each column (c) or each row (r)."""
        if is_call(node, aten.var_mean.correction):
            return "r"
        if not (is_float(node) and shape_of(node) and value_of(node).device == self._device):
            return None
        *rows, width = shape_of(node)
        if rows and math.prod(rows) == self._rows:
            return "e" if width == self.width else "r" if width == 1 else None
        return "c" if math.prod(rows) == 1 and width == self.width else None

    def fits(self, node: Node, with_totals: bool = False) -> bool:
        if is_call(node, *VIEWS):
            return self.kind(node) == self.kind(node.all_input_nodes[0]) is not None
        if with_totals and is_total(node):
            source = node.all_input_nodes[0]
            return self.kind(source) == "e" or (is_total(source) and self.fits(source, True))
        return is_map(node, self._dtypes) and all(map(self.kind, (node, *tensors_of(node))))

    def read(self, node: Node, inside: Collection[Node]) -> Term:
        """A node's term. It raises `ValueError` if an operand would first have to be copied."""
        if node not in self._terms:
            if node in inside:
                self._terms[node] = self.inner(node, inside)
            elif is_float(node) and (kind := self.kind(node)) and is_contiguous(node):
                shape = {"e": (-1, self.width), "c": (self.width,), "r": (-1,)}[kind]
                self._terms[node] = self.operands.term(kind, self._editor.reshaped(node, *shape))
            else:
                raise ValueError("an operand is not contiguous")
        return self._terms[node]

    def inner(self, node: Node, inside: Collection[Node]) -> Term:
        found: Term = term_of(node, lambda source: self.read(source, inside))
        return found
