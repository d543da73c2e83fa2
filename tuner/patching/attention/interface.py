"""Our attention behind transformers' own names, for the attention modules that carry a mark.

Models branch on the name of their attention, and share their configs, so the name stays. What is
registered under it hands every other module's call, untouched, to transformers' own function.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.eager_paged import eager_paged_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from tuner.ops.core import torch_internals
from tuner.patching.attention.batching import put_off_gathers
from tuner.patching.attention.calls import attended
from tuner.patching.attention.masks import with_bounds
from tuner.patching.conditions import ATTENTION_MARK

if "q_offset" not in inspect.signature(sdpa_mask).parameters:
    raise ImportError("this transformers makes its masks another way")

SDPA, EAGER, PAGED_EAGER = "sdpa", "eager", "paged|eager"
EAGER_FUNCTION = "eager_attention_forward"  # each model's file has its own, which is in no registry
EAGER_KEYWORDS = ("softcap", "s_aux")

_TORCH_SDPA = torch_internals.functional.scaled_dot_product_attention
_MARKS: dict[int, set[int]] = {}  # the ids of the live marks, by the id of their config


class Mark:
    """An attribute that sends a module's attention to the kernel, as it does a copy's.

    Masks are made from a config alone, so they get bounds for as long as a mark holds that config.
    `eager_home` names the model's file, if its eager attention is to be replaced too.
    """

    def __init__(self, config: Any, is_by_name: bool = False, eager_home: str = "") -> None:
        self.config, self.is_by_name, self.eager_home = config, is_by_name, eager_home
        _MARKS.setdefault(id(config), set()).add(id(self))
        _register(AttentionInterface, SDPA, sdpa_attention_forward, tuned_attention)
        _register(AttentionMaskInterface, SDPA, sdpa_mask, tuned_mask)
        put_off_gathers(_MARKS)
        if eager_home:
            _register(AttentionInterface, PAGED_EAGER, eager_paged_attention_forward, _paged_eager)
            _register(AttentionMaskInterface, EAGER, eager_mask, _tuned_eager_mask)
            names = vars(import_module(eager_home))
            if names[EAGER_FUNCTION].__module__ == eager_home:
                names[EAGER_FUNCTION] = _before_eager(names[EAGER_FUNCTION])

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self.config, self.is_by_name, self.eager_home)

    def __del__(self, marks: dict[int, set[int]] = _MARKS) -> None:  # globals may be gone at exit
        others = marks.get(id(self.config), set())
        others.discard(id(self))
        if not others:
            marks.pop(id(self.config), None)


def _register(interface: Any, name: str, stock: object, ours: object) -> None:
    if interface._global_mapping.get(name) is stock:
        interface.register(name, ours)


def tuned_mask(*args: Any, **given: Any) -> Tensor | None:
    """SDPA's own mask. It is made once for each forward pass and kind of layer."""
    return _bounded(sdpa_mask(*args, **given), args, given)


def _tuned_eager_mask(*args: Any, **given: Any) -> Tensor | None:
    return _bounded(eager_mask(*args, **given), args, given)


def _bounded(mask: Tensor | None, args: tuple[Any, ...], given: dict[str, Any]) -> Tensor | None:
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
    is_torchs = nn.functional.scaled_dot_product_attention is _TORCH_SDPA
    if hasattr(module, ATTENTION_MARK) and is_torchs and not args:
        out = attended(module, (query, key, value), attention_mask, given)
        if out is not None:
            return out, None
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **given)


def _before_eager(stock: Callable[..., Any], caps: bool = True) -> Callable[..., Any]:
    def eager(module: nn.Module, *args: Any, **given: Any) -> Any:
        if len(args) == 4 and _wants_no_weights(module) and (caps or not given.get("softcap")):
            others = {name: own for name, own in given.items() if name not in EAGER_KEYWORDS}
            others["is_causal"] = False  # only its mask makes it so
            out = attended(module, args[:3], args[3], others, *map(given.get, EAGER_KEYWORDS))
            if out is not None:
                return out, None
        return stock(module, *args, **given)

    return eager


_paged_eager = _before_eager(eager_paged_attention_forward, caps=False)  # it ignores a cap


def _wants_no_weights(module: nn.Module) -> bool:
    """Eager attention also returns its weights, which the config or a user's hook may ask for."""
    mark = getattr(module, ATTENTION_MARK, None)
    if mark is None or not mark.eager_home or getattr(mark.config, "output_attentions", False):
        return False
    homes = (getattr(hook, "__module__", "") for hook in module._forward_hooks.values())
    return all(home.startswith(("transformers.", "tuner.")) for home in homes)
