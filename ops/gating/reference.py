"""Top-k gating in torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner.ops.gating.options import LEAST_TOTAL, GatingSpec

if TYPE_CHECKING:
    from torch import Tensor

LARGEST = 3.4028234663852886e38  # fp32's; logits are cut to this size, and NaN counts as least


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(-LARGEST, LARGEST, -LARGEST)


def _ranked(values: Tensor) -> Tensor:
    """Only a stable sort breaks ties by index."""
    return values.argsort(dim=-1, descending=True, stable=True)


def _scores(logits: Tensor, spec: GatingSpec) -> Tensor:
    return _finite(logits).softmax(-1) if spec.scoring == "softmax" else _finite(logits).sigmoid()


def preferences(logits: Tensor, bias: Tensor | None, spec: GatingSpec) -> tuple[Tensor, Tensor]:
    """What the experts and the groups are ranked by. Without a bias, the logits order exactly."""
    keys = _finite(logits if bias is None else _scores(logits, spec) + bias)
    grouped = keys.unflatten(-1, (spec.groups, -1))
    if spec.groups == 1:
        return keys, grouped[..., 0]
    of_groups = grouped.amax(-1) if bias is None else _finite(grouped.topk(2).values.sum(-1))
    is_kept = _ranked(of_groups).argsort()[..., None] < spec.top_groups
    return grouped.where(is_kept, -float("inf")).flatten(-2), of_groups


def weights_of(logits: Tensor, ids: Tensor, spec: GatingSpec) -> Tensor:
    if spec.renormalize and spec.scoring == "softmax" and not spec.bias:
        weights = _finite(logits).gather(-1, ids).softmax(-1)
    else:
        weights = _scores(logits, spec).gather(-1, ids)
        weights = weights / (weights.sum(-1, True) + LEAST_TOTAL) if spec.renormalize else weights
    return weights if spec.scale == 1 else weights * spec.scale


def gated(logits: Tensor, bias: Tensor | None, spec: GatingSpec) -> tuple[Tensor, Tensor]:
    """Return weights in the logits' type, and ids."""
    ids = _ranked(preferences(logits, bias, spec)[0])[..., : spec.k]
    return weights_of(logits, ids, spec), ids.int()
