"""`tuner.from_pretrained`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tuner.checkpoints.checkpoint import Checkpoint
from tuner.checkpoints.configs import for_building, own_dtype
from tuner.checkpoints.experts import install_experts
from tuner.checkpoints.ggufs import read_gguf
from tuner.checkpoints.layouts import Packed
from tuner.checkpoints.source import INSTALL, Source, is_gguf
from tuner.nn import Embedding, Linear
from tuner.ops.core.dtypes import DTYPES, FLOATS, find_dtype
from tuner.ops.weights.ggml.files import part_names
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.patching.conversion import become
from tuner.patching.models import patch
from tuner.patching.stock_experts import stock_experts
from tuner.schedules.device import missing_gpu


def from_pretrained(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | int = "cpu",
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    gguf_file: str | None = None,
) -> Any:
    """Load a transformers model from a folder, a hub id or a GGUF file, and patch it.

    Quantised and sparse weights stay packed. `dtype` is the type of everything else, and is the
    checkpoint's own unless its kernels need another. `gguf_file` names a file of the folder or id.
    """
    if lacking := [name for name in ("transformers", "accelerate") if not find_spec(name)]:
        raise ImportError(f"from_pretrained needs {' and '.join(lacking)}; {INSTALL}")
    if device == "auto":
        raise ValueError("device is 'auto'; it must be one device, such as 'cuda' or 'cpu'")
    if torch.device("cuda" if isinstance(device, int) else device).type == "cuda" and missing_gpu():
        raise ValueError(f"device is {device!r}, but {missing_gpu()}")
    name, place = os.fspath(model), torch.empty(0, device=device).device
    asked = None if dtype in (None, "auto") else find_dtype(dtype) or str(dtype)
    if asked not in (None, *FLOATS):
        raise ValueError(f"dtype is {dtype!r}; it must be one of {', '.join(FLOATS)}")
    found = _read(name, revision, gguf_file)
    if asked and asked not in found.floats:
        raise ValueError(
            f"{name}: its weights take an x in {' or '.join(found.floats)}, not {asked}"
        )
    own = own_dtype(found.config, place.type)
    try:
        with torch.inference_mode(False), torch.no_grad():
            loaded = _loaded(found, place, asked or (own if own in found.floats else "bf16"))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    loaded.name_or_path = loaded.config.name_or_path = name
    patch(loaded)
    return loaded


def _read(name: str, revision: str | None, gguf_file: str | None) -> Checkpoint:
    from tuner.checkpoints.folders import read_folder

    if gguf_file is not None:
        first, *_ = map(Source.of(name, revision).file, part_names(gguf_file))
        return read_gguf(first)
    if is_gguf(name):
        return read_gguf(Path(name))
    source = Source.of(name, revision)
    if source.folder and not source.config.endswith(".json"):
        raise ValueError(f"{name} is no GGUF file; give the folder that has its config.json")
    return read_folder(source)


def _loaded(found: Checkpoint, device: torch.device, dtype: str) -> Any:
    """transformers gets a stand-in of one value for each packed weight, which is then read."""
    from transformers import GenerationConfig

    from tuner.checkpoints.classes import configured, refusing
    from tuner.checkpoints.placing import adapt_experts, places, stock_model

    (kind, config), floats = configured(for_building(found.config)), DTYPES[dtype].torch
    if any(
        name.endswith("lm_head.weight") and not own.is_optional
        for name, own in found.packed.items()
    ):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with refusing():
        generation = found.generation and GenerationConfig.from_dict(found.generation)
    adapt_experts(kind, config, found)
    placed = places(kind, config, found, floats)
    stand_ins = {
        name: torch.zeros((), dtype=floats).expand(found.packed[name].shape) for name in placed
    }
    # On a GPU, transformers would reserve memory for all of the weights as floats.
    device_map = None if placed else device
    model = stock_model(kind, config, found.plain | stand_ins, dtype=floats, device_map=device_map)
    experts: dict[str, Any] = dict(stock_experts(dict(model.named_modules())))
    firsts = dict[str, Packed]()  # the first weight of experts whose second is yet to be read
    for name, paths in sorted(placed.items(), key=lambda item: item[0].endswith("down_proj")):
        try:
            packed = found.packed[name].read(device, dtype)
            if paths[0] not in experts:
                _install([*map(model.get_submodule, paths)], packed, floats)
            elif paths[0] in firsts:
                install_experts(experts[paths[0]], firsts.pop(paths[0]), packed)
            else:
                firsts[paths[0]] = packed
        except ValueError as error:
            raise ValueError(f"{found.packed[name].tensor}: {error}") from None
    for name, values in found.buffers.items():
        model.get_buffer(name).copy_(values)
    if generation and model.can_generate():
        model.generation_config = generation
    return model.to(device)


def _install(modules: list[nn.Module], packed: Packed, dtype: torch.dtype) -> None:
    weight: Any
    weight, scale, input_scale = packed
    if isinstance(weight, Tensor) and scale is None:
        shared = nn.Parameter(weight)
        for module in modules:
            module.weight = shared
        return
    for module in modules:
        if isinstance(module, nn.Linear):
            become(module, Linear(weight, module.bias, scale=scale, input_scale=input_scale))
        else:
            assert isinstance(weight, QuantWeight)
            become(module, Embedding(weight, dtype))
