"""Read the formulas of a router's weights and ids as the options of `topk_gating`.

Logits are taken to have two dimensions, so that 1 and -1 both name the experts.
"""

from dataclasses import dataclass, replace
from math import inf
from typing import Any

from tuner.ops.gating.options import LEAST_TOTAL, MOST_GROUPS, GatingSpec
from tuner.patching.formulas import Formula, Tape, is_call, term


@dataclass(frozen=True)
class Route:
    spec: GatingSpec
    bias: str | None  # the name of the tensor
    experts: int | None  # their number, if the code has it

    def takes(self, experts: int, bias: Any) -> bool:
        """Whether `topk_gating` computes it for so many experts, and with this bias."""
        fits = self.experts in (None, experts) and (bias is None or bias.shape == (experts,))
        return fits and self.spec.flaw(experts) is None


def route_of(tape: Tape, logits: Formula, weights: Formula, ids: Formula) -> Route | None:
    match ids:
        case ("indices", ("topk", keys, ("dim", 1 | -1), ("k", int(k))) as best):
            pass
        case _:
            return None
    unmasked = keys[1] if is_call(keys, "masked_fill") else keys
    scores, bias = _unbiased(unmasked)
    weights, scale = _unscaled(weights)
    chosen, least = _unnormalized(weights)
    ranks_logits = keys == logits
    if ranks_logits:
        scoring = _scoring(chosen, term("values", best))
    else:
        forms = [term("gather", scores, dim, ids) for dim in (1, -1)]
        forms += [] if bias else [term("values", best)]
        scoring = _scoring(scores, logits) if chosen in forms else None
    if not scoring or (bias and scores not in tape.in_fp32):  # rounded scores may choose others
        return None
    if least == 0 and (bias or scoring == "sigmoid"):  # only these can sum to nearly nothing
        return None
    renormalize = least is not None or (ranks_logits and scoring == "softmax")
    route = Route(GatingSpec(k, renormalize, scoring, bool(bias), 1, 1, scale), bias, None)
    return route if keys is unmasked else _grouped(route, keys)


def spread_route_of(tape: Tape, logits: Formula, scores: Formula) -> Route | None:
    """The same for a score for every expert, which is zero unless that one is chosen."""
    match scores:
        case ("sigmoid", ("scatter", blank, 1 | -1, ids, chosen)):
            if blank == term("full_like", logits, -inf):
                return route_of(tape, logits, term("sigmoid", chosen), ids)
    return None


def _scoring(scores: Formula, logits: Formula) -> str | None:
    forms = term("sigmoid", logits), term("softmax", logits, 1), term("softmax", logits, -1)
    return scores[0] if scores in forms else None


def _unbiased(keys: Formula) -> tuple[Formula, str | None]:
    match keys:
        case ("add", ("own", bias), scores):
            return scores, bias
    return keys, None


def _unscaled(weights: Formula) -> tuple[Formula, float]:
    match weights:
        case ("mul", inner, int(scale) | float(scale)) if 0 < scale < 2.0**127:
            return inner, float(scale)
    return weights, 1.0


def _unnormalized(weights: Formula) -> tuple[Formula, float | None]:
    """The weights before they are divided by their sum, and what is added to that, if they are."""
    match weights:
        case ("div", chosen, divisor):
            for total in (term("sum", chosen, dim, True) for dim in (1, -1)):
                if divisor in (total, term("add", total, LEAST_TOTAL)):
                    return chosen, 0 if divisor == total else LEAST_TOTAL
    return weights, None


def _grouped(route: Route, masked: Formula) -> Route | None:
    """Add the groups to a route, from keys that are masked outside the best groups."""
    match masked:
        case (
            _, keys, ("invert", ("bool", ("reshape", ("expand", flags, -1, *sizes), -1, experts))),
            fill,
        ):  # fmt: skip
            pass
        case _:
            return None
    match flags, sizes:
        case (
            ("unsqueeze", ("scatter", ("zeros_like", of_groups), 1 | -1, ids, 1), 2 | -1),
            [int(groups), int(size)],
        ) if groups * size == experts:
            pass
        case _:
            return None
    kept = next(
        (n for n in range(1, min(groups, MOST_GROUPS) + 1) if ids in _best(of_groups, n)), 0
    )
    rows = term("reshape", keys, -1, groups, size)
    best = term("values", term("max", rows, -1))
    two = term("sum", term("values", term("topk", rows, 2)), -1)
    if kept == groups and of_groups in (best, two):
        return replace(route, experts=experts)
    # A score of zero is the least, but a biased one may be below it.
    rule, fills = (two, (-inf,)) if route.bias else (best, (-inf, 0))
    if not kept or groups > MOST_GROUPS or of_groups != rule or fill not in fills:
        return None
    return Route(replace(route.spec, groups=groups, top_groups=kept), route.bias, experts)


def _best(scores: Formula, k: int) -> list[Formula]:
    return [term("indices", term("topk", scores, k, dim)) for dim in (1, -1)]
