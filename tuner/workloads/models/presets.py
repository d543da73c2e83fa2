"""The models that need no file, by the fields of their config.json that give their shapes."""

import re
from typing import Any

_FIELDS = (
    "model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "num_hidden_layers", "vocab_size",
)  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    name: dict(zip(_FIELDS, values, strict=True))
    for name, values in {
        "llama3.2-1b": ("llama", 2048, 8192, 32, 8, 16, 128256),
        "llama3.2-3b": ("llama", 3072, 8192, 24, 8, 28, 128256),
        "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 4, 28, 152064),
        "qwen2.5-14b": ("qwen2", 5120, 13824, 40, 8, 48, 152064),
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
