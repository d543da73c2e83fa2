"""A linear layer in a traced graph: torch's product, or ours with low-bit weights or scales."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.fx import Node

from tuner.frontend.graph.editor import Editor, Invocation
from tuner.frontend.graph.lowbit import is_low_bit
from tuner.frontend.graph.scaled import is_codes
from tuner.frontend.graph.values import aten, has_dense_rows, is_call, is_float, shape_of, value_of

_PRODUCTS = (aten.mm.default, aten.addmm.default)


@dataclass(frozen=True)
class Linear:
    x: Node
    w: Node  # [N, K], or a packed weight's bytes
    bias: Node | None
    x_scale: Node | None = None  # it has both scales if x is codes
    w_scale: Node | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # of `gemm`

    @classmethod
    def of(cls, node: Node) -> Self | None:
        """A product by a matrix whose rows run along K, as a linear layer's do."""
        if (call := Invocation.traced(node, "gemm")) and is_float(node):
            x, w, bias, x_scale, w_scale, _ = call.tensors.values()
            is_linear = _is_scaled(call, node) or _is_low_bit(call)
            return cls(x, w, bias, x_scale, w_scale, call.options) if is_linear else None
        if not (is_call(node, *_PRODUCTS) and is_float(node)) or node.kwargs:
            return None
        given: Any = node.args
        *bias, x, transposed = given
        if not (is_call(transposed, aten.permute.default) and transposed.args[1] == [1, 0]):
            return None
        w, value = transposed.args[0], value_of(node)
        is_tf32 = value.is_cuda and value.dtype == torch.float32 and _allows_tf32()
        fits = is_float(x) and has_dense_rows(w) and _is_constant(*shape_of(w))
        return cls(x, w, bias[0] if bias else None) if fits and not is_tf32 else None

    @property
    def by_rows(self) -> list[Node]:
        """The inputs that have a row for each of the result's: x, and perhaps its scales."""
        rows = shape_of(self.x)[:-1]
        return [own for own in (self.x, self.x_scale) if own and shape_of(own)[:-1] == rows]

    def rows(self, editor: Editor) -> Node:
        return editor.reshaped(self.x, -1, shape_of(self.x)[-1])

    def call(self, x: Node, **others: Node | None) -> Invocation:
        scales = {"x_scale": self.x_scale, "w_scale": self.w_scale}
        return Invocation("gemm", {"x": x, "w": self.w, **scales, **others}, self.options)


def _is_low_bit(call: Invocation) -> bool:
    is_plain = len(call.options) == 1 and not any([*call.tensors.values()][3:])
    return is_plain and is_low_bit(call.options.get("packing", ""))


def _is_scaled(call: Invocation, node: Node) -> bool:
    """Codes with both scales. Those of x are one value, or are shaped as `quantize_rows` gives."""
    x, w, bias, x_scale, w_scale, residual = call.tensors.values()
    if not (is_codes(x) and x_scale and w_scale) or residual or "activation" in call.options:
        return False
    return (
        (shape_of(x_scale)[:-1] == shape_of(x)[:-1] or math.prod(shape_of(x_scale)) == 1)
        and len(shape_of(x)) > 1
        and _is_constant(shape_of(x)[-1], *shape_of(w))
        and (bias is None or value_of(bias).dtype == value_of(node).dtype)
    )


def _is_constant(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _allows_tf32() -> bool:
    """Inductor's kernels then beat exact ones, so those products are left to it."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
