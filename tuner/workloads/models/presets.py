"""The models that need neither a file nor transformers: their configs, and what they call."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tuner.ops import get_operator
from tuner.workloads.models.calls import Call, Recording, gathered
from tuner.workloads.models.sharding import sharded
from tuner.workloads.models.steps import PROBES, Step

_FIELDS = (
    "model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "num_hidden_layers", "vocab_size", "max_position_embeddings", "rms_norm_eps",
)  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    name: dict(zip(_FIELDS, values, strict=True))
    for name, values in {
        "llama3.2-1b": ("llama", 2048, 8192, 32, 8, 16, 128256, 131072, 1e-5),
        "llama3.2-3b": ("llama", 3072, 8192, 24, 8, 28, 128256, 131072, 1e-5),
        "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 4, 28, 152064, 32768, 1e-6),
        "qwen2.5-14b": ("qwen2", 5120, 13824, 40, 8, 48, 152064, 32768, 1e-6),
    }.items()
}
_SPELLING = re.compile(r"(?:qwen/|metallama/)?(.*?b)(?:instruct)?(int8|fp8|fp4|bf16|fp16)?")


def _squashed(name: str) -> str:
    return re.sub(r"[\s._-]", "", name.lower())


def find_preset(name: str) -> tuple[dict[str, Any], str | None] | None:
    """Return a preset's fields, and any dtype that ends its name, as in Qwen2.5-7B-INT8."""
    spelled = _SPELLING.fullmatch(_squashed(name[:100]))
    for preset, fields in PRESETS.items():
        if spelled and spelled[1] == _squashed(preset):
            return fields, spelled[2]
    return None


def preset_recording(fields: Mapping[str, Any], dtype: str, tp: int) -> Recording:
    """Return what running a preset on fake tensors would record. A test holds the two equal."""
    own = {**fields, **sharded(fields, tp)}
    calls = {step: list(_calls(own, dtype, step)) for step in PROBES}
    return Recording(gathered(calls), own["max_position_embeddings"])


def _calls(fields: Mapping[str, Any], dtype: str, step: Step) -> Iterator[Call]:
    kind, hidden, width, heads, kv_heads, depth, vocabulary, *_ = map(fields.__getitem__, _FIELDS)
    m, dim, bias = step.tokens, fields["head_dim"], {"bias": kind == "qwen2"}
    masks = {"causal": True} | dict.fromkeys(("kv_starts", "kv_lens"), step.padded or step.decodes)
    layer = [
        ("input_layernorm", "rms_norm", (m, hidden), {}),
        ("self_attn.q_proj", "gemm", (m, heads * dim, hidden), bias),
        ("self_attn.k_proj", "gemm", (m, kv_heads * dim, hidden), bias),
        ("self_attn.v_proj", "gemm", (m, kv_heads * dim, hidden), bias),
        (
            "self_attn",
            "attention",
            (step.batch, heads, kv_heads, step.queries, step.keys, dim),
            masks,
        ),
        ("self_attn.o_proj", "gemm", (m, hidden, heads * dim), {}),
        ("post_attention_layernorm", "rms_norm", (m, hidden), {}),
        ("mlp.gate_proj", "gemm", (m, width, hidden), {}),
        ("mlp.up_proj", "gemm", (m, width, hidden), {}),
        ("mlp", "swiglu", (m, width), {}),
        ("mlp.down_proj", "gemm", (m, hidden, width), {}),
    ]
    for name, op, shape, options in layer:
        workload = get_operator(op).workload(shape, dtype, options)
        yield from (Call((f"model.layers.{at}.{name}",), workload) for at in range(depth))
    yield Call(("model.norm",), get_operator("rms_norm").workload((m, hidden), dtype))
    yield Call(("lm_head",), get_operator("gemm").workload((m, vocabulary, hidden), dtype))
