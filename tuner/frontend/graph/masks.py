"""From the graph that makes a boolean attention mask to the arguments of `tuner.attention`."""

from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.fx import Node

from tuner.frontend.graph.constants import constant_of
from tuner.frontend.graph.editor import Editor
from tuner.frontend.graph.regions import CAST
from tuner.frontend.graph.values import RESHAPES, aten, is_call, prims, shape_of, value_of
from tuner.ops.core.inductor_internals import expression

_ANDS = (aten.bitwise_and.Tensor, aten.logical_and.default)
_COPIES = (aten.expand.default, aten.clone.default, aten.alias.default)
# Each comparison as `first - second <= margin`: whether its sides are swapped, and the margin.
COMPARISONS = {
    getattr(getattr(aten, name), overload): form
    for name, form in {"le": (1, 0), "lt": (1, -1), "ge": (-1, 0), "gt": (-1, -1)}.items()
    for overload in ("Tensor", "Scalar")
}


class Ramp(NamedTuple):
    """The integers from `start + offset` on. `start` is a tensor of one element, if any."""

    start: Node | None
    offset: Any


def ramp_of(node: Any) -> Ramp | None:
    """What a tensor counts from, along its one dimension that is longer than one."""
    if is_call(node, prims.iota.default):
        return (
            Ramp(None, expression(value_of(node.kwargs["start"])))
            if node.kwargs["step"] == 1
            else None
        )
    if is_call(node, aten.unsqueeze.default, *RESHAPES):
        return ramp_of(node.args[0]) if sum(n != 1 for n in shape_of(node)) <= 1 else None
    if not is_call(node, aten.add.Tensor, aten.sub.Tensor) or node.kwargs:
        return None
    (first, step), sign = node.args, 1 if node.target == aten.add.Tensor else -1
    ramp, value = ramp_of(first), value_of(step)
    if ramp and isinstance(value, int | SymInt):
        return Ramp(ramp.start, ramp.offset + sign * expression(value))
    is_start = isinstance(value, Tensor) and value.dtype == torch.int64 and _is_single(step)
    return Ramp(step, ramp.offset) if ramp and not ramp.start and is_start and sign > 0 else None


def _is_single(node: Any) -> bool:
    return all(size == 1 for size in shape_of(node))


def _size_at(node: Any, dim: int) -> Any:
    """Counted from the end, as broadcasting does."""
    return (1, 1, 1, 1, *shape_of(node))[dim]


@dataclass(frozen=True)
class Visible:
    """`used` is how many of the keys need be given at all."""

    causal: bool = False
    window: int | None = None
    kv_starts: Node | None = None
    kv_lens: Node | None = None
    key_mask: Node | None = None
    used: int | None = None
    positions: Node | None = None  # of a packed batch


