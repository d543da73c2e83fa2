"""Two products of one x, of which one gates the other."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.activations import activated
from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Option
from tuner.ops.core.parsing import choice_parser
from tuner.ops.core.workload import Workload
from tuner.ops.declared.base import BuiltIn
from tuner.ops.declared.product import ProductForm

if TYPE_CHECKING:
    from torch import Tensor

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


class GatedGemm(BuiltIn):
    name, summary = "gated_gemm", "activation(x[m, k] @ gate[n, k].T) * (x @ up[n, k].T)"
    size_names, request_sizes, dtypes = ("m", "n", "k"), ("m",), FLOATS
    arguments, cost = ("x", "gate", "up"), 4
    options: ClassVar = {"activation": Option("silu", choice_parser(_ACTIVATIONS), "of the gate")}
    defaults = {
        "cuda": Defaults("bf16", [(m, 14336, 4096) for m in (1, 16, 512, 4096)]),
        "cpu": Defaults("fp32", [(m, 2048, 512) for m in (1, 16, 256)]),
    }

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, n, k), dtype = workload.shape.values(), workload.dtype
        weights = (Operand(name, (n, k), dtype, weight=True) for name in ("gate", "up"))
        return Operand("x", (m, k), dtype), *weights

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("out", (workload.shape["m"], workload.shape["n"]), workload.dtype),)

    def as_product(self, workload: Workload) -> tuple[ProductForm, Sequence[int]]:
        return ProductForm(workload.dtype, workload.dtype, 2), [*workload.shape.values()]

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        x, gate, up = arguments
        (dtype, shape), (_, weight) = check_alike({"x": x}), check_alike({"gate": gate, "up": up})
        if not shape:
            raise ValueError("x has shape (); it must be [..., K]")
        if weight[1:] != shape[-1:]:
            raise ValueError(f"gate has shape {weight}; it must be [N, {shape[-1]}] to match x")
        check_like("gate", gate, "x", x, weight)
        sizes = {"m": math.prod(shape[:-1]), "n": weight[0], "k": shape[-1]}
        return Call(self.checked(sizes, dtype, options), ((*shape[:-1], weight[0]),))

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from torch.nn.functional import linear

        x, gate, up = arguments
        name = str(self.all_options(workload)["activation"])
        return (activated(linear(x, gate), name) * linear(x, up),)
