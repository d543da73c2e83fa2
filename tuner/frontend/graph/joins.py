"""Calls that are joined into fewer: q, k and v as one product, and a norm with its product."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Invocation, can_replace
from tuner.frontend.graph.lowbit import shared_format
from tuner.frontend.graph.patterns import norm_before
from tuner.frontend.graph.scaled import shared_scales
from tuner.frontend.graph.values import (
    aten,
    before_reshapes,
    is_returned,
    shape_of,
)
from tuner.ops.formulas.products import QkvGemm

_MOST_ROWS = 1 << 15  # of a plain w; beside a vocabulary's, a norm is not worth tuning again for


def stack_products(context: Context) -> None:
    """Three products of one x, of which the last two have one shape."""
    by_x = defaultdict[Node, list[Node]](list)
    for node in context.editor.graph.nodes:
        if (call := Invocation.of(node)) and call.name == "gemm" and not call.tensors["residual"]:
            by_x[before_reshapes(call.tensors["x"])].append(node)
    for nodes in by_x.values():
        if len(nodes) == 3 and context.may_change_strides and sum(map(is_returned, nodes)) < 2:
            with suppress(ValueError):
                _stack(context, nodes)


def _stack(context: Context, nodes: list[Node]) -> None:
    widths = [shape_of(node)[1] for node in nodes]
    nodes = sorted(nodes, key=lambda node: widths.count(shape_of(node)[1]))
    parts: Any = [*map(Invocation.of, nodes)]
    tensors = {"x": parts[0].tensors["x"]}
    for names, name in ((QkvGemm.weights, "w"), (QkvGemm.biases, "bias")):
        tensors |= {own: part.tensors[name] for own, part in zip(names, parts, strict=True)}
    editor = context.editor
    scales, options = shared_scales(editor, dict(zip(QkvGemm.weights, parts, strict=True)))
    tensors |= scales
    call = Invocation("qkv_gemm", tensors, options | shared_format(parts))
    if can_replace(nodes, filter(None, tensors.values())) and context.prefers(call, parts):
        (whole,), start, slices = editor.call(call, nodes), 0, []
        for node in nodes:
            slices.append(editor.add(aten.slice.Tensor, whole, 1, start, start + shape_of(node)[1]))
            start += shape_of(node)[1]
            if is_returned(node):  # as v is, in a new cache; it must not keep q and k alive
                slices[-1] = editor.add(
                    aten.clone.default, slices[-1], memory_format=torch.contiguous_format
                )
        editor.replace(nodes, slices)


def fold_norms(context: Context) -> None:
    """An RMS norm that only one product reads. Only the kernel for a few rows can apply it."""
    for node in [*context.editor.graph.nodes]:
        if not ((call := Invocation.of(node)) and (product := _taking_norms(call))):
            continue
        if not (found := norm_before(call.tensors["x"])):
            continue
        (_, norm, options), shape = found, shape_of(call.tensors["x"])
        given = {"x": norm.tensors["e0"], "gain": norm.tensors["c0"]}
        joined = Invocation(
            product.name, {**product.tensors, **given}, {**product.options, **options}
        )
        fits = isinstance(shape[0], int) and shape_of(given["x"]) == shape
        if fits and context.prefers(joined, [norm, call]):
            context.editor.replace([node], context.editor.call(joined, [node]))


def _taking_norms(call: Invocation) -> Invocation | None:
    """The same product, by an operator that has the option."""
    if call.name != "gemm":
        return call if "gain" in call.op.options else None
    x, w, bias, residual = map(call.tensors.get, ("x", "w", "bias", "residual"))
    if residual or call.options or shape_of(call.tensors["w"])[0] > _MOST_ROWS:
        return None
    return Invocation(
        "fused_gemm", {"x": x, "w0": w, "c0": bias}, {"formula": "p0+c0" if bias else "p0"}
    )
