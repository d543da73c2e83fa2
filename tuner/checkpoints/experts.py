"""A checkpoint has a layer for each expert, where a model has one weight for all of them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.checkpoints.checkpoint import Checkpoint, PackedLayer
from tuner.checkpoints.layouts import Packed
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.experts import ExpertsWeight
from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.patching.stock_experts import StockExperts

_EXPERT = re.compile(r"(.*\bexperts)\.([0-9]+)\.((?:gate|up|down)_proj|w[123])\.weight")
_MIXTRALS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def has_experts(found: Checkpoint) -> bool:
    return any(_EXPERT.fullmatch(name) or own.shape[2:] for name, own in found.packed.items())


def join_experts(found: Checkpoint) -> None:
    """Put a weight of all experts in the place of their packed layers. Nothing is read."""
    modules = defaultdict[str, dict[tuple[int, str], str]](dict)
    for name in (*found.plain, *found.packed):
        if match := _EXPERT.fullmatch(name):
            modules[match[1]][int(match[2]), _MIXTRALS.get(match[3], match[3])] = name
    for path, names in modules.items():
        layers = {key: found.packed[name] for key, name in names.items() if name in found.packed}
        if flaw := _flaw(path, names, layers):
            if not all(own.is_optional for own in layers.values()):
                raise ValueError(f"{next(iter(layers.values())).tensor} cannot stay packed: {flaw}")
            continue
        count = 1 + max(layers)[0]
        first = ("gate_proj", "up_proj") if (0, "gate_proj") in layers else ("up_proj",)
        wholes = {"gate_up_proj" if first[1:] else "up_proj": first, "down_proj": ("down_proj",)}
        for whole, parts in wholes.items():
            ordered = [layers[expert, part] for expert in range(count) for part in parts]
            found.packed[f"{path}.{whole}"] = _stacked(ordered, len(parts))
        for name in names.values():
            found.packed.pop(name)
            found.plain.pop(name, None)


def _flaw(
    path: str, names: dict[tuple[int, str], str], layers: dict[tuple[int, str], PackedLayer]
) -> str | None:
    parts = {"up_proj", "down_proj", *(part for _, part in names)}
    for key in ((expert, part) for expert in range(1 + max(names)[0]) for part in sorted(parts)):
        if key not in layers:
            is_there = key in names
            return f"{names[key]} is not packed" if is_there else f"{path}.{key[0]} lacks {key[1]}"
    first = layers[0, "up_proj"]
    for (_, part), own in layers.items():
        shape = first.shape[:: -1 if part == "down_proj" else 1]
        if own.scheme != first.scheme:
            return f"{own.tensor} has another scheme than {first.tensor}"
        if own.shape != shape:
            return f"{own.tensor} stands for {[*own.shape]}, and not {[*shape]}"
    scheme, inner = first.scheme, first.shape[0]
    unit = BLOCK_ROWS if scheme.codes or scheme.sparsity != DENSE else 1
    if inner % (unit := BLOCK if scheme.dtype and scheme.w_scale == "block" else unit):
        return f"the experts' inner size, {inner}, is no multiple of {unit}"
    return None


def _stacked(layers: Sequence[PackedLayer], parts: int) -> PackedLayer:
    (n, k), flaw = layers[0].shape, next(filter(None, (own.flaw for own in layers)), None)
    shape, read = (len(layers) // parts, parts * n, k), partial(_read, layers, parts)
    return replace(layers[0], shape=shape, flaw=flaw, read=read, is_optional=False)


def _read(layers: Sequence[PackedLayer], parts: int, device: torch.device, dtype: str) -> Packed:
    """A scale for a whole gate or up becomes one for each row. Those for x are not needed."""
    each, (n, _) = [own.read(device, dtype) for own in layers], layers[0].shape
    matrices: list[Any] = [own.weight for own in each]

    def joined(tensors: list[Tensor]) -> Any:
        return torch.stack(tensors).unflatten(0, (-1, parts)).flatten(1, 2)

    if any(isinstance(own, Tensor) for own in matrices):  # so one of them may lack its 2:4 pattern
        weight: Any = joined([*map(_dense, matrices)])
    else:
        weight = ExpertsWeight.stack(matrices, len(matrices)).joined(parts)
    scales = [own.scale for own in each if own.scale is not None]
    if layers[0].scheme.w_scale != "block":
        scales = [own.expand(n, 1) for own in scales]
    return Packed(weight, joined(scales) if scales else None)


def _dense(w: Any) -> Any:
    return w if isinstance(w, Tensor) else w.to_dense()


def install_experts(experts: StockExperts, first: Packed, second: Packed) -> None:
    """Give a model's experts these weights. They are 2:4 only if both are."""
    for name, bias in experts.module.named_parameters(recurse=False):
        if name.endswith("_bias"):  # the rest of the model moves later
            bias.data = bias.data.to(first.weight.device)
    is_mixed = type(first.weight) is not type(second.weight)
    held = ((_dense(own.weight) if is_mixed else own.weight, own.scale) for own in (first, second))
    experts.prepared(*held)()
