"""Reductions along rows, with the maps around them: every kind of norm, and softmax."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Invocation, can_replace, readers_of
from tuner.frontend.graph.matrices import VIEWS, Matrix
from tuner.frontend.graph.regions import CAST, cone, is_total, types_option
from tuner.frontend.graph.values import is_call, is_contiguous
from tuner.ops.formulas.language import written
from tuner.ops.formulas.rows import MOST_RESULTS, FusedRows


def fuse_rows(context: Context) -> None:
    for root in context.backwards():
        if Matrix.may_end_at(root) and not is_call(root, *VIEWS):
            with suppress(ValueError):  # it is more than a formula can say
                _fuse(context, root)


def _fuse(context: Context, root: Node) -> None:
    matrix = Matrix(context.editor, root, context.dtypes)
    fits = partial(matrix.fits, with_totals=True)

    def may_store(node: Node, inside: Collection[Node], results: Collection[Node]) -> bool:
        """Such as a residual sum, which is read again further on. A copy is not worth storing."""
        is_later = all(user > root or user in inside for user in readers_of(node))
        is_work = not is_call(node, CAST, *VIEWS) and matrix.kind(node) == "e" and fits(node)
        return is_later and is_work and is_contiguous(node) and len(results) < MOST_RESULTS

    if matrix.kind(root) != "e" or not fits(root):
        return
    inside, results = cone(root, fits, may_store)
    if not any(map(is_total, inside)):
        return
    results.sort()
    formula = written([matrix.read(node, inside) for node in results])
    if "e0" not in matrix.operands or matrix.operands.keys() - {*FusedRows.arguments}:
        return
    named = matrix.operands | {f"y{at}": node for at, node in enumerate(results)}
    options = {"formula": formula, **types_option(matrix.operands["e0"], named)}
    call = Invocation("fused_rows", matrix.operands, options)
    if can_replace(results, matrix.operands.values(), inside) and context.outweighs_call(call):
        context.editor.replace(results, context.editor.call(call, [root]))
