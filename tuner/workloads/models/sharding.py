"""One of several tensor-parallel ranks, which is a model with fewer heads and narrower MLPs."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from tuner.ops import Workload

HEADS, _KV_HEADS = "num_attention_heads", "num_key_value_heads"
_DIMS = ("head_dim", "head_size")


def sharded(fields: Mapping[str, Any], tp: int) -> dict[str, int]:
    """Return the fields that differ in one rank."""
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


def share_of(layer: str, workload: Workload, tp: int) -> Workload:
    """A rank has its share of the head's words. Every other layer is built to size."""
    if layer != "lm_head" or "n" not in workload.shape:
        return workload
    return workload.resized({"n": -(-workload.shape["n"] // tp)})


def follow_plan(whole: Any, rank: Any, tp: int) -> None:
    """Give each linear layer that the model's own plan divides its share of the whole's weight.

    Most have it already, but some classes take the size of a head from the number of heads.
    """
    plan = whole.config.get_text_config().base_model_tp_plan
    whole, rank = whole.get_decoder(), rank.get_decoder()
    for path, before in whole.named_modules():
        style = next((each for name, each in plan.items() if fnmatchcase(path, f"*{name}")), None)
        if style not in ("colwise", "rowwise") or not hasattr(before, "in_features"):
            continue
        (n, k), parent = before.weight.shape, path.rpartition(".")[0]
        heads = {name: v for name, v in vars(whole.get_submodule(parent)).items() if name in _DIMS}
        if (n if style == "colwise" else k) % tp:
            raise ValueError(f"--tp {tp} does not divide its layer {path}, which is {n}x{k}")
        n, k = (max(n // tp, 0, *heads.values()), k) if style == "colwise" else (n, k // tp)
        if rank.get_submodule(path).weight.shape != (n, k):
            vars(rank.get_submodule(parent)).update(heads)
            layer = type(before)(k, n, before.bias is not None, "meta", before.weight.dtype)
            rank.set_submodule(path, layer)
