"""One of several tensor-parallel ranks, which is a model with fewer heads and narrower MLPs."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

HEADS, _KV_HEADS = "num_attention_heads", "num_key_value_heads"


def sharded(fields: Mapping[str, Any], tp: int) -> dict[str, int]:
    """Return the fields that differ in one rank. The vocabulary is shared out by the listing."""
    own = {"head_dim": fields.get("head_dim") or fields["hidden_size"] // fields[HEADS]}
    for name in dict.fromkeys((HEADS, _KV_HEADS, *fields)):
        size = fields.get(name)
        if type(size) is not int or size < 1:
            continue
        if name.endswith("key_value_heads") and tp % size == 0:
            own[name] = 1  # with more ranks than key heads, each rank has a copy of one
        elif name == HEADS or name.endswith(("key_value_heads", "intermediate_size")):
            if size % tp:
                raise ValueError(f"{name} is {size}, which --tp {tp} does not divide")
            own[name] = size // tp
    return own


def check_sharded(whole: Any, rank: Any, tp: int) -> None:
    """Raise unless each layer whose inputs the model's own plan divides has its share of them."""
    plan = whole.config.get_text_config().base_model_tp_plan
    patterns = [f"*{pattern}" for pattern, style in plan.items() if "rowwise" in style]
    modules = whole.get_decoder().named_modules(), rank.get_decoder().modules()
    for (path, before), after in zip(*modules, strict=True):
        is_divided = hasattr(before, "in_features") and any(fnmatchcase(path, p) for p in patterns)
        if is_divided and after.in_features * tp != before.in_features:
            raise ValueError(f"--tp cannot divide its layer {path}")
