"""Let a transformers model be asked for the attention implementation "tuner".

Models branch on the name in their config, and take any that they do not know for flash attention's
kind. So the name never gets there: the model takes its default, and its attention is patched.
"""

from functools import wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tuner.patching.attention.interface import PAGED_EAGER, SDPA, tuned_attention, tuned_mask
from tuner.patching.attention.modules import attention_modules
from tuner.patching.conditions import ATTENTION_MARK

NAME = "tuner"
_ASKED = "_asked_for_tuner"  # on a model, from when the name is resolved until its layers exist

_resolve = PreTrainedModel.get_correct_attn_implementation
_post_init = PreTrainedModel.post_init
_set = PreTrainedModel.set_attn_implementation


@wraps(_resolve)
def _resolve_name(self: Any, requested_attention: str | None, is_init_check: bool = False) -> Any:
    if requested_attention != NAME:
        return _resolve(self, requested_attention, is_init_check)
    if is_init_check:
        vars(self)[_ASKED] = True
    else:
        _mark_attention(self)
    caps_scores = getattr(self.config, "attn_logit_softcapping", None) is not None
    return _resolve(self, "eager" if caps_scores else None, is_init_check)  # SDPA cannot cap them


@wraps(_post_init)
def _post_init_and_mark(self: Any) -> None:
    _post_init(self)
    if vars(self).pop(_ASKED, False):
        _mark_attention(self)


@wraps(_set)
def _unmark_and_set(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    # Continuous batching switches an eager model to its own name, and then back.
    is_batching = PAGED_EAGER in (attn_implementation, self.config._attn_implementation)
    if isinstance(attn_implementation, str) and not is_batching:
        for module in self.modules():
            if ATTENTION_MARK in vars(module) and vars(module)[ATTENTION_MARK].is_by_name:
                del vars(module)[ATTENTION_MARK]
    _set(self, attn_implementation, *args, **kwargs)


def _mark_attention(model: Any) -> None:
    """There is no report to keep true, and each call finds out whether the kernel suits it."""
    for found in attention_modules(model):
        if ATTENTION_MARK not in vars(found.module):
            found.mark(is_by_name=True)


def _mask_and_rename(*args: Any, **given: Any) -> Any:
    """Correct a config that was given the name directly, before any layer can branch on it."""
    if given.get("config") is not None:
        given["config"]._attn_implementation_internal = SDPA
    return tuned_mask(*args, **given)


PreTrainedModel.get_correct_attn_implementation = _resolve_name
PreTrainedModel.post_init = _post_init_and_mark
PreTrainedModel.set_attn_implementation = _unmark_and_set
AttentionInterface.register(NAME, tuned_attention)
AttentionMaskInterface.register(NAME, _mask_and_rename)
