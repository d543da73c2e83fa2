"""What lies between a layer's projections and its attention: norms of heads, RoPE, cache writes."""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Invocation, can_replace
from tuner.frontend.graph.masks import ramp_of
from tuner.frontend.graph.regions import (
    Operands,
    cone,
    is_map,
    is_total,
    joined,
    term_of,
    types_option,
)
from tuner.frontend.graph.sdpa import ATTEND
from tuner.frontend.graph.values import (
    arguments_of,
    aten,
    before_reshapes,
    has_dense_rows,
    is_call,
    is_contiguous,
    is_float,
    is_last,
    shape_of,
    value_of,
)
from tuner.ops.core.inductor_internals import stored_once
from tuner.ops.declared.nodes import Node as Term
from tuner.ops.formulas.language import term, written

_SWAP = [0, 2, 1, 3]  # between [batch, heads, tokens, dim] and [batch, tokens, heads, dim]


class _Write(NamedTuple):
    """`cache[:, :, places] = value`, on an input of the graph that nothing else reads."""

    node: Node
    cache: Node
    places: Node
    value: Node


def fuse_heads(context: Context) -> None:
    for node in context.editor.graph.find_nodes(op="call_function", target=ATTEND):
        if context.may_change_strides:
            with suppress(ValueError):  # it is more than a formula can say
                _fuse(context, node, *node.args[:3])


def _fuse(context: Context, attention: Node, q: Node, k: Node, v: Node) -> None:
    editor, writes = context.editor, [*filter(None, map(_write, (k, v)))]
    is_cached = len(writes) == 2 and _has_same_places(*writes)
    roots = [q, *(write.value for write in writes)] if is_cached else [q, _newest(k)]
    shared, parts = Operands(), []
    for name, root in zip("qkv", roots, strict=False):
        parts.append(_Part(context, name, root, shared))
    if not is_cached and all(part.formula.op == "operand" for part in parts):
        return
    tensors = {part.name: part.source for part in parts} | shared
    old, results = roots[:2], {"y0": q, "y1": roots[1]}
    options: dict[str, Any] = {"formula": written([part.formula for part in parts])}
    widths = {shape_of(node)[-1] for name, node in shared.items() if name[0] == "t"}
    if widths - {shape_of(q)[3]}:
        options["table"] = widths.pop()
    if is_cached:
        old = [q, *(write.node for write in writes)]
        results = {"y0": q, "k_cache": writes[0].cache, "v_cache": writes[1].cache}
    options |= types_option(tensors["q"], tensors | results)
    if is_cached:
        start, offset = ramp_of(writes[0].places) or (None, 0)
        options["consecutive"] = start is not None and offset == 0
        places = editor.reshaped(start, 1) if start and offset == 0 else writes[0].places
        tensors |= {"k_cache": writes[0].cache, "v_cache": writes[1].cache, "places": places}
    call = Invocation("cached_heads" if is_cached else "fused_heads", tensors, options)
    if len({*old}) < len(old) or tensors.keys() - {*call.op.arguments}:
        return
    if can_replace(old, tensors.values()) and context.outweighs_call(call):
        new = editor.call(call, [attention])
        swapped = [editor.add(aten.permute.default, own, _SWAP) for own in new[: 2 - is_cached]]
        editor.replace(old, [*swapped, *new[len(swapped) :]])


def _write(node: Node) -> _Write | None:
    while is_call(node, aten.slice.Tensor):  # the slots that a prefill has filled
        node = node.all_input_nodes[0]
    if not is_call(node, aten.index_put.default) or (given := arguments_of(node))["accumulate"]:
        return None
    cache, (*whole, places), value = given["self"], given["indices"], given["values"]
    if whole != [None, None] or cache.op != "placeholder" or len(shape_of(value)) != 4:
        return None
    (batch, heads, _, dim), tokens = shape_of(cache), shape_of(value)[2]
    readers = (user for user in cache.users if not is_call(user, aten.sym_size.int))
    fits = (
        all(
            user is node or (is_call(user, aten.copy_.default) and user.args[1] is node)
            for user in readers
        )
        and is_contiguous(cache)
        and shape_of(value) == (batch, heads, tokens, dim)
        and (value_of(places).dtype, shape_of(places)) == (torch.int64, (tokens,))
        and value_of(places).device == value_of(cache).device
    )
    return _Write(node, cache, places, value) if fits else None


def _has_same_places(first: _Write, second: _Write) -> bool:
    ramp = ramp_of(first.places)
    return first.places is second.places or (ramp is not None and ramp == ramp_of(second.places))


