"""A GGUF file as a checkpoint: llama.cpp's names and settings, in transformers' terms."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tuner.checkpoints.checkpoint import Checkpoint, PackedLayer
from tuner.checkpoints.layouts import Packed
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.ggml import files
from tuner.ops.weights.ggml.files import Entry

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_SIZES = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_TABLE, _FACTORS = "token_embd.weight", "rope_freqs.weight"


def read_gguf(path: Path) -> Checkpoint:
    fields, entries = files.read(path)
    try:
        return _checkpoint(fields, entries)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _checkpoint(fields: Mapping[str, Any], entries: dict[str, Entry]) -> Checkpoint:
    def value(name: str, otherwise: Any = ...) -> Any:
        if name not in fields and otherwise is ...:
            raise ValueError(f"it has no field {name}")
        return fields[name].contents() if name in fields else otherwise

    if (kind := value("general.architecture")) not in _ARCHITECTURES:
        raise ValueError(f"its architecture is {kind}; these load: {', '.join(_ARCHITECTURES)}")
    if flaw := next(filter(None, (entry.flaw() for entry in entries.values())), None):
        raise ValueError(flaw)
    if _TABLE not in entries:
        raise ValueError(f"the tensor {_TABLE} is missing")
    ends = {value(f"tokenizer.ggml.{name}_token_id", None) for name in ("eos", "eot", "eom")}
    config = _sizes(lambda name, *otherwise: value(f"{kind}.{name}", *otherwise)) | {
        "model_type": kind,
        "vocab_size": entries[_TABLE].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "bos_token_id": value("tokenizer.ggml.bos_token_id", None),
        "eos_token_id": sorted(ends - {None}) or None,
    }
    found = Checkpoint(config, {}, {})
    size, theta = found.config["head_dim"], found.config["rope_parameters"]["rope_theta"]
    if factors := entries.pop(_FACTORS, None):  # Llama 3's scaling, worked out for each frequency
        if factors.shape != (size // 2,):
            raise ValueError(f"the tensor {_FACTORS} is {[*factors.shape]}, not [{size // 2}]")
        usual = theta ** (-torch.arange(0, size, 2) / size)
        found.buffers["model.rotary_emb.inv_freq"] = usual / files.load(factors, "cpu")
    for entry in entries.values():
        is_paired = kind == "llama" and re.search(r"attn_[qk]\.", entry.name)
        head = size if is_paired and entry.shape[0] % size == 0 else None
        if len(entry.shape) == 1:
            found.plain[_renamed(entry.name)] = files.load(_in_halves(entry, head), "cpu")
        else:
            read = partial(_read, entry, head)
            layer = PackedLayer(entry.name, entry.shape, None, read, embeds=True)
            found.packed[_renamed(entry.name)] = layer
    return found


def _sizes(value: Callable[..., Any]) -> dict[str, Any]:
    config = {ours: value(theirs) for ours, theirs in _SIZES.items()}
    if value("expert_count", 0):
        raise ValueError("it has quantised experts, which have no kernels")
    if wrong := next((name for name in _SIZES if not isinstance(config[name], int | float)), None):
        raise ValueError(f"its {_SIZES[wrong]} is no number")
    heads = config["num_attention_heads"]
    size = value("attention.key_length", config["hidden_size"] // max(heads, 1))
    if not 0 < size == value("rope.dimension_count", size):
        raise ValueError(f"its heads have {size} values, and RoPE must turn them all")
    rope = {"rope_type": "default", "rope_theta": value("rope.freq_base", 10_000.0)}
    if (scaling := value("rope.scaling.type", "none")) not in ("none", "linear", "yarn"):
        raise ValueError(f"its RoPE scaling is {scaling}; linear and yarn load")
    if scaling != "none":
        rope |= {"rope_type": scaling, "factor": value("rope.scaling.factor")}
    if scaling == "yarn":
        rope["original_max_position_embeddings"] = value("rope.scaling.original_context_length")
    kv_heads = value("attention.head_count_kv", heads)
    return config | {"head_dim": size, "num_key_value_heads": kv_heads, "rope_parameters": rope}


def _renamed(name: str) -> str:
    owner, _, last = name.rpartition(".")
    if owner in _OUTER:
        return f"{_OUTER[owner]}.{last}"
    if (inner := re.fullmatch(r"blk\.(\d+)\.(\w+)", owner)) and inner[2] in _IN_A_LAYER:
        return f"model.layers.{inner[1]}.{_IN_A_LAYER[inner[2]]}.{last}"
    raise ValueError(f"the tensor {name} has no place in the model")


def _in_halves(entry: Entry, head: int | None) -> Entry:
    """llama.cpp's RoPE turns neighbouring rows of a head, and transformers' one of each half."""
    if not head:
        return entry
    pairs = entry.raw.reshape(entry.shape[0] // head, head // 2, 2, -1)
    return replace(entry, raw=pairs.swapaxes(1, 2).reshape(entry.raw.shape))


def _read(entry: Entry, head: int | None, device: torch.device, dtype: str) -> Packed:
    w = files.load(_in_halves(entry, head), device)
    return Packed(w.to(DTYPES[dtype].torch) if isinstance(w, torch.Tensor) else w)