class Mask:
    """A mask of [batch or 1, 1, queries, keys], as the conditions that all must hold."""

    def __init__(self, editor: Editor, mask: Node, q: Node, k: Node) -> None:
        self._editor, self._batch, self._count = editor, value_of(q).shape[0], value_of(k).shape[2]
        self._new, self._queries, self._keys = value_of(q).shape[2], shape_of(q)[2], shape_of(k)[2]
        self.terms = [each for each in _conjuncts(mask) if not self._always_holds(each)]

    def without(self, term: Node) -> "Mask":
        rest = copy(self)
        rest.terms = [each for each in self.terms if each is not term]
        return rest

    def visible(self) -> Visible | None:
        """None if the mask is more than bounds on the keys, a window and a mask of the keys."""
        by_key = [each for each in self.terms if _size_at(each, -2) == 1]
        if self._queries == 1 and len(by_key) == 1 and (lens := self._lens(by_key[0])):
            # The form that a patched model's decoding has, so that one tuning serves both.
            return Visible(True, None, self._editor.add(aten.mul.Tensor, lens, 0), lens)
        limits = [own for each in self.terms if each not in by_key for own in self._limits(each)]
        if not limits:
            return self._padded(self._key_mask(by_key)) if by_key else Visible()
        lasts, firsts = ([own[1] for own in limits if own and own[0] == side] for side in (1, -1))
        if len(lasts) != 1 or len(firsts) > 1 or None in limits:
            return None
        last, window = lasts[0], None
        if firsts:
            window = expression(last.offset - firsts[0].offset + 1)
            if firsts[0].start is not last.start or not isinstance(window, int) or window < 1:
                return None
        key_mask, end = (
            self._key_mask(by_key) if by_key else None,
            expression(last.offset + self._queries),
        )
        if last.start:
            fits = last.offset == 0 and self._is_written_from(last.start)
            lens = self._counted(last.start, self._editor.size(self._new)) if fits else None
            return Visible(True, window, None, lens, key_mask) if lens else None
        if end == self._keys:
            return Visible(True, window, key_mask=key_mask)
        is_short = isinstance(end, int) and isinstance(self._keys, int) and 0 < end < self._keys
        return Visible(True, window, key_mask=key_mask, used=end) if is_short else None

    def _always_holds(self, node: Node) -> bool:
        if is_call(node, aten.full.default):
            return bool(node.args[1] is True)
        ramp = ramp_of(node.args[0]) if is_call(node, aten.ge.Scalar) else None
        return bool(ramp and not ramp.start and ramp.offset == 0 and node.args[1] == 0)

    def _sides(self, node: Node) -> tuple[int, Any, Any] | None:
        """A comparison of the key j: `j <= other + shift` (1), or `j >= other + shift` (-1)."""
        if not is_call(node, *COMPARISONS):
            return None
        order, margin = COMPARISONS[node.target]
        sides: Any = node.args
        for side, (keys, other) in ((order, sides), (-order, sides[::-1])):
            ramp = ramp_of(keys)
            if ramp and not ramp.start and _size_at(keys, -1) == self._keys != 1:
                return side, other, side * margin - ramp.offset
        return None

    def _limits(self, node: Node) -> list[tuple[int, Ramp] | None]:
        """What a condition says of each query's keys. None stands for what no limit can say."""
        if (limit := self._limit(node)) or (value := constant_of(node)) is None:
            return [limit]
        queries, keys = value.shape[-2:]
        ahead = (
            torch.arange(keys, device=value.device)
            - torch.arange(queries, device=value.device)[:, None]
        )
        seen = ahead.expand(value.shape)[value]
        if keys != self._keys or not len(seen):
            return [None]
        low, high = int(seen.min()), int(seen.max())
        if not ((low <= ahead) & (ahead <= high)).eq(value).all():
            return [None]
        ends = ((1, high, keys - 1), (-1, low, 1 - queries))
        return [(side, Ramp(None, offset)) for side, offset, most in ends if offset != most]

    def _limit(self, node: Node) -> tuple[int, Ramp] | None:
        """The last key (1) or the first (-1) that each query sees."""
        side, other, shift = self._sides(node) or (0, None, 0)
        ramp = ramp_of(other)
        if ramp and _size_at(other, -2) == self._queries:
            return side, Ramp(ramp.start, ramp.offset + shift)
        return None

    def _lens(self, node: Node) -> Node | None:
        side, other, shift = self._sides(node) or (0, None, 0)
        is_whole = (
            isinstance(other, Node) and getattr(value_of(other), "dtype", None) == torch.int64
        )
        if side == 1 and is_whole and _is_single(other) and isinstance(expression(shift), int):
            return self._counted(other, expression(shift) + 1)
        return None

    def _counted(self, start: Any, more: Any) -> Node:
        """`start + more` for each sequence, as an int32."""
        add, size = self._editor.add, self._editor.size
        total = add(aten.add.Tensor, self._editor.reshaped(start, 1), more)
        total = add(aten.clamp_max.default, add(aten.clamp_min.default, total, 0), 2**31 - 1)
        return self._dense(add(aten.expand.default, total, [size(self._batch)]), torch.int32)

    def _is_written_from(self, start: Node) -> bool:
        """Whether the queries' keys go into a cache from there on, which shows that they fit."""
        for node in self._editor.graph.find_nodes(
            op="call_function", target=aten.index_put.default
        ):
            *whole, places = node.args[1]
            is_cache = whole == [None, None] and shape_of(node)[2] == self._keys
            if is_cache and shape_of(places) == (self._queries,) and ramp_of(places) == (start, 0):
                return True
        return False

    def _key_mask(self, terms: list[Node]) -> Node:
        editor, whole = self._editor, terms[0]
        for each in terms[1:]:
            whole = editor.add(aten.bitwise_and.Tensor, whole, each)
        batch, keys = editor.size(self._batch), editor.size(self._count)
        whole = editor.add(aten.expand.default, whole, [batch, 1, 1, keys])
        return self._dense(editor.add(aten.squeeze.dims, whole, [1, 2]), torch.uint8)

    def _padded(self, key_mask: Node) -> Visible:
        """With bounds around the keys that count, so that padding and empty slots are not read."""
        add, keys = self._editor.add, self._editor.size(self._count)
        places = add(
            prims.iota.default, keys, start=0, step=1, dtype=torch.int64,
            device=value_of(key_mask).device, requires_grad=False,
        )  # fmt: skip
        # Each key's distance from one end, or zero if it is hidden.
        distances = (
            add(aten.add.Tensor, places, 1),
            add(aten.add.Tensor, add(aten.neg.default, places), keys),
        )
        lens, after = (
            add(aten.amax.default, add(aten.mul.Tensor, own, key_mask), [1]) for own in distances
        )
        starts = add(aten.add.Tensor, add(aten.neg.default, after), keys)
        starts, lens = (self._dense(own, torch.int32) for own in (starts, lens))
        return Visible(kv_starts=starts, kv_lens=lens, key_mask=key_mask)

    def _dense(self, node: Node, dtype: torch.dtype) -> Node:
        cast = self._editor.add(CAST, node, dtype)
        return self._editor.add(aten.clone.default, cast, memory_format=torch.contiguous_format)


def _conjuncts(node: Node) -> list[Node]:
    if is_call(node, *_ANDS) and all(value_of(own).dtype == torch.bool for own in node.args):
        return [each for own in node.all_input_nodes for each in _conjuncts(own)]
    return _conjuncts(node.all_input_nodes[0]) if is_call(node, *_COPIES) else [node]
