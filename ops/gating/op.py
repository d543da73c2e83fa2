"""A mixture of experts' router: the softmax of each token's logits, and its k largest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike
from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Operator, Option, Tolerance
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Workload
from tuner.ops.gating.reference import MOST_CHOSEN, MOST_EXPERTS, gated

if TYPE_CHECKING:
    from torch import Generator, Tensor


class TopkGating(Operator):
    """Experts come in falling order of logit; of two equals, the lower index is first."""

    name, aliases = "topk_gating", ("gating",)
    summary = "the k largest of softmax(logits[tokens, experts]), and their indices"
    size_names = ("tokens", "experts", "k")
    request_sizes = ("tokens",)
    dtypes = FLOATS
    options: ClassVar = {"renormalize": Option(False, parse_bool, "the k weights sum to one")}
    defaults = {
        "cuda": Defaults("fp16", [(tokens, 128, 8) for tokens in (1, 4, 64, 512, 4096)]),
        "cpu": Defaults("fp32", [(tokens, 128, 8) for tokens in (1, 32, 512)]),
    }
    arguments = ("logits",)

    def flaw(self, workload: Workload) -> str | None:
        _, experts, k = workload.shape.values()
        if not 1 <= experts <= MOST_EXPERTS:
            return f"gating takes 1 to {MOST_EXPERTS} experts, not {experts}"
        if not 1 <= k <= (most := min(experts, MOST_CHOSEN)):
            return f"k is {k}; with {experts} experts it must be from 1 to {most}"
        return None

    def call_options(self, workload: Workload) -> dict[str, object]:
        return {**super().call_options(workload), "k": workload.shape["k"]}

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        tokens, experts, _ = workload.shape.values()
        return (Operand("logits", (tokens, experts), workload.dtype),)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        tokens, _, k = workload.shape.values()
        return Operand("weights", (tokens, k), "fp32"), Operand("ids", (tokens, k), "int32")

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        weights, ids = gated(inputs[0].double(), workload.shape["k"], bool(workload.options))
        return weights, ids.double()

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        (logits,) = inputs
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
        rest = dict(options)
        k = rest.pop("k")
        assert isinstance(k, int)
        sizes = {"tokens": math.prod(shape[:-1]), "experts": shape[-1], "k": k}
        return Call(self.checked(sizes, dtype, rest), ((*shape[:-1], k),) * 2)
