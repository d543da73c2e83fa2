import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import start
from tools.vllm_speed import weights

ENGINES = Path(sys.prefix, "engines")  # `make test-slow` installs them
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
CLASSES = {"qwen2": "Qwen2", "qwen3_moe": "Qwen3Moe", "mistral": "Mistral", "llama": "Llama"}
ENTRY_POINTS = """
[vllm.platform_plugins]
cpu = tests.engines.cpu_platform:platform
[vllm.general_plugins]
cpu = tests.engines.cpu_platform:install
"""


class Served(NamedTuple):
    logprobs: torch.Tensor | None  # None if the engine failed
    calls: dict
    modules: list
    log: str

    @property
    def lines(self):
        return [line.partition("] ")[2] for line in self.log.splitlines() if "] tir-tuner" in line]

    def distance(self, other):
        spread = other.logprobs - other.logprobs.mean(1, keepdim=True)
        return float((self.logprobs - other.logprobs).norm() / spread.norm())


@pytest.fixture
def checkpoint(tmp_path):
    def write(kind="qwen2", form="bf16", as_dense=False):
        fields = SIZES | (EXPERTS if "moe" in kind else {}) | {"sliding_window": None}
        fields |= {"model_type": kind, "architectures": [f"{CLASSES[kind]}ForCausalLM"]}
        fields |= {"dtype": "bfloat16", "tie_word_embeddings": False, "rms_norm_eps": 1e-5}
        if stored := weights.quantization_config(form.partition("/")[0] if as_dense else form):
            fields["quantization_config"] = stored
        (folder := tmp_path / f"{kind}-{as_dense}").mkdir()
        (folder / "config.json").write_text(json.dumps(fields))
        save_file(
            dict(weights.tensors(fields, form, "cpu", as_dense)), folder / "model.safetensors"
        )
        return folder

    return write


@pytest.fixture(scope="session")
def with_vllm(tmp_path_factory):
    """Start Python with one of the two vLLMs, and the stand-ins for its CUDA kernels."""
    if not ENGINES.exists():
        pytest.skip("needs vLLM, which `make test-slow` installs")
    (record := tmp_path_factory.mktemp("entry-points") / "cpu-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: cpu\nVersion: 0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)

    def begin(version, *arguments, env=(), **options):
        # .venv's packages come first, since the common folder has other versions of some.
        path = [".", ENGINES / version, record.parent, *sys.path, ENGINES / "common"]
        variables = {"PYTHONPATH": ":".join(map(str, path)), "VLLM_NO_USAGE_STATS": 1, **dict(env)}
        return start(*arguments, env=variables, **options)

    return begin


@pytest.fixture(scope="module")
def server(with_vllm, tmp_path_factory):
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    folder = tmp_path_factory.mktemp("vllm")
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0, "VLLM_CACHE_ROOT": folder}
    code = (
        "import os, sys; os.execvp('unshare', ['unshare', '-r', *sys.orig_argv[:1], *sys.argv[1:]])"
    )
    arguments = "-c", code, "-m", "tests.engines.serve"
    with with_vllm(
        "known", *arguments, env=variables, stdin=subprocess.PIPE, stderr=None
    ) as process:
        yield process


@pytest.fixture
def serve(server, db, tmp_path):
    """Start the real engine on a model, with no TVM, and generate a little."""

    def serve(model, on=True, env=(), **settings):
        variables = {"TUNER_VLLM": str(int(on)), "TUNER_DB": str(db), "TUNER_BACKENDS": "tvm"}
        variables |= {name: str(value) for name, value in dict(env).items()}
        (output := tmp_path / "served.json").unlink(missing_ok=True)
        asked = [str(model), {"enforce_eager": True} | settings, variables, str(output)]
        print(json.dumps(asked), file=server.stdin, flush=True)
        assert server.stdout.readline()
        print(log := Path(f"{output}.log").read_text())
        if not output.exists():
            return Served(None, {}, [], log)
        result = json.loads(output.read_text())
        return Served(torch.tensor(result["logprobs"]), result["calls"], result["modules"], log)

    return serve
