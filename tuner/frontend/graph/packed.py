"""The mask of a packed batch: a token starts a sequence unless its position follows the last."""

from typing import Any

from torch.fx import Node

from tuner.frontend.graph.masks import COMPARISONS, Mask, Ramp, Visible, ramp_of
from tuner.frontend.graph.values import aten, is_call, shape_of


def packed_visible(mask: Mask, batch: Any, count: Any) -> Visible | None:
    """Within a sequence, positions compare as places do. Either may be causal, or a window."""
    runs = [own for own in mask.terms if is_call(own, aten.eq.Tensor)]
    if len(runs) != 1 or not (same := _compared(runs[0], batch, count)) or same[2]:
        return None
    if not (positions := _counted(same[0])):
        return None
    within = mask.without(runs[0])
    if (plain := within.visible()) and plain == Visible(True, plain.window):
        return Visible(True, plain.window, positions=positions)
    limits = {}
    for term in within.terms:
        found = is_call(term, *COMPARISONS) and _compared(term, batch, count)
        if not found or _unexpanded(found[0]) is not _unexpanded(positions):
            return None
        (order, margin), (_, key_side, shift) = COMPARISONS[term.target], found
        if order * key_side in limits:
            return None
        limits[order * key_side] = margin - order * shift  # of key - query (1), or the opposite
    if limits.get(1) != 0 or limits.get(-1, 0) < 0:
        return None
    return Visible(True, limits[-1] + 1 if -1 in limits else None, positions=positions)


def _compared(term: Node, batch: Any, count: Any) -> tuple[Node, int, int] | None:
    """A tensor that is read at the key and at the query, with the key first (1) or second (-1).

    The last number is what is added to the first side, less what is added to the second.
    """
    sides: list[Any] = [*term.args]
    shift = 0
    for at, sign in enumerate((1, -1)):
        if is_call(own := sides[at], aten.sub.Tensor) and type(own.args[1]) is int:
            sides[at], shift = own.args[0], shift - sign * own.args[1] * own.kwargs.get("alpha", 1)
    if not all(is_call(own, aten.index.Tensor) and len(own.args[1]) == 2 for own in sides):
        return None
    (source, first), (other, second) = (own.args for own in sides)
    if source is not other or shape_of(source) != (batch, count):
        return None
    if any(ramp_of(own) != Ramp(None, 0) for own in (*first, *second)):
        return None
    rows, keys, queries = (batch, 1, 1, 1), (1, 1, 1, count), (1, 1, count, 1)
    forms: dict[object, int] = {(rows, keys, rows, queries): 1, (rows, queries, rows, keys): -1}
    side = forms.get(tuple(map(shape_of, (*first, *second))))
    return (source, side, shift) if side else None


def _counted(node: Any) -> Node | None:
    """The positions, if this is `(diff(positions, prepend=...) != 1).cumsum(-1)`."""
    for target, rest in ((aten.cumsum.default, (-1,)), (aten.ne.Scalar, (1,))):
        if not is_call(node, target) or node.args[1:] != rest or node.kwargs:
            return None
        node = node.args[0]
    if not is_call(node, aten.sub.Tensor) or node.kwargs:
        return None
    if not all(is_call(own, aten.slice.Tensor) and len(own.args) == 4 for own in node.args):
        return None
    later, earlier = (own.args[:3] for own in node.args)
    whole = later[0]
    if (later, earlier) != ((whole, -1, 1), (whole, -1, 0)) or not is_call(whole, aten.cat.default):
        return None
    *before, positions = whole.args[0]
    is_diff = [shape_of(own)[-1] for own in before] == [1] and whole.args[1:] == (-1,)
    return positions if is_diff and shape_of(positions) == shape_of(node) else None


def _unexpanded(node: Any) -> Any:
    return _unexpanded(node.args[0]) if is_call(node, aten.expand.default) else node
