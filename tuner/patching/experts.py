"""Tuned experts: the modules that take transformers' experts interface, and Llama 4's block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tuner.api.operators import moe
from tuner.nn import Experts
from tuner.ops.moe.options import OAI_SLOPE
from tuner.patching.conditions import PLAIN, suits_kernels
from tuner.patching.formulas import Formula, X, parts_of, term
from tuner.patching.forwards import Facts, TunedForward, tuned_forward_of
from tuner.patching.routers import TunedRouter
from tuner.patching.tracing import Trace, attribute, runs_only_forward

_INTERFACE, _LLAMA4 = "transformers.integrations.moe", "transformers.models.llama4.modeling_llama4"
_EXACT = (None, "eager", "auto", "batched_mm", "grouped_mm")  # which differ only in their speed
_ACTIVATIONS: dict[str, Callable[[Formula], Formula]] = {
    "silu": lambda x: term("silu", x),
    "gelu": lambda x: term("gelu", x),
    "gelu_tanh": lambda x: term("gelu", x, approximate="tanh"),
    "relu": lambda x: term("relu", x),
    "relu2": lambda x: term("square", term("relu", x)),
}


def _written_in(kind: type) -> str | None:
    """The Python module that has the code of a class's `forward`, whatever name that bears."""
    return getattr(getattr(kind, "forward", None), "__globals__", {}).get("__name__")


def _gates(limit: float) -> dict[Formula, Facts]:
    """Each way to mix a gate and an up, with its activation, limit and whether they alternate."""
    halves = [term("piece", term("chunk", X, 2, -1), half) for half in (0, 1)]
    found: dict[Formula, Facts] = {}
    for is_interleaved in (False, True):
        gate, up = [term("alternate", X, at) for at in (0, 1)] if is_interleaved else halves
        if limit:
            gate, up = term("clamp", gate, max=limit), term("clamp", up, min=-limit, max=limit)
        mixes = {name: term("mul", each(gate), up) for name, each in _ACTIVATIONS.items()}
        swish = term("mul", gate, term("sigmoid", term("mul", gate, OAI_SLOPE)))
        mixes["swiglu_oai"] = term("mul", term("add", up, 1), swish)
        found |= {mix: (name, float(limit), is_interleaved) for name, mix in mixes.items()}
    return found


def _activation_of(trace: Trace) -> Facts | None:
    return next(((n, 0.0, False) for n, f in _ACTIVATIONS.items() if f(X) == trace.formula), None)


def _fit(x: Any, gate_up: Any, down: Any, is_transposed: bool, parts: int) -> bool:
    if not (suits_kernels(x, gate_up, down) and x.ndim == 2 and gate_up.ndim == down.ndim == 3):
        return False
    first, second = (w.mT.shape if is_transposed else w.shape for w in (gate_up, down))
    return bool(first == (second[0], parts * second[2], x.shape[1]) and second[1] == x.shape[1])


def weight_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


class Llama4Experts(Experts):
    """Llama 4's own block gives each expert as many rows, and no routing."""

    def forward(self, hidden_states: Tensor, *routing: Tensor) -> Tensor:
        if not routing:
            count, rows = self.down_proj.weight.shape[0], len(hidden_states)
            ids = torch.arange(rows, device=hidden_states.device)[:, None] // max(rows // count, 1)
            routing = ids, torch.ones_like(ids, dtype=torch.float32)
        return super().forward(hidden_states, *routing)


