"""Layers that quantise their x: that is done once for each x, and by the kernel that makes it."""

from contextlib import suppress
from dataclasses import replace
from operator import getitem
from typing import Any

from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Editor, Invocation, mark, readers_of
from tuner.frontend.graph.matrices import Matrix
from tuner.frontend.graph.patterns import norm_before, swiglu_of
from tuner.frontend.graph.regions import cone
from tuner.frontend.graph.values import (
    aten,
    is_call,
    is_contiguous,
    is_float,
    is_returned,
    shape_of,
    value_of,
)


def add_residuals(context: Context) -> None:
    """A product that is no `Linear`, for its type or its packing, still adds a residual."""
    for node in context.backwards():
        if not is_call(node, aten.add.Tensor) or node.kwargs or not all(map(is_float, node.args)):
            continue
        both: Any = node.args
        for product, other in (both, both[::-1]):
            call = Invocation.traced(product, "gemm")
            if not call or call.tensors["residual"] or len(product.users) > 1 or other is product:
                continue
            kinds = {(shape_of(own), value_of(own).dtype) for own in (node, product, other)}
            if len(kinds) == 1 and is_contiguous(node) and is_contiguous(other):
                call = replace(call, tensors={**call.tensors, "residual": other})
                context.editor.replace([node], context.editor.call(call, [product]))
                break


def share_codes(editor: Editor) -> None:
    """Layers that quantise one x in the same way get the same codes and scales."""
    firsts = dict[object, Node]()
    for node in [*editor.graph.nodes]:
        if call := quantizing(node):
            key = *call.tensors.values(), *call.options.items()
        elif is_call(node, getitem) and quantizing(node.args[0]):
            key = node.args
        else:
            continue
        if (first := firsts.setdefault(key, node)) is not node and not is_returned(node):
            node.replace_all_uses_with(first)
            editor.graph.erase_node(node)


def fuse_quantization(context: Context) -> None:
    editor = context.editor
    for node in [*editor.graph.nodes]:
        if call := _fusable(node):
            with suppress(ValueError):  # it is more than a formula can say
                if made := _with_norm(context, call) or _with_swiglu(context, call):
                    users: Any = [*node.users]
                    editor.replace(users, [made[user.args[1]] for user in users])


def swiglus_for(context: Context, root: Node) -> list[Invocation]:
    """If a node is a SwiGLU that is only quantised, its calls with that and without it."""
    readers = [*readers_of(root)]
    return _swiglus(context, call) if len(readers) == 1 and (call := _fusable(readers[0])) else []


def quantizing(node: Any) -> Invocation | None:
    call = Invocation.traced(node, "quantize_rows")
    return call if call and is_float(call.tensors["x"]) else None


def _fusable(node: Node) -> Invocation | None:
    """A call of `quantize_rows` that the kernel which makes its x could take over."""
    call = quantizing(node)
    return call if call and _has_one_scale(call) and len(call.tensors["x"].users) == 1 else None


def _has_one_scale(call: Invocation) -> bool:
    """Or none that is given."""
    return not (scale := call.tensors["scale"]) or {*shape_of(scale)} <= {1}


def _with_norm(context: Context, call: Invocation) -> list[Node] | None:
    if not (found := norm_before(call.tensors["x"])):
        return None
    source, norm, options = found
    x, numbers = norm.tensors["e0"], {"weight_offset": float(options["plus_one"])}
    tensors = {"x": x, "weight": norm.tensors["c0"], "eps": options["eps"], **numbers}
    joined = _joined("rms_norm_quantize", tensors, call)
    fits = shape_of(x)[-1] == shape_of(call.tensors["x"])[-1]
    if fits and context.prefers(joined, [norm, call]):
        return context.editor.call(joined, [source])
    return None


def _joined(name: str, tensors: dict[str, Any], call: Invocation) -> Invocation:
    return Invocation(name, {**tensors, "scale": call.tensors["scale"]}, call.options)


def _swiglus(context: Context, call: Invocation) -> list[Invocation]:
    root = call.tensors["x"]
    if not Matrix.may_end_at(root):
        return []
    matrix = Matrix(context.editor, root, context.dtypes)
    if not matrix.fits(root) or not (
        names := swiglu_of(matrix.read(root, cone(root, matrix.fits)[0]))
    ):
        return []
    tensors = dict(zip(("gate", "up"), map(matrix.operands.get, names), strict=True))
    if {value_of(own).dtype for own in tensors.values()} != {value_of(root).dtype}:
        return []
    return [_joined("swiglu_quantize", tensors, call), Invocation("swiglu", tensors)]


def _with_swiglu(context: Context, call: Invocation) -> list[Node] | None:
    if not (ways := _swiglus(context, call)):
        return None
    (joined, plain), root, editor = ways, call.tensors["x"], context.editor
    if (reason := context.reason_against(joined, [plain, call])) is None:
        return editor.call(joined, [root])
    if reason:  # the very calls that were timed, so that none of them is a miss
        editor.replace([root], editor.call(plain, [root]))
    return None


def mark_others(context: Context) -> None:
    """The packed layers' calls that are left as they were are reported, like the backend's own."""
    for node in context.editor.graph.nodes:
        call = Invocation.traced(node, "gemm", "quant_gemv", "quantize_rows", "moe")
        if call and (is_float(node) or is_float(call.tensors["x"])):
            mark(node, call, [node])
