"""A mixture of experts' router: the scores of each token's logits, and the k best."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike, check_float
from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Operator, Tensors, Tolerance
from tuner.ops.core.workload import Options, Workload
from tuner.ops.gating.options import OPTIONS, GatingSpec
from tuner.ops.gating.reference import gated, preferences, weights_of

if TYPE_CHECKING:
    from torch import Generator, Tensor

_CLOSE = 2e-6  # biased scores that fp32 may put in either order


class TopkGating(Operator):
    """Experts come in falling order of logit; of two equals, the lower index is first."""

    name, aliases = "topk_gating", ("gating",)
    summary = "the k largest of softmax(logits[tokens, experts]), and their indices"
    size_names = ("tokens", "experts", "k")
    request_sizes = ("tokens",)
    dtypes = FLOATS
    options: ClassVar = OPTIONS
    defaults = {
        "cuda": Defaults("fp16", [(tokens, 128, 8) for tokens in (1, 4, 64, 512, 4096)]),
        "cpu": Defaults("fp32", [(tokens, 128, 8) for tokens in (1, 32, 512)]),
    }
    arguments, optional = ("logits", "bias"), ("bias",)

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        groups, kept = (int(given.get(name, 1)) for name in ("groups", "top_groups"))
        if kept > groups:
            raise ValueError(f"top_groups is {kept}; it must be at most groups, {groups}")
        return {**given, "groups": 1, "top_groups": 1} if kept == groups else given

    def flaw(self, workload: Workload) -> str | None:
        return GatingSpec.of(workload).flaw(workload.shape["experts"])

    def call_options(self, workload: Workload) -> dict[str, object]:
        return {**super().call_options(workload), "k": workload.shape["k"]}

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        tokens, experts, _ = workload.shape.values()
        bias = [Operand("bias", (experts,), "fp32")] * ("bias" in workload.options)
        return Operand("logits", (tokens, experts), workload.dtype), *bias

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        tokens, _, k = workload.shape.values()
        return Operand("weights", (tokens, k), "fp32"), Operand("ids", (tokens, k), "int32")

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        bias = self.named(workload, inputs).get("bias")
        weights, ids = gated(inputs[0].double(), bias, GatingSpec.of(workload))
        return weights, ids.double()

    def excusing_ties(
        self, workload: Workload, inputs: Tensors, outputs: Tensors, expected: Tensors
    ) -> Tensors:
        """Where biased scores nearly tie, a kernel's ids stand, and must have their own weights."""
        if not (spec := GatingSpec.of(workload)).bias:
            return expected
        logits, counts = inputs[0].double(), (spec.k, spec.top_groups)
        is_close = logits.new_zeros((len(logits), 1)).bool()
        for keys, count in zip(preferences(logits, inputs[1], spec), counts, strict=True):
            gaps = -keys.topk(min(count + 1, keys.shape[1])).values.diff()
            is_close |= (gaps < _CLOSE).any(1, keepdim=True)
        ids = outputs[1].long().clamp(0, logits.shape[1] - 1).where(is_close, expected[1].long())
        return weights_of(logits, ids, spec), ids.double()

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        logits, *bias = inputs
        for own in bias:
            own.normal_(std=0.2, generator=generator)
        logits.normal_(std=2, generator=generator)
        logits[1::8].round_()  # ties, with both zeros among them
        logits[2::32] = float("nan")
        logits[3::32] = -float("inf")
        logits[4::32, ::2] = float("nan")
        logits[5::32, 1::3] = float("inf")

    def tolerance(self, workload: Workload) -> Tolerance:
        return Tolerance(1e-5, 1e-9)

    def flops(self, workload: Workload) -> int:
        tokens, experts, k = workload.shape.values()
        return tokens * experts * (16 + 2 * k)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        dtype, shape = check_alike({"logits": arguments[0]})
        if not shape:
            raise ValueError("logits has shape (); it must be [..., experts]")
        check_float("bias", bias := arguments[1])
        if bias is not None and bias.shape != shape[-1:]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be {shape[-1:]}")
        if (options.get("groups") is None) != (options.get("top_groups") is None):
            raise ValueError("give both groups and top_groups, or neither")
        rest = {**options, "bias": bias is not None}
        k = rest.pop("k")
        assert isinstance(k, int)
        sizes = {"tokens": math.prod(shape[:-1]), "experts": shape[-1], "k": k}
        return Call(self.checked(sizes, dtype, rest), ((*shape[:-1], k),) * 2)
