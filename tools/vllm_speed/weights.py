"""Random checkpoints in which a wrong kernel shows: each layer adds much to the residual."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

FORMS = (
    "bf16",
    "int4",
    "fp8",
    "int8",
    "awq",
    "gptq",
    "fp8-block",
    "fp8/2:4",
    "bf16/2:4",
    "int8/6:8",
)
_GROUP = 128
_CODES = {"fp8": (torch.float8_e4m3fn, 448), "int8": (torch.int8, 127)}
_MAKERS: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "zero_point": True},
    "gptq": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": _GROUP,
        "sym": True,
        "desc_act": False,
        "modules_in_block_to_quantize": ["_proj"],  # else vLLM looks for them in a file
    },
    "fp8-block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_GROUP] * 2,
    },
}


def quantization_config(form: str) -> dict[str, Any] | None:
    """As llm-compressor writes it, or the format's own maker."""
    if form in _MAKERS:
        return {**_MAKERS[form]}
    dtype, _, pattern = form.partition("/")
    config: dict[str, Any] = {"quant_method": "compressed-tensors", "format": "dense"}
    config["ignore"] = ["lm_head", r"re:.*mlp\.gate$"]
    numbers = {"num_bits": int(dtype[-1]), "type": "float" if dtype == "fp8" else "int"}
    if dtype == "int4":
        group = {"weights": numbers | {"strategy": "group", "group_size": _GROUP}}
        config["format"] = "pack-quantized"
    else:
        group = {"weights": numbers | {"strategy": "channel"}}
        group["input_activations"] = numbers | {"strategy": "token", "dynamic": True}
        config["format"] = "dense" if dtype == "bf16" else f"{numbers['type']}-quantized"
    if dtype != "bf16":
        config["config_groups"] = {"group_0": {"targets": ["Linear"], **group}}
    if pattern:
        config["sparsity_config"] = {
            "format": "sparse-24-bitmask" if pattern == "2:4" else "dense",
            "sparsity_structure": pattern,
            "targets": ["Linear"],
            "ignore": config["ignore"],
        }
    return None if form == "bf16" else config


def tensors(
    fields: Mapping[str, Any], form: str, device: str, as_dense: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """The same values at every call. `as_dense` stores a pruned weight with its zeros."""
    generator = torch.Generator(device).manual_seed(0)
    for name, shape in _shapes(fields):
        dtype = torch.float32 if "_proj" in name else torch.bfloat16
        drawn = torch.randn(shape, generator=generator, device=device, dtype=dtype)
        if "norm" in name or name.endswith("bias"):
            yield name, (drawn / 4 + ("norm" in name)).bfloat16()
        elif "_proj" in name:
            gain = 0.5 if "o_proj" in name or "down_proj" in name else 1
            stored = _stored(drawn * gain * shape[1] ** -0.5, form, as_dense)
            yield from ((name.replace("weight", part), own) for part, own in stored.items())
        else:
            yield name, drawn.mul_(1 if "embed" in name else 2 * shape[1] ** -0.5)


def _shapes(fields: Mapping[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, kind, heads = fields["hidden_size"], fields["model_type"], fields["num_attention_heads"]
    dim = fields.get("head_dim") or hidden // heads
    kv, experts = fields["num_key_value_heads"] * dim, fields.get("num_experts", 0)
    layer: dict[str, tuple[int, ...]] = {"self_attn.o_proj.weight": (hidden, heads * dim)}
    layer |= {f"{own}_layernorm.weight": (hidden,) for own in ("input", "post_attention")}
    for own, rows in (("q", heads * dim), ("k", kv), ("v", kv)):
        layer[f"self_attn.{own}_proj.weight"] = rows, hidden
        layer |= {f"self_attn.{own}_proj.bias": (rows,)} if kind == "qwen2" else {}
        layer |= {f"self_attn.{own}_norm.weight": (dim,)} if "qwen3" in kind and own != "v" else {}
    width = fields["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in [f"mlp.experts.{at}" for at in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.{own}_proj.weight": (width, hidden) for own in ("gate", "up")}
        layer[f"{mlp}.down_proj.weight"] = hidden, width
    layer |= {"mlp.gate.weight": (experts, hidden)} if experts else {}
    for name in ("model.embed_tokens", "lm_head"):
        yield f"{name}.weight", (fields["vocab_size"], hidden)
    yield "model.norm.weight", (hidden,)
    for at in range(fields["num_hidden_layers"]):
        yield from ((f"model.layers.{at}.{name}", shape) for name, shape in layer.items())


def _stored(w: Tensor, form: str, as_dense: bool) -> dict[str, Tensor]:
    dtype, _, pattern = form.partition("/")
    (n, k), parts = w.shape, {}
    if pattern:
        groups = w.view(n, -1, int(pattern[2:]))
        is_kept = torch.ones_like(groups, dtype=torch.bool)
        is_kept = is_kept.scatter_(2, groups.abs().topk(2, largest=False).indices, False).view(n, k)
        w = w * is_kept
    if dtype == "fp8-block":
        blocks = w.view(-1, _GROUP, k // _GROUP, _GROUP)
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scale).view(n, k).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale.view(n // _GROUP, -1)}
    if dtype in ("int4", "awq", "gptq"):
        scale = (w.view(n, -1, _GROUP).abs().amax(2) / 7).bfloat16()
        codes = (w / scale.repeat_interleave(_GROUP, 1)).round().int().clamp(-8, 7) + 8
        return _four_bits(codes, scale, dtype)
    if dtype in _CODES:
        parts["weight_scale"] = w.abs().amax(1, keepdim=True) / _CODES[dtype][1]
        w = w / parts["weight_scale"]
        w = w.round() if dtype == "int8" else w
    kind = _CODES[dtype][0] if dtype in _CODES else torch.bfloat16
    if pattern != "2:4" or as_dense:
        return parts | {"weight": w.to(kind)}
    return parts | {
        "compressed": w[is_kept].view(n, -1).to(kind),
        "bitmask": _joined(is_kept.int(), 1).byte(),
        "shape": torch.tensor([[n], [k]]),
    }


def _four_bits(codes: Tensor, scale: Tensor, form: str) -> dict[str, Tensor]:
    (n, k), words = codes.shape, _joined(codes, 4).int()
    if form == "int4":
        return {"weight_packed": words, "weight_scale": scale, "weight_shape": torch.tensor([n, k])}
    zeros = _joined(codes.new_full((k // _GROUP, n), 8 - (form == "gptq")), 4).int()
    parts = {"scales": scale.T.contiguous(), "qzeros": zeros}
    if form == "gptq":
        groups = torch.arange(k, dtype=torch.int32, device=codes.device) // _GROUP
        return parts | {"qweight": words.T.contiguous(), "g_idx": groups}
    ordered = codes.T.reshape(k, -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]]
    return parts | {"qweight": _joined(ordered.flatten(1), 4).int()}


def _joined(numbers: Tensor, bits: int) -> Tensor:
    """Each eight along a row as one word, with the first in its lowest bits."""
    shifts = bits * torch.arange(8, dtype=torch.int32, device=numbers.device)
    return (numbers.view(len(numbers), -1, 8) << shifts).sum(2)
