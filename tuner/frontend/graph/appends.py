"""`tuner.rope`, and the `tuner.append_kv` that takes its keys, as one call."""

import operator

import torch
from torch.fx import Node, map_arg

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Invocation, can_replace, mark
from tuner.frontend.graph.values import before_reshapes, is_call, value_of
from tuner.ops import OPERATORS
from tuner.ops.core.inductor_internals import functionalized_views, written_views

_APPEND = OPERATORS["append_kv"]


def fuse_appends(context: Context) -> None:
    for node in context.backwards():
        if (
            is_call(node, functionalized_views)
            and node.args[0] == torch.ops.tuner.append_kv.default
        ):
            caches = written_views(_APPEND.written, map_arg(node.kwargs, value_of))
            given = {name: node.kwargs.get(name) for name in _APPEND.arguments} | caches
            append = Invocation(_APPEND.name, given)
            if not _fuse(context, node, append):
                mark(node, append, [node])


def _fuse(context: Context, node: Node, append: Invocation) -> bool:
    """The fused call has q where the other has no result, so the caches keep their places."""
    editor, k = context.editor, before_reshapes(append.tensors["k"])
    if not is_call(k, operator.getitem) or k.args[1] != 1 or not _is_read_once(append.tensors["k"]):
        return False
    turning = k.all_input_nodes[0]
    rope = Invocation.traced(turning, "rope")
    queries = [user for user in turning.users if user is not k]
    if not rope or any(user.args[1] for user in queries):
        return False
    if value_of(k).shape[-2:] != value_of(append.tensors["k"]).shape[-2:]:
        return False
    flat = {
        name: editor.reshaped(own, -1, *value_of(own).shape[-2 if name in "qk" else -1 :])
        for name, own in rope.tensors.items()
    }
    whole = Invocation("rope_append_kv", {**append.tensors, **flat}, rope.options)
    others = [own for own in node.all_input_nodes if own is not append.tensors["k"]]
    if not can_replace(queries, [turning, *others]) or not context.prefers(whole, [rope, append]):
        return False
    target = torch.ops.tuner.rope_append_kv.default
    new = editor.add(functionalized_views, target, **{**node.kwargs, **flat, **rope.options})
    mark(new, whole, [turning, node])
    node.replace_all_uses_with(new)
    editor.graph.erase_node(node)
    editor.replace(queries, [editor.add(operator.getitem, new, 0) for _ in queries])
    return True


def _is_read_once(node: Node) -> bool:
    """Through any reshapes, back to its source."""
    is_source = before_reshapes(node) is node
    return len(node.users) == 1 and (is_source or _is_read_once(node.all_input_nodes[0]))