class TunedExperts(TunedForward):
    """The interface says all that such a module computes, but for its activation."""

    kind = "experts"
    refusal = "it has an activation, a norm or an implementation of its own"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return _written_in(type(module)) == _INTERFACE

    def suits(self, module: nn.Module) -> bool:
        return self.now_for(module) is not None

    def now_for(self, module: Any) -> Facts | None:
        is_plain = (
            self.resembles(module)
            and module.config._experts_implementation in _EXACT
            and not getattr(module, "has_post_expert_norm", False)
        )
        return super().now_for(module) if is_plain else None

    @staticmethod
    def traced(module: nn.Module) -> Trace:
        return Trace(module, lambda m, x: m._apply_gate(x) if m.has_gate else m.act_fn(x))

    @staticmethod
    def facts_of(trace: Trace) -> Facts | None:
        """The activation, the limit, whether gates and ups alternate, and whether there are ups."""
        limits = [part for part in parts_of(trace.formula) if type(part) in (int, float)]
        for limit in dict.fromkeys((0, *(own for own in limits if 0 < own < 2.0**127))):
            if facts := _gates(limit).get(trace.formula):
                return *facts, True
        return (facts := _activation_of(trace)) and (*facts, False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if len(args) == 3 and not kwargs and (facts := self.now) is not None:
            result = self.run_experts(module, *args, facts)
            if result is not None:
                return result
        return type(module).forward(module, *args, **kwargs)

    @staticmethod
    def run_experts(module: Any, x: Any, ids: Any, weights: Any, facts: Facts) -> Any:
        activation, limit, is_interleaved, has_gate = facts
        names = weight_names(module)
        gate_up, down = (attribute(module, name) for name in names)
        biases = [attribute(module, f"{name}_bias") if module.has_bias else None for name in names]
        if not (
            has_gate == module.has_gate
            and _fit(x, gate_up, down, module.is_transposed, 1 + has_gate)
            and suits_kernels(x, *biases)
            and suits_kernels(weights)
            and type(ids) in PLAIN
            and ids.dtype in (torch.int32, torch.int64)
            and ids.ndim == 2
            and ids.shape == weights.shape
            and len(ids) == len(x)
        ):
            return None
        return moe(
            x, gate_up, down, weights, ids, activation, gate_up_bias=biases[0], down_bias=biases[1],
            limit=limit or None, interleaved=is_interleaved, transposed=module.is_transposed,
        )  # fmt: skip


def _llama4_routing(router: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, and the chosen scores and ids. A tuned router need not spread its scores."""
    tuned = tuned_forward_of(router)
    if tuned and (facts := tuned.now) and (routed := TunedRouter.route(router, x, facts)):
        return routed[0], routed[1].to(x.dtype), routed[2]
    scores, logits = router(x)
    return logits, *scores.topk(router.top_k)


class TunedLlama4Moe(TunedForward):
    """Its own code runs every expert on every token, times a score that is zero for most."""

    kind = "experts"
    refusal = "its router or its experts have a hook, or other code than transformers'"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return type(module).__name__ == "Llama4TextMoe"

    def now_for(self, module: Any) -> Facts | None:
        """The activation, which is None if the experts have been converted and so know it."""
        is_converted = type(module.experts) is Llama4Experts
        stock = (module, module.router) if is_converted else (module, module.router, module.experts)
        if not all(_written_in(type(own)) == _LLAMA4 for own in stock):
            return None
        if not (runs_only_forward(module.router) and runs_only_forward(module.experts)):
            return None
        return (None,) if is_converted else super().now_for(module)

    @staticmethod
    def traced(module: nn.Module) -> Trace:
        return Trace(module, lambda m, x: m.experts.act_fn(x))

    facts_of = staticmethod(_activation_of)

    @staticmethod
    def run(module: Any, x: Any, facts: Facts) -> Any:
        experts, activation = module.experts, facts[0]
        if type(x) not in PLAIN or (torch.is_grad_enabled() and module.router.weight.requires_grad):
            return None
        x, gate_up, down = x.reshape(-1, module.hidden_dim), experts.gate_up_proj, experts.down_proj
        if activation and not _fit(x, gate_up, down, True, 2):
            return None
        logits, chosen, ids = _llama4_routing(module.router, x)
        rows: Tensor = x[:, None] * chosen[..., None]  # each is a token with one expert
        ones = torch.ones_like(ids[..., None], dtype=torch.float32)
        if activation:
            routed = moe(rows, gate_up, down, ones, ids[..., None], activation, transposed=True)
        else:
            routed = experts(rows, ids[..., None], ones)
        return module.shared_expert(x) + routed.sum(1), logits
