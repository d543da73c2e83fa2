"""The plug-in inside vLLM's real engine."""

import pytest
import torch

from tests.helpers import finish

pytestmark = pytest.mark.slow

SEARCH = "search", "--target", "cpu", "--backend", "tvm", "--trials", 1
LINEAR = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head")


def test_serving_searching_and_bundling_close_the_loop(serve, checkpoint, run, db, tmp_path):
    model, bundle = checkpoint("llama"), tmp_path / "bundle"
    stock, untuned = serve(model, on=False), serve(model)
    assert not stock.lines and "tuner.integrations.vllm.loader" not in stock.modules
    assert torch.equal(untuned.logprobs, stock.logprobs) and not untuned.calls
    (line,) = untuned.lines
    assert line.startswith("tir-tuner takes nothing.") and "check TUNER_DB" in line
    assert f"`tuner search --misses --db {db}`" in line

    run(*SEARCH, "--misses")
    run("bundle", bundle)
    tuned = serve(model, env={"TUNER_DB": bundle, "CC": "none"})
    (line,) = tuned.lines
    assert all(name in line for name in (*LINEAR, "decoding attention", "fused steps"))
    assert "--misses" not in line
    assert {"gemm", "fused_gemm", "rope_append_kv", "paged_attention"} <= tuned.calls.keys()
    assert 0 < tuned.distance(stock) < 0.02

    # vLLM's kernels would now win some races, but the earlier ones stand.
    again = serve(model, env={"TUNER_DB": bundle, "STOCK_DELAY_S": 0})
    assert "with 0 new races" in again.lines[0] and torch.equal(again.logprobs, tuned.logprobs)

    refused = serve(model, env={"TUNER_DB": bundle}, enable_lora=True)
    assert refused.lines == ["tir-tuner takes nothing: LoRA is on"]


@pytest.mark.parametrize(
    ("kind", "form", "called", "tolerance"),
    [
        ("qwen2", "int4", "fused_gemm", 0.02),
        ("qwen2", "fp8/2:4", "swiglu_quantize", 0.08),
        ("qwen2", "int8/6:8", "quantize_rows", 0.04),
        ("qwen3_moe", "bf16", "moe", 0.04),
    ],
)
def test_a_model_that_was_listed_starts_tuned(
    serve, checkpoint, run, kind, form, called, tolerance
):
    model, pattern = checkpoint(kind, form), form.partition("/")[2]
    sparsity = ["--sparsity", pattern] * (pattern == "6:8")  # its config does not count as sparse
    run(*SEARCH, "--model", model, "--via", "vllm", "--m", "2,8", *sparsity)
    stock, tuned = serve(checkpoint(kind, form, as_dense=True), on=False), serve(model)
    (line,) = tuned.lines
    assert "--misses" not in line and f"qkv_proj 256x128 {form.replace('/', ' ')} at 1+" in line
    assert called in tuned.calls and tuned.distance(stock) < tolerance
    assert ("Packed copies" in line) == (form != "bf16")


def test_products_run_inside_vllms_compiled_graph(serve, checkpoint, run):
    """Mistral has no fused steps."""
    model = checkpoint("mistral", "fp8")
    stock, _ = serve(model, on=False), serve(model)
    run(*SEARCH, "--misses")
    tuned = serve(model, enforce_eager=False)
    assert "torch.compile took" in tuned.log and "fused steps" not in tuned.lines[0]
    assert tuned.calls["gemm"] == 5 * (2 * 4 + 1) and tuned.distance(stock) < 0.08


def test_ranks_tune_their_own_shards(serve, checkpoint, run):
    model = checkpoint()
    run(*SEARCH, "--model", model, "--via", "vllm", "--m", "2,8", "--tp", 2)
    tuned = serve(model, tensor_parallel_size=2)
    first, second = (line.partition(". ")[0] for line in tuned.lines)
    assert first == second and "qkv_proj 128x128 bf16 at 1+" in first
    assert "--misses" not in tuned.log and tuned.distance(serve(model, on=False)) < 0.02


REGISTER = """
from vllm.config import LoadConfig
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.plugins import load_general_plugins

load_general_plugins()
print(get_model_loader(LoadConfig()).__module__, get_quantization_config("compressed-tensors"))
"""


def test_the_newest_vllm_finds_the_plugin_and_keeps_its_own_classes(with_vllm):
    variables = {"TUNER_VLLM": 1, "VLLM_PLUGINS": "tuner"}
    done = finish(with_vllm("newest", "-c", REGISTER, env=variables))
    assert "tir-tuner takes nothing: it knows vLLM 0.26" in done.stdout + done.stderr
    classes = done.stdout.splitlines()[-1]
    assert "default_loader" in classes and "tuner" not in classes
