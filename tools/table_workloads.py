"""List the workloads of the shipped tables, as a file for `tuner search --workloads`.

python -m tools.table_workloads > build/tables.json
"""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tools.running import run
from tuner.ops import Workload
from tuner.workloads.entries import Request
from tuner.workloads.listing import list_workloads
from tuner.workloads.models.presets import PRESETS

ROWS = (1, 4, 16, 64, 256, 1024, 4096)  # each serves from half to twice its size
DTYPES = ("bf16", "fp8", "int4")
_QWEN3 = {
    "model_type": "qwen3", "vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128,
    "rms_norm_eps": 1e-6, "max_position_embeddings": 40960,
}  # fmt: skip
# The sizes of the most used open models beside the presets. Mistral-7B has Llama-3.1-8B's layers.
OPEN_MODELS: dict[str, dict[str, Any]] = {
    "llama3.1-8b": PRESETS["llama3.2-1b"] | {"hidden_size": 4096, "intermediate_size": 14336},
    "qwen3-8b": {
        **_QWEN3, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        **_QWEN3, "model_type": "qwen3_moe", "hidden_size": 2048, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}  # fmt: skip


def workloads(folder: Path) -> Iterator[Workload]:
    """The most wanted come first. The models' configs are written to the folder."""
    for name, fields in OPEN_MODELS.items():
        config = {**fields, "num_hidden_layers": 2, "dtype": "bfloat16"}
        (folder / f"{name}.json").write_text(json.dumps(config))
    models = [*PRESETS, *(str(folder / f"{name}.json") for name in OPEN_MODELS)]
    yield from list_workloads(Request("cuda", via=["patch"]), model_names=[*PRESETS])
    for way in ("vllm", "patch", "compile"):
        for dtype in DTYPES:
            request = Request("cuda", rows=ROWS, dtypes=[dtype], via=[way])
            yield from list_workloads(request, model_names=models)


def main() -> None:
    with TemporaryDirectory() as folder:
        found = dict.fromkeys(workloads(Path(folder)))
    print(json.dumps([workload.to_json() for workload in found]))


if __name__ == "__main__":
    run(main)
