"""Tuned routers: the modules that score each token's experts, and choose the best."""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor, nn

from tuner.api.operators import gemm, topk_gating
from tuner.ops.gating.options import GatingSpec
from tuner.patching.conditions import suits_kernels
from tuner.patching.formulas import X, is_call, term
from tuner.patching.forwards import Facts, TunedForward
from tuner.patching.routes import Route, route_of, spread_route_of
from tuner.patching.tracing import Trace, attribute

_WEIGHT, _BIAS = term("own", "weight"), term("own", "bias")


class TunedRouter(TunedForward):
    """It returns its logits, and either weights and ids or a score for each expert."""

    kind, refusal = "router", "it does not choose as topk_gating does, from its own weight"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        code = getattr(type(module).forward, "__code__", None)
        return "weight" in module._parameters and "topk" in getattr(code, "co_names", ())

    @staticmethod
    def traced(module: nn.Module) -> Trace:
        return Trace(module, follows_super=True)

    @staticmethod
    def facts_of(trace: Trace) -> Facts | None:
        """What the product is, the route's fields, and each result's role and whether it is fp32.

        They are plain tuples, on which torch.compile can guard.
        """
        tape = trace.tape
        match [step for step in tape.steps if is_call(step, "linear")], trace.formula:
            case [("linear", x, weight, *bias) as logits], ("tuple", *results):
                pass
            case _:
                return None
        width = x[-1] if is_call(x, "reshape") else None
        is_rows = x == X or (type(width) is int and x == term("reshape", X, -1, width))
        if not is_rows or weight != _WEIGHT or bias not in ([], [None], [_BIAS]):
            return None
        others = [own for own, _ in results if own != logits]
        match sorted(others, key=lambda own: is_call(own, "indices")):
            case [weights, ids]:
                route, roles = (
                    route_of(tape, logits, weights, ids),
                    {weights: "weights", ids: "ids"},
                )
            case [scores]:
                route, roles = spread_route_of(tape, logits, scores), {scores: "scores"}
            case _:
                return None
        product = width, bias == [_BIAS], logits in tape.in_fp32
        returned = tuple((roles.get(own, "logits"), is_fp32) for own, is_fp32 in results)
        return (product, astuple(route), returned) if route else None

    @staticmethod
    def run(module: nn.Module, x: Any, facts: Facts) -> Any:
        if (routed := TunedRouter.route(module, x, facts)) is None:
            return None
        logits, weights, ids = routed
        results = []
        for role, is_fp32 in facts[2]:
            dtype = torch.float32 if is_fp32 else x.dtype
            if role == "ids":
                results.append(ids.long())
            elif role == "scores":
                blank = torch.zeros_like(logits, dtype=dtype)
                results.append(blank.scatter_(1, ids.long(), weights.to(dtype)))
            else:
                results.append((logits if role == "logits" else weights).to(dtype))
        return tuple(results)

    @staticmethod
    def route(module: nn.Module, x: Any, facts: Facts) -> tuple[Tensor, Tensor, Tensor] | None:
        """The logits, fp32 weights and int32 ids, or None if its own code must find them."""
        (width, has_bias, is_wide), (spec, *rest), returned = facts
        route = Route(GatingSpec(*spec), *rest)
        weight, bias = attribute(module, "weight"), attribute(module, "bias") if has_bias else None
        # No gradient reaches it. Dynamo would take a buffer itself for a subclass.
        choice = attribute(module, route.bias).detach() if route.bias else None
        tensors = [own for own in (x, weight, bias, choice) if own is not None]
        # Types may differ only if no result has the type of the input or of a weight.
        may_differ = is_wide and all(is_fp32 or role == "ids" for role, is_fp32 in returned)
        if not ((is_alike := suits_kernels(x, weight, bias)) or may_differ):
            return None
        if not all(suits_kernels(own) and own.is_cuda == x.is_cuda for own in tensors):
            return None
        shape = weight.shape
        if (
            len(shape) != 2
            or not (x.ndim == 2 if width is None else x.ndim and width == shape[1])
            or x.shape[-1] != shape[1]
            or (bias is not None and bias.shape != shape[:1])
            or not route.takes(shape[0], choice)
        ):
            return None
        x = x.reshape(-1, shape[1])
        if is_alike:
            logits = gemm(x, weight, bias, out_dtype=torch.float32 if is_wide else None)
        else:
            logits = gemm(x.float(), weight.float(), None if bias is None else bias.float())
        weights, ids = call_gating(topk_gating, logits, choice, route.spec)
        return logits, weights, ids


def call_gating(function: Callable[..., Any], logits: Any, bias: Any, spec: GatingSpec) -> Any:
    """Call `topk_gating`, or its custom op, with a spec's options."""
    return function(
        logits, bias=bias, k=spec.k, renormalize=spec.renormalize, scoring=spec.scoring,
        groups=spec.groups, top_groups=spec.top_groups, scale=spec.scale,
    )  # fmt: skip
