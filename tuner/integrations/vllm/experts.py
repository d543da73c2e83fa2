"""A mixture's routing and its experts, as sites. The experts' weights are read where they lie."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from tuner.api.operators import moe, topk_gating
from tuner.integrations.engine import sizes
from tuner.integrations.engine.dry_run import workloads_of
from tuner.integrations.engine.sites import Case, Site

_ROUTERS = ("FusedTopKRouter", "GroupedTopKRouter", "FusedTopKBiasRouter")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def kinds(config: Any, model: nn.Module) -> Iterator["Kind"]:
    """Layers are of a kind if they call the same workload, and have the same rival."""
    alike = defaultdict[object, list[Part]](list)
    for runner in (own for own in model.modules() if type(own) is MoERunner):
        for part in (Routing(runner), Experts(runner)):
            if not runner.is_monolithic and (called := _called(part)):
                alike[called, part.rival].append(part)
    most_tokens = config.scheduler_config.max_num_batched_tokens
    for number, parts in enumerate(alike.values()):
        yield Kind(parts, most_tokens, f" ({number // 2 + 1})" * (len(alike) > 2))


def _called(part: "Part") -> object:
    try:
        return part.is_usual() and (*workloads_of(partial(part.ours, *part.drawn(1))),)
    except (TypeError, ValueError):  # weights or settings that our operators do not take
        return None


class Routing:
    label, tolerance = "routing", 0.02

    def __init__(self, runner: Any) -> None:
        self._router, self._stock = runner.router, runner.router._compute_routing
        self.rival, self.device = type(self._router).__name__, next(runner.parameters()).device
        self._dtype = runner.moe_config.router_logits_dtype or runner.moe_config.in_dtype

    def is_usual(self) -> bool:
        has_table = getattr(self._router, "_hash_indices_table", None) is not None
        has_shared = getattr(self._router, "num_fused_shared_experts", 0)
        return self.rival in _ROUTERS and not (has_table or has_shared)

    def drawn(self, tokens: int) -> tuple[Tensor, ...]:
        """A token's logits are distinct, since the two sides may break ties differently."""
        count = self._router.global_num_experts
        ranks = torch.rand(tokens, count, device=self.device).argsort()
        return ((ranks - count // 2).mul(2.0 ** -(count.bit_length() - 3)).to(self._dtype),)

    def ours(self, logits: Tensor) -> Any:
        own = self._router
        bias, scale = (
            getattr(own, n, None) for n in ("e_score_correction_bias", "routed_scaling_factor")
        )
        return topk_gating(
            logits, own.top_k, own.renormalize, scoring=own.scoring_func,
            bias=None if bias is None else bias.data, groups=getattr(own, "num_expert_group", None),
            top_groups=getattr(own, "topk_group", None), scale=None if scale == 1 else scale,
        )  # fmt: skip

    def theirs(self, logits: Tensor) -> Any:
        return self._stock(logits, logits, None)

    def comparable(self, routed: Any) -> Tensor:
        weights, ids = routed
        dense: Tensor = weights.new_zeros(len(ids), self._router.global_num_experts)
        return dense.scatter_(1, ids.long(), weights)

    def install(self, site: Site) -> None:
        def route(x: Tensor, logits: Tensor, indices_type: Any, **others: Any) -> Any:
            if logits.dtype == self._dtype and site.is_ours(len(logits)):
                return self.ours(logits)
            return self._stock(x, logits, indices_type, **others)

        self._router._compute_routing = route


class Experts:
    label = "experts"

    def __init__(self, runner: Any) -> None:
        layer = self._layer = runner.routed_experts
        self._stock, self.device = layer.forward_modular, next(layer.parameters()).device
        kernel = getattr(layer.quant_method.moe_kernel, "fused_experts", None)
        self.rival = type(layer.quant_method).__name__, type(kernel).__name__
        self._tensors = {name.removesuffix("_inv"): t.data for name, t in layer.named_parameters()}
        self.tolerance = 0.1 if "w2_weight_scale" in self._tensors else 0.02

    def is_usual(self) -> bool:
        layer, parallel = self._layer, self._layer.moe_config.moe_parallel_config
        return (
            {"w13_weight", "w2_weight"} <= self._tensors.keys()
            and layer.activation.value in _ACTIVATIONS
            and not (parallel.use_ep or parallel.dp_size > 1 or parallel.enable_eplb)
            and not (layer.apply_router_weight_on_input or layer.swiglu_limit)
            and not layer.quant_method.mk_can_overlap_shared_experts
        )

    def drawn(self, tokens: int) -> tuple[Tensor, ...]:
        layer = self._layer
        x = torch.randn(tokens, layer.hidden_size, dtype=layer.params_dtype, device=self.device)
        scores, ids = torch.randn(tokens, layer.global_num_experts, device=self.device).topk(
            layer.top_k
        )
        return x, scores.softmax(-1), ids.int()

    def ours(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        given = self._tensors.get
        return moe(
            x, self._tensors["w13_weight"], self._tensors["w2_weight"], weights, ids,
            self._layer.activation.value,
            gate_up_bias=given("w13_bias"), down_bias=given("w2_bias"),
            gate_up_scale=given("w13_weight_scale"), down_scale=given("w2_weight_scale"),
        )  # fmt: skip

    def theirs(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        self._layer._ensure_moe_quant_config_init()
        return self._stock(x, weights, ids)

    def comparable(self, y: Any) -> Any:
        return y

    def warm(self, tokens: int) -> None:
        """vLLM locks a workspace at the size of its largest warm-up step, which may be ours."""
        self.theirs(*self.drawn(tokens))

    def install(self, site: Site) -> None:
        def mix(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any) -> Any:
            if site.is_ours(len(x)):
                return self.ours(x, topk_weights, topk_ids)
            return self._stock(x, topk_weights, topk_ids, **shared)

        self._layer.forward_modular = mix


Part = Routing | Experts


class Kind:
    def __init__(self, parts: Sequence[Part], most_tokens: int, number: str) -> None:
        self._parts, self._most_tokens, first = parts, most_tokens, parts[0]
        raced = sizes.up_to(most_tokens)
        label = first.label + number
        self.site = Site(label, raced, self._cases, first.device, first.tolerance, first.rival)

    def install(self) -> None:
        for part in self._parts if self.site.won else ():
            part.install(self.site)
        if self.site.won and isinstance(first := self._parts[0], Experts):
            first.warm(self._most_tokens)

    def _cases(self, tokens: int) -> Iterator[Case]:
        given, racing = self._parts[0].drawn(tokens), self._parts[: 4 if tokens <= 16 else 1]

        def each(side: Callable[[Part], Any]) -> Any:
            return [side(part)(*given) for part in racing][-1]

        ours, theirs = (partial(each, own) for own in (lambda p: p.ours, lambda p: p.theirs))
        outline = partial(racing[0].ours, *given)
        yield Case(theirs, ours, outline, comparable=racing[0].comparable)
