"""Small checkpoints on disk.

`fixtures/layers.safetensors` has random layers [32, 128], each packed and then decoded by its
makers' code: AutoAWQ 0.2.9, AutoGPTQ 0.7.1, ModelOpt 0.49 and compressed-tensors 0.13.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import tuner
from tuner.ops.gemm.reference import block_scaled

LAYERS = load_file(Path(__file__).parent / "fixtures/layers.safetensors")
DOWN = "model.layers.0.mlp.down_proj"
IDS = torch.tensor([[3, 9, 27, 17, 51]])
SIZES = {"vocab_size": 70, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"hidden_size": 32, "intermediate_size": 128, "num_key_value_heads": 1}
SPARSE = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4", "targets": ["Linear"]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
SCHEMES = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True},
    "gptq_reordered": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False},
    "gptq_int8": {"quant_method": "gptq", "bits": 8, "group_size": -1},
    "w4a16_reordered": {
        "quant_method": "compressed-tensors",
        "config_groups": {"": {"weights": INT4}},
    },
    "modelopt": {"quant_algo": "NVFP4", "group_size": 16},
    "bitmask": {"quant_method": "compressed-tensors", "sparsity_config": SPARSE},
}


def small_model(kind="llama", dtype=torch.float16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"initializer_range": 0.1} | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def write(folder, model, quantization=None, tensors=None):
    """Save a model with some tensors replaced, or with None, left out."""
    model.save_pretrained(folder)
    saved = load_file(folder / "model.safetensors") | (tensors or {})
    saved = {name: tensor.clone() for name, tensor in saved.items() if tensor is not None}
    save_file(saved, folder / "model.safetensors")
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization})
        )
    return folder


def parts(scheme, layer=DOWN):
    own = {name: t for name, t in LAYERS.items() if name.startswith(f"{scheme}.")}
    return {f"{layer}.weight": None} | {layer + n[len(scheme) :]: t for n, t in own.items()}


def values_of(layer):
    """The matrix that a layer multiplies by, in fp32."""
    w, scale = layer.weight, getattr(layer, "weight_scale", None)
    if isinstance(w, tuner.QuantWeight):
        return tuner.dequantize(w).cpu()
    w = (w.detach() if isinstance(w, torch.Tensor) else w.to_dense()).float()
    if scale is not None:
        w = w * scale.view(-1, 1) if scale.numel() in (1, len(w)) else block_scaled(w, scale, 128)
    return w.cpu()


@torch.no_grad()
def error_of(model, expected):
    """Of the logits, as a share of their size."""
    ours, theirs = (own(IDS.to(own.device)).logits.float().cpu() for own in (model, expected))
    return float((ours - theirs).norm() / theirs.norm())
