"""Layers that quantise their x: that is done once for each x, and by the kernel that makes it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Invocation, mark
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
    """A product that is no `Linear`, for its scales or its packing, still adds a residual."""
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


def fuse_quantization(context: Context) -> None:
    editor, firsts = context.editor, dict[object, Node]()
    for node in [*editor.graph.nodes]:
        if (call := Invocation.traced(node, "quantize_rows")) and is_float(call.tensors["x"]):
            first = firsts.setdefault((*call.tensors.values(), *call.options.items()), node)
            if first is not node and not any(map(is_returned, node.users)):
                node.replace_all_uses_with(first)
                editor.graph.erase_node(node)
    for node in firsts.values():
        call = Invocation.traced(node, "quantize_rows")
        if call and _has_one_scale(call) and len(call.tensors["x"].users) == 1:
            with suppress(ValueError):  # it is more than a formula can say
                if made := _with_norm(context, call) or _with_swiglu(context, call):
                    users: Any = [*node.users]
                    editor.replace(users, [made[user.args[1]] for user in users])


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


def _with_swiglu(context: Context, call: Invocation) -> list[Node] | None:
    root, editor = call.tensors["x"], context.editor
    if not Matrix.may_end_at(root):
        return None
    matrix = Matrix(editor, root, context.dtypes)
    if not matrix.fits(root) or not (
        names := swiglu_of(matrix.read(root, cone(root, matrix.fits)[0]))
    ):
        return None
    tensors = dict(zip(("gate", "up"), map(matrix.operands.get, names), strict=True))
    if {value_of(own).dtype for own in tensors.values()} != {value_of(root).dtype}:
        return None
    joined, plain = _joined("swiglu_quantize", tensors, call), Invocation("swiglu", tensors)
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
