"""Products of fp8 or int8 codes, which come with a scale of x and a scale of w."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from tuner.frontend.graph.editor import Editor, Invocation
from tuner.frontend.graph.values import before_reshapes, shape_of, value_of
from tuner.ops.core.dtypes import find_dtype
from tuner.ops.formulas.scaled import CODES
from tuner.ops.gemm.options import GemmSpec, spec_of
from tuner.ops.weights.sparse.format import BLOCK_ROWS


def is_codes(node: Node) -> bool:
    return isinstance(value := value_of(node), Tensor) and find_dtype(value.dtype) in CODES


def shared_scales(
    editor: Editor, products: Mapping[str, Invocation]
) -> tuple[dict[str, Node], dict[str, Any]]:
    """The scales and the options for one kernel on these GEMMs, given by their weights' names.

    It raises if there can be none. GEMMs of floats need neither.
    """
    first, *_ = products.values()
    if not is_codes(first.tensors["x"]):
        return {}, {}
    (_, spec), *others = {_kind(own) for own in products.values()}
    if others or spec.prepacked or spec.fast_accum or spec.lifts:
        raise ValueError("layers are joined only if they are alike, and have no further options")
    x, x_scale = first.tensors["x"], first.tensors["x_scale"]
    is_by_rows = shape_of(x_scale) == (*shape_of(x)[:-1], 1)  # even if there is only one row
    per_tensor = "x" * (not is_by_rows) + "w" * (spec.w_scale == "tensor")
    scales = {"x": x_scale} | {name: own.tensors["w_scale"] for name, own in products.items()}
    tensors = {f"{name}_scale": editor.reshaped(own, -1) for name, own in scales.items()}
    return tensors, {"out_dtype": spec.out_dtype, "per_tensor": per_tensor or "none"}


def _kind(product: Invocation) -> tuple[Node, GemmSpec]:
    """What layers must have in common: the scale of x, and all their options but the bias."""
    workload = product.workload
    spec = spec_of(workload)
    if not (spec.scales_result("x") and spec.scales_result("w")):
        raise ValueError("layers are joined only with a scale for each row, or for the tensor")
    if spec.sparse and workload.shape["n"] % BLOCK_ROWS:
        raise ValueError("sparse weights are joined only in whole blocks")
    return before_reshapes(product.tensors["x_scale"]), replace(spec, bias=False)
