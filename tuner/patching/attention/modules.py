"""Find the attention modules of a transformers model, and say why one would not reach the kernel.

This only keeps the report true. What is right is decided at each call, from the call's arguments.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tuner.ops.attention.base import MOST_DIM
from tuner.patching.attention.calls import KNOWN_KEYWORDS
from tuner.patching.attention.interface import (
    EAGER,
    EAGER_FUNCTION,
    EAGER_KEYWORDS,
    SDPA,
    Mark,
    tuned_attention,
)
from tuner.patching.conditions import ATTENTION_MARK

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_TENSORS = ("query", "key", "value", "attention_mask")


class Found(NamedTuple):
    name: str
    module: nn.Module
    config: Any  # of the innermost model around it, which makes its masks
    refusal: str | None
    eager_home: str = ""

    def mark(self, is_by_name: bool = False) -> None:
        vars(self.module)[ATTENTION_MARK] = Mark(self.config, is_by_name, self.eager_home)


def attention_modules(model: nn.Module) -> Iterator[Found]:
    owners: dict[str, Any] = {}
    for name, module in model.named_modules():
        around = owners.get(name.rpartition(".")[0])
        owner = owners[name] = module if isinstance(module, PreTrainedModel) else around
        config = getattr(module if owner is None else owner, "config", None)
        if _asks_registry(module) and config is not None:
            home = _eager_home(module, owner)
            refusal = _refusal(module, getattr(module, "config", config), bool(home))
            yield Found(name, module, config, refusal or _mask_refusal(module, owner), home)
        elif around is not None and _has_attention_of_its_own(module):
            yield Found(name, module, config, "it does not call transformers' attention interface")


def _asks_registry(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and _REGISTRY in code.co_names


def _eager_home(module: nn.Module, owner: nn.Module | None) -> str:
    """The file whose eager attention the module must use, since SDPA cannot compute it.

    A model that takes flash attention says all that its attention does in the call's keywords.
    """
    forward = inspect.unwrap(type(module).forward)
    caps = getattr(module, "attn_logit_softcapping", None) is not None
    needs_eager = caps or not getattr(owner, "_supports_sdpa", True)
    is_described = getattr(owner, "_supports_flash_attn", False)
    is_its_own = (
        EAGER_FUNCTION in forward.__code__.co_names and EAGER_FUNCTION in forward.__globals__
    )
    return str(forward.__globals__["__name__"]) * (needs_eager and is_described and is_its_own)


def _has_attention_of_its_own(module: nn.Module) -> bool:
    def is_named(each: nn.Module) -> bool:
        return type(each).__name__.lower().endswith("attention")

    inner = list(module.modules())[1:] if is_named(module) else [module]
    return is_named(module) and not any(is_named(each) or _asks_registry(each) for each in inner)


def _refusal(module: nn.Module, config: Any, needs_eager: bool) -> str | None:
    if ATTENTION_MARK in vars(module):
        return "it is patched already"
    name = getattr(config, "_attn_implementation", None)
    is_eager = needs_eager and name == EAGER
    if name not in (SDPA, "tuner") and not is_eager:
        return f"its attention is {name!r}; only {EAGER if needs_eager else SDPA!r} is replaced"
    if not is_eager and ALL_ATTENTION_FUNCTIONS[SDPA] not in (
        sdpa_attention_forward,
        tuned_attention,
    ):
        return f"another function is registered as {SDPA!r}"
    key_dim = getattr(module, "qk_head_dim", getattr(module, "head_dim", None))
    if isinstance(key_dim, int) and key_dim > MOST_DIM:
        return f"its head size is over {MOST_DIM}"
    forward = _parsed(inspect.unwrap(type(module).forward))
    known = (*_TENSORS, *KNOWN_KEYWORDS, *EAGER_KEYWORDS * is_eager)
    reasons = [_call_refusal(module, forward, call, known) for call in _interface_calls(forward)]
    return reasons[-1] if reasons and all(reasons) else None


def _mask_refusal(module: nn.Module, owner: nn.Module | None) -> str | None:
    """Why the model around a module would never give it a mask that has bounds, or none at all."""
    is_causal = getattr(module, "is_causal", True)
    if not is_causal and getattr(module, "sliding_window", None):
        return "its window is not causal"
    source = "" if owner is None else _source(type(owner).forward)
    if re.search(r"mask = .*finfo", source) and not re.search(r"create_\w+_mask", source):
        return "its model makes an additive mask"
    if not is_causal and re.search(r"\bcat\(\[[^\n]*_mask_mapping", source):
        return "its model joins two masks"
    return None


@cache
def _source(function: Any) -> str:
    return ast.unparse(_parsed(inspect.unwrap(function)))


@cache
def _parsed(function: Any) -> ast.AST:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return ast.parse("")


def _assignments(forward: ast.AST, name: str) -> list[ast.expr]:
    """The values that a local variable is given."""
    return [
        node.value
        for node in ast.walk(forward)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value is not None
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(target))
    ]


@cache
def _interface_calls(forward: ast.AST) -> list[ast.Call]:
    return [
        node
        for node in ast.walk(forward)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        if any(_REGISTRY in ast.unparse(value) for value in _assignments(forward, node.func.id))
    ]


def _call_refusal(
    module: nn.Module, forward: ast.AST, call: ast.Call, known: tuple[str, ...]
) -> str | None:
    given = dict(zip(_TENSORS, call.args[1:], strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    for name, value in given.items():
        if name not in known and not _is_none(module, value):
            return f"its attention takes {name}"
    mask = given.get("attention_mask")
    if isinstance(mask, ast.Name) and _is_made_here(forward, mask.id):
        return "it makes a mask of its own"
    return None


def _is_none(module: nn.Module, value: ast.expr) -> bool:
    match value:
        case ast.Constant(value=None):
            return True
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return getattr(module, name, None) is None
    return False


def _is_made_here(forward: ast.AST, name: str) -> bool:
    """Whether a variable is ever computed, rather than taken from an argument."""
    return any(
        isinstance(node, ast.Call | ast.BinOp)
        for value in _assignments(forward, name)
        for node in ast.walk(value)
    )