def _newest(k: Node) -> Node:
    """The keys of this step, if they were put among those of a growing or a rolling cache."""
    newest = k
    if is_call(k, aten.cat.default) and arguments_of(k)["dim"] % 4 == 2:
        newest = arguments_of(k)["tensors"][-1]
    elif is_call(k, aten.index_put.default):
        newest = arguments_of(k)["values"]
        if len(shape_of(newest)) < 4:  # indexing drops leading sizes of one
            newest = before_reshapes(newest)
    return newest if len(shape_of(newest)) == 4 else k


class _Part:
    """One of q, k and v as a formula of one `source`. If it is no such thing, it is its own."""

    def __init__(self, context: Context, name: str, root: Node, shared: Operands) -> None:
        self.name, self._editor, self._dtypes = name, context.editor, context.dtypes
        self._root, self._shared = root, Operands(shared)
        self._terms: dict[tuple[Node, bool], Term] = {}
        self._sources: set[Node] = set()
        self._inside = cone(root, self._fits)[0] if self._fits(root) else set()
        try:
            self.formula = self._read(root, True)
            (self.source,) = self._sources
            shared |= self._shared
        except ValueError:
            self.formula, self.source = term("operand", tag=name), self._by_tokens(root, True)

    def _fits(self, node: Node) -> bool:
        if is_call(node, aten.permute.default):
            return node.args[1] == _SWAP
        if is_call(node, aten.slice.Tensor, aten.cat.default):
            given = arguments_of(node)
            is_fixed = all(isinstance(given.get(end), int | None) for end in ("start", "end"))
            is_plain = is_float(node) and given.get("step", 1) == 1
            return is_plain and is_fixed and is_last(node, given["dim"])
        return is_call(node, aten.clone.default) or is_map(node, self._dtypes) or is_total(node)

    def _read(self, node: Node, by_heads: bool) -> Term:
        """`by_heads` is whether the node has its heads before its tokens."""
        if (node, by_heads) not in self._terms:
            read = self._inner if node in self._inside else self._operand
            self._terms[node, by_heads] = read(node, by_heads)
        return self._terms[node, by_heads]

    def _inner(self, node: Node, by_heads: bool) -> Term:
        source = node.all_input_nodes[0]
        if is_call(node, aten.permute.default):
            return self._read(source, not by_heads)
        if is_call(node, aten.cat.default):
            return joined([self._read(own, by_heads) for own in arguments_of(node)["tensors"]])
        if is_call(node, aten.slice.Tensor):
            given, width = arguments_of(node), shape_of(source)[-1]
            if not isinstance(width, int):
                raise ValueError("a slice needs a constant width")
            first, end, _ = slice(given["start"], given["end"]).indices(width)
            whole = self._read(source, by_heads)
            return whole if end - first == width else term("slice", whole, tag=(first, end))
        found: Term = term_of(node, lambda own: self._read(own, by_heads))
        return found

    def _operand(self, node: Node, by_heads: bool) -> Term:
        if not (is_float(node) and shape_of(node) and has_dense_rows(node)):
            raise ValueError("an operand's rows are not dense")
        batch, heads, tokens, dim = shape_of(self._root)
        shape = (1, 1, 1, *shape_of(node))[-4:]
        shape = tuple(shape[at] for at in _SWAP) if by_heads else shape
        is_table = is_call(node, aten.unsqueeze.default) or len(shape_of(node)) < 4
        if shape == (batch, tokens, heads, dim) and not is_table:
            self._sources.add(self._by_tokens(node, by_heads))
            return term("operand", tag=self.name)
        if shape_of(node) == (dim,):
            return self._shared.term("c", node)
        if shape[2] != 1 or not isinstance(shape[3], int):
            raise ValueError("an operand differs from head to head")
        editor, (batches, _, count, _) = self._editor, value_of(self._root).shape
        sizes = [editor.size(batches), editor.size(count), shape[3]]
        whole = (1, 1, 1, *value_of(node).shape)[-4:]
        table = editor.shared(stored_once, editor.reshaped(node, -1, shape[3]), [shape[3], 1])
        table = editor.reshaped(table, whole[0], whole[2 if by_heads else 1], shape[3])
        return self._shared.term("t", editor.shared(aten.expand.default, table, sizes))

    def _by_tokens(self, node: Node, by_heads: bool) -> Node:
        return self._editor.shared(aten.permute.default, node, _SWAP) if by_heads else node
