"""The linear layers of any other model that transformers has, from its modules on `meta`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from tuner.workloads.models.architectures import FAMILIES, Architecture, Linear
from tuner.workloads.models.configs import Config

_FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


def architecture(config: Config, tp: int) -> Architecture:
    if tp > 1:
        raise ValueError(f"--tp knows only these model types: {', '.join(FAMILIES)}")
    resolved = config.resolved(f"the layers of model_type {config.model_type!r}")
    import torch
    from transformers import AutoModel, AutoModelForCausalLM

    kind = (
        AutoModelForCausalLM if type(resolved) in AutoModelForCausalLM._model_mapping else AutoModel
    )
    try:
        with torch.device("meta"):
            model = kind.from_config(resolved, trust_remote_code=False)
    except Exception as error:  # whatever the class raises
        raise ValueError(f"{config.name}: transformers cannot build it: {error}") from None
    paths: dict[tuple[str, int, int, bool, Fraction], list[str]] = defaultdict(list)
    for path, module in model.named_modules():
        for layer in _layers(path, module, getattr(resolved, "num_experts_per_tok", None)):
            paths[layer.name, layer.n, layer.k, layer.bias, layer.share] += layer.paths
    return Architecture(1, [Linear(*key[:4], tuple(own), key[4]) for key, own in paths.items()])


def _layers(path: str, module: Any, chosen: int | None) -> Iterator[Linear]:
    """Yield a module's own linear layers, and the fused forms of its children."""
    from torch import nn

    name, own = _short(path), dict(module.named_parameters(recurse=False))
    biased = "bias" in own
    n, k = own["weight"].shape if "weight" in own and own["weight"].dim() == 2 else (0, 0)
    if isinstance(module, nn.Linear):
        yield Linear(name, n, k, biased, (path,))
    elif type(module).__name__ == "Conv1D":
        yield Linear(name, k, n, biased, (path,))
    elif n and re.search("Router|Gate$", type(module).__name__):
        yield Linear("router", n, k, biased, ())
    elif chosen and own.keys() >= {"gate_up_proj", "down_proj"} and own["down_proj"].dim() == 3:
        (count, *fused), (_, *down) = own["gate_up_proj"].shape, own["down_proj"].shape
        order = 1 if fused == [2 * down[1], down[0]] else -1  # some keep them as [K, N]
        for name, (n, k) in (("gate_up", fused[::order]), ("down", down[::order])):
            biased = f"{name}_proj_bias" in own
            module_path = f"{path}.0.{name.removesuffix('_up')}_proj"
            yield Linear(name, n, k, biased, (module_path,), Fraction(chosen, count))
    children = {
        _short(key): child for key, child in module.named_children() if isinstance(child, nn.Linear)
    }
    for name, names in _FUSED.items():
        parts = [children[each] for each in names if each in children]
        if len(parts) == len(names) and len({part.in_features for part in parts}) == 1:
            n, biased = sum(p.out_features for p in parts), any(p.bias is not None for p in parts)
            yield Linear(name, n, parts[0].in_features, biased, (f"{path}.{names[0]}_proj",))


def _short(path: str) -> str:
    return path.rpartition(".")[2].removesuffix("_proj")
