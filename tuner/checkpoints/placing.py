"""Load a checkpoint on the meta device first: that shows what is amiss, and where layers go."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging as transformers_logging

from tuner.checkpoints.checkpoint import Checkpoint
from tuner.checkpoints.classes import refusing
from tuner.checkpoints.experts import has_experts, join_experts
from tuner.patching.conversion import obstacles
from tuner.patching.stock_experts import StockExperts, stock_experts

_MOST_NAMED = 3
_JOINED = "transformers joins or splits it"


def stock_model(kind: Any, config: Any, tensors: Mapping[str, Tensor], **options: Any) -> Any:
    """Let transformers rename, join and tie the tensors. It must fetch no kernels from the hub."""
    with _quiet():
        return kind.from_pretrained(
            None, config=config, state_dict=dict(tensors), use_kernels=False, **options
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Its report and its progress would be those of the stand-ins."""
    logger, has_bars = (
        logging.getLogger("transformers"),
        transformers_logging.is_progress_bar_enabled(),
    )
    level = logger.level
    logger.setLevel(logging.ERROR)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        logger.setLevel(level)
        if has_bars:
            transformers_logging.enable_progress_bar()


def adapt_experts(kind: Any, config: Any, found: Checkpoint) -> None:
    """Give packed experts the names and the shapes of the model's own, if it has them joined."""
    if not has_experts(found):
        return
    with refusing(), _quiet(), torch.device("meta"):
        modules = dict(kind(copy.deepcopy(config)).named_modules())
    for path, own in stock_experts(modules):
        if isinstance(own, str):
            if all(layer.is_optional for layer in found.packed.values()):
                return
            raise ValueError(f"{path} cannot take packed experts: {own}")
        join_experts(found)
        for name, layer in found.packed.items():
            if own.transposed and layer.shape[2:]:
                count, n, k = layer.shape
                found.packed[name] = replace(layer, shape=(count, k, n))
        return


def places(kind: Any, config: Any, found: Checkpoint, dtype: torch.dtype) -> dict[str, list[str]]:
    """Return the modules that are to hold each packed weight. Raise if the tensors do not fit."""
    stand_ins = {
        name: torch.empty(layer.shape, dtype=dtype, device="meta")
        for name, layer in found.packed.items()
    }
    tensors = {name: tensor.to("meta") for name, tensor in found.plain.items()} | stand_ins
    options = {"ignore_mismatched_sizes": True, "output_loading_info": True}
    with refusing():
        model, info = stock_model(kind, config, tensors, dtype=dtype, device_map="meta", **options)
    _check_report(model, info, found)
    modules = dict(model.named_modules())
    experts = {path: own for path, own in stock_experts(modules) if isinstance(own, StockExperts)}
    reasons = dict(obstacles(modules)) | dict.fromkeys(experts)
    weights = [(path, own._parameters.get("weight")) for path, own in modules.items()]
    weights += [(path, w) for path, own in experts.items() for w in own.parameters]
    holders = _holders(weights, stand_ins)
    unused, placed = model._keys_to_ignore_on_load_unexpected or (), {}
    for name, layer in found.packed.items():
        if name in info["unexpected_keys"] or any(re.search(own, name) for own in unused):
            continue
        if layer.flaw:
            raise ValueError(layer.flaw)
        paths = holders.get(name, [])
        flaws = [reasons.get(path, "it is no linear layer") for path in paths if not layer.embeds]
        if flaw := next(filter(None, flaws), None) if paths else _JOINED:
            if not layer.is_optional:
                raise ValueError(f"{layer.tensor} cannot stay packed: {flaw}")
        else:
            placed[name] = paths
    counts = Counter(path for paths in placed.values() for path in paths)
    if path := next((path for path in experts if counts[path] == 1), None):
        raise ValueError(f"only one of the two weights of {path} is packed")
    return placed


def _holders(weights: list[tuple[str, Any]], tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    """Each tensor that has become a weight as it is, with the modules that have it."""
    storages = {name: tensor.untyped_storage() for name, tensor in tensors.items()}
    names = {id(storage): name for name, storage in storages.items()}
    holders: dict[str, list[str]] = {}
    for path, w in weights:
        name = None if w is None else names.get(id(w.untyped_storage()))
        if w is not None and name and (w.shape, w.is_contiguous()) == (tensors[name].shape, True):
            holders.setdefault(name, []).append(path)
    return holders


def _check_report(model: Any, info: Mapping[str, Any], found: Checkpoint) -> None:
    if wrong := sorted(info["mismatched_keys"]):
        name, given, needed = wrong[0]
        about = f"{found.packed[name].tensor} stands for" if name in found.packed else f"{name} is"
        raise ValueError(f"the tensor {about} {[*given]}, and the config needs {[*needed]}")
    if missing := sorted(info["missing_keys"]):
        more = f", and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
        raise ValueError(f"it lacks the tensors {', '.join(missing[:_MOST_NAMED])}{more}")
    if all(layer.is_optional for layer in found.packed.values()):
        return
    # A quantiser may have moved a part of a layer's scale into a tensor that we do not know.
    used = found.packed.keys() - {*info["unexpected_keys"]}
    paths = {*dict(model.named_modules()), *(name.removesuffix(".weight") for name in used)}
    for name in sorted(info["unexpected_keys"]):
        path, _, last = name.rpartition(".")
        is_idle = last == "bias" and name in found.plain and not found.plain[name].any()
        if path in paths and not is_idle:
            raise ValueError(f"the tensor {name} is no part of its scheme, or of the model")
