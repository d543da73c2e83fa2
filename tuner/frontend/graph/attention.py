"""Attention, with its mask as bounds, and with each key and value head read only once."""

from dataclasses import asdict
from typing import Any

import torch
from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Editor, Invocation, mark
from tuner.frontend.graph.masks import Mask, Visible
from tuner.frontend.graph.packed import packed_visible
from tuner.frontend.graph.sdpa import ATTEND, RUNS, SDPA
from tuner.frontend.graph.values import RESHAPES, arguments_of, aten, is_call, shape_of
from tuner.ops import OPERATORS

_OTHER_MASK = "an attention whose mask the graph does not show to be causal, a window or padding"


def fuse_attention(context: Context) -> None:
    editor, masks = context.editor, dict[object, Visible | None]()
    for node in [*editor.graph.nodes]:
        if not is_call(node, SDPA, torch.ops.tuner.attention.default):
            continue
        given = arguments_of(node)
        q, k, v = (given[name] for name in "qkv")
        visible: Visible | None
        if node.target != SDPA:  # a patched model's, which is given the next layer's layout
            if not context.may_change_strides:
                continue
            visible = Visible(**{name: given[name] for name in asdict(Visible()).keys() & given})
        elif given["mask"] is None:  # torch's first query is at the first key
            is_square = shape_of(q)[2] == shape_of(k)[2]
            visible = Visible(given["causal"]) if is_square or not given["causal"] else None
        else:
            key = given["mask"], shape_of(q)[::2], shape_of(k)[2], given["causal"]
            if key not in masks:
                masks[key] = None if given["causal"] else _visible(editor, given["mask"], q, k)
            visible = masks[key]
        if visible:
            _replace(
                context, node, given | dict(zip("kv", _unrepeated(k, v), strict=True)), visible
            )
        else:
            context.notes[_OTHER_MASK] += 1


def _visible(editor: Editor, node: Node, q: Node, k: Node) -> Visible | None:
    mask, (batch, _, count, _) = Mask(editor, node, q, k), shape_of(q)
    is_square = count == shape_of(k)[2]
    return mask.visible() or (packed_visible(mask, batch, count) if is_square else None)


def _replace(context: Context, node: Node, given: dict[str, Any], visible: Visible) -> None:
    editor, op, given = context.editor, OPERATORS["attention"], given | vars(visible)
    tensors, options = (
        {name: given.get(name) for name in own} for own in (op.arguments, op.keywords)
    )
    for name, dim in (("k", 2), ("v", 2), ("key_mask", 1)):
        if visible.used and tensors[name]:
            tensors[name] = editor.shared(aten.slice.Tensor, tensors[name], dim, 0, visible.used)
    runs = visible.positions and editor.shared(RUNS, visible.positions)
    new = editor.add(ATTEND, *tensors.values(), *options.values(), runs)
    mark(new, Invocation("attention", tensors, options), [node])
    editor.replace([node], [new])


def _unrepeated(k: Node, v: Node) -> tuple[Node, Node]:
    """k and v before each of their heads was repeated for a group of q's."""

    def source(node: Node) -> Node:
        found = node
        for step in (
            RESHAPES,
            [aten.clone.default],
            [aten.expand.default],
            [aten.unsqueeze.default],
        ):
            if is_call(found, *step):
                last, found = found, found.all_input_nodes[0]
            elif step != [aten.clone.default]:  # a lone head is repeated with no copy
                return node
        if last.args[1] != 2 or len(shape_of(found)) != 4:
            return node
        (batch, heads, *rest), before = shape_of(found), shape_of(node.all_input_nodes[0])
        is_repeat = len(before) == 5 and (*before[:2], *before[3:]) == (batch, heads, *rest)
        return found if is_repeat and shape_of(node) == (batch, heads * before[2], *rest) else node

    both = source(k), source(v)
    return both if shape_of(both[0])[:3] == shape_of(both[1])[:3] else (k, v)
