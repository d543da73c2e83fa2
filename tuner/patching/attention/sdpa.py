"""`tuner.attention` behind transformers' "sdpa", for the attention modules that carry a mark.

Models branch on the name of their attention, and share their configs, so the name stays. What is
registered under it hands every other module's call, untouched, to transformers' own function.
"""

import inspect
import math
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tuner.api.operators import attention
from tuner.ops.attention.op import MOST_DIM
from tuner.ops.core import torch_internals
from tuner.patching.attention.masks import Bounds, bounds_of, bounds_of_all, with_bounds
from tuner.patching.conditions import ATTENTION_MARK, suits_kernels

if "q_offset" not in inspect.signature(sdpa_mask).parameters:
    raise ImportError("this transformers makes its masks another way")

SDPA = "sdpa"
# The keywords that are honoured here, and those that mean nothing to SDPA: its mask has their
# effect, or they are for other parts of the model. Any other that is not None goes to SDPA.
KNOWN_KEYWORDS = frozenset((
    "scaling", "dropout", "is_causal",
    "sliding_window", "position_ids", "cache_position", "use_cache", "deterministic",
    "output_attentions", "output_hidden_states", "output_router_logits", "return_dict",
    "logits_to_keep", "labels", "num_items_in_batch",
))  # fmt: skip

_TORCH_SDPA = torch_internals.functional.scaled_dot_product_attention
_MARKS: dict[int, set[int]] = {}  # the ids of the live marks, by the id of their config


class Mark:
    """An attribute that sends a module's attention to the kernel, as it does a copy's.

    Masks are made from a config alone, so they get bounds for as long as a mark holds that config.
    """

    def __init__(self, config: Any, is_by_name: bool = False) -> None:
        self.config, self.is_by_name = config, is_by_name
        _MARKS.setdefault(id(config), set()).add(id(self))
        if AttentionInterface._global_mapping[SDPA] is sdpa_attention_forward:
            AttentionInterface.register(SDPA, tuned_attention)
        if AttentionMaskInterface._global_mapping[SDPA] is sdpa_mask:
            AttentionMaskInterface.register(SDPA, tuned_mask)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.config, self.is_by_name)

    def __del__(self, marks: dict[int, set[int]] = _MARKS) -> None:  # globals may be gone at exit
        others = marks.get(id(self.config), set())
        others.discard(id(self))
        if not others:
            marks.pop(id(self.config), None)


def tuned_mask(*args: Any, **given: Any) -> Tensor | None:
    """SDPA's own mask. It is made once for each forward pass and kind of layer."""
    mask: Tensor | None = sdpa_mask(*args, **given)
    if mask is None or args or given.get("config") is None or id(given["config"]) not in _MARKS:
        return mask
    return with_bounds(mask, given)


def tuned_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **given: Any,
) -> Any:
    """Tensors are [batch, heads, seq, dim], but the result is [batch, seq, heads, dim]."""
    form = None
    if (
        hasattr(module, ATTENTION_MARK)
        and not args
        and _takes_keywords(given)
        and _takes_tensors(module, query, key, value)
    ):
        form = _form(module, query, key, attention_mask, given)
    if form is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **given)
    causal, (starts, lens, window, used) = form
    if used is not None and used != key.shape[2]:
        key, value = key[:, :, :used], value[:, :, :used]
    batch, heads, queries, dim = query.shape
    out = query.new_empty(batch, queries, heads, dim)
    attention(
        query, key, value, causal=causal, scale=given.get("scaling"), kv_starts=starts,
        kv_lens=lens, window=window, out=out.transpose(1, 2),
    )  # fmt: skip
    return out, None


def _takes_keywords(given: dict[str, Any]) -> bool:
    for name, value in given.items():
        if value is not None and name not in KNOWN_KEYWORDS:
            return False
    scale = given.get("scaling")
    return (
        not given.get("dropout")
        and not given.get("output_attentions")  # SDPA says that it has none
        and (scale is None or (isinstance(scale, (int, float)) and 0 < scale < math.inf))
    )


def _takes_tensors(module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> bool:
    if nn.functional.scaled_dot_product_attention is not _TORCH_SDPA:
        return False
    if not suits_kernels(query, key, value) or query.ndim != 4 or key.ndim != 4:
        return False
    (batch, heads, queries, dim), shape = query.shape, key.shape
    return bool(
        shape == value.shape
        and shape[0] == batch
        and shape[1] * getattr(module, "num_key_value_groups", 1) == heads
        and 0 < shape[3] == dim <= MOST_DIM
        and queries > 0
        and shape[2] > 0
    )


def _form(
    module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, given: dict[str, Any]
) -> tuple[bool, Bounds] | None:
    """Whether the call is causal, and its bounds. None if those cannot say what SDPA would do."""
    batch, _, queries, _ = query.shape
    if mask is not None:
        bounds = bounds_of(mask)
        if bounds is None or mask.shape != (batch, 1, queries, key.shape[2]):
            return None
        return True, bounds
    asked = given.get("is_causal")
    if not (getattr(module, "is_causal", True) if asked is None else asked):
        return False, Bounds()
    if queries == 1:
        return True, bounds_of_all(key, given.get("sliding_window"))
    # As in SDPA, the first query is at the first key: a static cache's later slots are empty.
    return (True, Bounds(used=queries)) if queries <= key.shape[2] else None
