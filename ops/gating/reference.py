"""Top-k gating in torch, and its limits."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

MOST_EXPERTS, MOST_CHOSEN = 1024, 32
LARGEST = 3.4028234663852886e38  # fp32's; logits are cut to this size, and NaN counts as least


def gated(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Return weights in the logits' type, and ids. Only a stable sort breaks ties by index."""
    finite = logits.nan_to_num(-LARGEST, LARGEST, -LARGEST)
    ids = finite.argsort(dim=-1, descending=True, stable=True)[..., :k]
    if renormalize:
        return finite.gather(-1, ids).softmax(-1), ids.int()
    return finite.softmax(-1).gather(-1, ids), ids.int()
