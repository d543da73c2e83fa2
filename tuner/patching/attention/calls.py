"""From a call of transformers' attention interface to one of ours, where that gives the same."""

import math
from typing import Any

from torch import Tensor, nn

from tuner.api.operators import attention
from tuner.ops.attention.base import MOST_DIM
from tuner.patching.attention.batching import gathered, outline
from tuner.patching.attention.masks import Bounds, batch_bounds, bounds_of, bounds_of_all
from tuner.patching.attention.ragged import attend_ragged
from tuner.patching.conditions import suits_kernels

# The keywords that are honoured here, and those that mean nothing to the function that is replaced:
# its mask has their effect, or they are for other parts of the model. It gets any other.
KNOWN_KEYWORDS = frozenset((
    "scaling", "dropout", "is_causal",
    "sliding_window", "position_ids", "cache_position", "use_cache", "deterministic",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict",
    "logits_to_keep", "labels", "num_items_in_batch",
    "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k",
    "read_index", "write_index", "logits_indices", "logits_processor_args",
))  # fmt: skip


def attended(
    module: nn.Module,
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    given: dict[str, Any],
    softcap: Any = None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Tensors are [batch, heads, seq, dim], but the result is [batch, seq, heads, dim]."""
    query, key, value = tensors[0], outline(tensors[1]), outline(tensors[2])
    if not (_takes_keywords(given) and _takes_tensors(module, query, key, value, sinks)):
        return None
    form = _form(module, query, key, mask, given) if _is_positive(softcap) else None
    if form is None:
        return None
    causal, (starts, lens, window, used, key_mask, ragged) = form
    variant = {"scale": given.get("scaling"), "window": window, "softcap": softcap, "sinks": sinks}
    if ragged is not None:
        return attend_ragged(query, *tensors[1:], ragged, **variant)
    key, value = map(gathered, tensors[1:])
    if used is not None and used != key.shape[2]:
        key, value = key[:, :, :used], value[:, :, :used]
    batch, heads, queries, _ = query.shape
    out = query.new_empty(batch, queries, heads, value.shape[3])
    attention(
        query, key, value, causal=causal, kv_starts=starts, kv_lens=lens, key_mask=key_mask,
        out=out.transpose(1, 2), **variant,
    )  # fmt: skip
    return out


def _is_positive(number: Any) -> bool:
    """Or left out."""
    return number is None or (isinstance(number, (int, float)) and 0 < number < math.inf)


def _takes_keywords(given: dict[str, Any]) -> bool:
    for name, value in given.items():
        if value is not None and name not in KNOWN_KEYWORDS:
            return False
    is_plain = not given.get("dropout") and not given.get("output_attentions")
    return is_plain and _is_positive(given.get("scaling"))


def _takes_tensors(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> bool:
    if not suits_kernels(query, key, value, sinks):
        return False
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        return False
    (batch, heads, queries, dim), shape = query.shape, key.shape
    return bool(
        shape[:3] == value.shape[:3]
        and shape[0] == batch
        and shape[1] * getattr(module, "num_key_value_groups", 1) == heads
        and 0 < shape[3] == dim <= MOST_DIM
        and 0 < value.shape[3] <= MOST_DIM
        and (sinks is None or sinks.shape == (heads,))
        and queries > 0
        and shape[2] > 0
    )


def _form(
    module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, given: dict[str, Any]
) -> tuple[bool, Bounds] | None:
    """Whether the call is causal, and its bounds. None if those cannot say what SDPA would do."""
    batch, _, queries, _ = query.shape
    if mask is not None:
        if mask.shape != (batch, 1, queries, key.shape[2]):
            return None
        bounds = bounds_of(mask) or batch_bounds(mask, given)
        return None if bounds is None else (True, bounds)
    asked = given.get("is_causal")
    if not (getattr(module, "is_causal", True) if asked is None else asked):
        return False, Bounds()
    if queries == 1:
        return True, bounds_of_all(key, given.get("sliding_window"))
    # As in SDPA, the first query is at the first key: a static cache's later slots are empty.
    return (True, Bounds(used=queries)) if queries <= key.shape[2] else None
