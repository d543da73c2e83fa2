"""`tuner.attention` behind transformers' attention interface, under the name "tuner".

The masks are SDPA's own, so whatever a model does with one still works. Where a mask is no more
than bounds on each sequence's keys, it carries those as an attribute. A model that changes a mask
makes a new tensor without them, which then goes to SDPA.
"""

from __future__ import annotations

import inspect
import math
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tuner.ops.attention import MOST_DIM
from tuner.patching.layers import suits_kernels
from tuner.runtime.functions import attention

if "q_offset" not in inspect.signature(masking_utils.sdpa_mask).parameters:
    raise ImportError("this transformers makes its masks another way")

NAME, REPLACED = "tuner", "sdpa"
_BEYOND_SDPA = ("softcap", "s_aux")  # capped scores and sinks, which only a model's own code has
_BEYOND_KERNELS = ("position_bias", "head_mask", "cache")


def refusal(model: PreTrainedModel) -> str | None:
    """Why a model's attention is left as it is."""
    config = model.config
    if not model._supports_attention_backend:
        return "its attention does not go through transformers' interface alone"
    if getattr(config, "attn_logit_softcapping", None) is not None:
        return "its attention caps the scores"
    if config._attn_implementation == NAME:
        return "it is patched already"
    if config._attn_implementation != REPLACED:
        return f"its attention is {config._attn_implementation!r}; only {REPLACED!r} is replaced"
    return None


def tuned_mask(**given: Any) -> Tensor | None:
    """Once for each forward pass and kind of layer."""
    queries, keys, window = given["q_length"], given["kv_length"], given.get("local_size")
    if queries == 1:  # decoding is tuned with bounds, whether a batch needs them or not
        given["allow_is_causal_skip"] = False
    elif _needs_no_mask(given):
        return None
    mask: Tensor | None = masking_utils.sdpa_mask(**given)
    if mask is None:
        return None
    end = given.get("q_offset", 0) - given.get("kv_offset", 0) + queries
    positions = torch.arange(keys, device=mask.device)
    lens = mask.new_zeros(len(mask), dtype=torch.int32) + end
    if _can_read(mask):
        starts = mask[:, 0].any(1).to(torch.uint8).argmax(1)
        last = lens[:, None] - queries + torch.arange(queries, device=mask.device)
        implied = (positions >= starts[:, None, None]) & (positions <= last[..., None])
        if window:
            implied &= positions > last[..., None] - window
        if not 0 < (end := int(end)) <= keys or not torch.equal(mask[:, 0], implied):
            return mask
    elif given.get("attention_mask") is None and _is_causal(given.get("mask_function"), window):
        starts = torch.zeros_like(lens)
    else:
        return mask
    # A prefill reads only the slots that are filled. Decoding keeps its shape, for graphs.
    used = end if queries > 1 and not isinstance(end, Tensor) else None
    mask = mask.contiguous()  # or `generate` would copy it
    mask.tuner_bounds = starts.int(), lens.int(), window, used  # type: ignore[attr-defined]
    return mask


def _needs_no_mask(given: dict[str, Any]) -> bool:
    """Some transformers make one only under capture, where the call would then be a miss."""
    return (
        not torch.compiler.is_compiling()
        and given.get("allow_is_causal_skip", True)
        and given.get("attention_mask") is None
        and given["q_length"] == given["kv_length"] < (given.get("local_size") or math.inf)
    )


def _can_read(mask: Tensor) -> bool:
    if torch.compiler.is_compiling() or type(mask) is not Tensor or mask.is_meta:
        return False
    return not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_causal(function: Any, window: int | None) -> bool:
    """Whether a mask's function is transformers' own causal one, with any window."""
    if not window:
        return function is masking_utils.causal_mask_function
    if torch.compiler.is_compiling():  # it cannot look into a closure
        return False
    return _same_function(function, masking_utils.sliding_window_causal_mask_function(window))


def _same_function(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_function, one, other))
    if not (hasattr(one, "__code__") and hasattr(other, "__code__")):
        return type(one) is type(other) is int and one == other
    held = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (one, other))
    return one.__code__ is other.__code__ and _same_function(*held)


def tuned_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **given: Any,
) -> Any:
    """Tensors are [batch, heads, seq, dim], but the result is [batch, seq, heads, dim]."""
    if any(given.get(name) is not None for name in _BEYOND_SDPA):
        return _eager(module, query, key, value, attention_mask, given)
    batch, heads, queries, dim = query.shape
    causal, bounds = True, None
    if attention_mask is None:
        # As in SDPA, the first query is at the first key: a static cache's later slots are empty.
        causal = _is_causal_without_mask(module, queries, given)
        if not causal or queries <= key.shape[2]:
            bounds = None, None, None, queries if causal else None
    elif attention_mask.shape == (batch, 1, queries, key.shape[2]):
        bounds = getattr(attention_mask, "tuner_bounds", None)
    if (
        bounds is None
        or given.get("dropout")
        or any(given.get(name) is not None for name in _BEYOND_KERNELS)
        or not suits_kernels(query, key, value)
        or (key.shape[0], value.shape[-1]) != (batch, dim)
        or dim > MOST_DIM
        or (query.requires_grad and torch.is_grad_enabled())
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)
    starts, lens, window, used = bounds
    if used is not None:
        key, value = key[:, :, :used], value[:, :, :used]
    out = query.new_empty(batch, queries, heads, dim)
    attention(
        query, key, value, causal=causal, scale=given.get("scaling"), kv_starts=starts,
        kv_lens=lens, window=window, out=out.transpose(1, 2),
    )  # fmt: skip
    return out, None


def _is_causal_without_mask(module: nn.Module, queries: int, given: dict[str, Any]) -> bool:
    asked = given.get("is_causal")
    return bool(queries > 1 and (getattr(module, "is_causal", True) if asked is None else asked))


def _eager(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    given: dict[str, Any],
) -> Any:
    """The model's own function, which adds its mask to the scores."""
    if mask is None and _is_causal_without_mask(module, query.shape[2], given):
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    own = sys.modules[type(module).__module__].eager_attention_forward
    return own(module, query, key, value, mask, **given)


AttentionInterface.register(NAME, tuned_attention)
AttentionMaskInterface.register(NAME, tuned_mask)
