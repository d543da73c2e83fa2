"""`search --model`, against what the real model calls once it is compiled."""

import pytest
import torch

import tuner
from tests.graph.helpers import build, fused, stepped
from tests.helpers import A100, H100
from tuner.frontend.graph.survey import Possibility, is_needed
from tuner.ops import get_operator, stored_workload
from tuner.runtime.lookup import nearest


@pytest.mark.usefixtures("uncompiled")
def test_every_call_is_near_a_listed_workload(tmp_path, run_json):
    model = build("qwen2", num_hidden_layers=1)
    model.config.save_pretrained(tmp_path)
    flags = ("--target", "cpu", "--dtype", "fp32", "--m", "4,64", "--dry-run")
    listed = [*map(stored_workload, run_json("search", "--model", tmp_path, *flags))]
    for step in ((21, None, True), (1, "static", True)):
        torch.compiler.reset()
        stepped(model, fused(model), *step)
        for _, own in tuner.fusions()[-1].calls:
            alike = [w.shape for w in listed if (w.op, w.settings) == (own.op, own.settings)]
            assert nearest(own, alike), own
    assert [w for w in listed if w.op == "swiglu"]  # which only `patch` calls
    assert not [w for w in listed if w.op == "qkv_gemm" or "gain" in w.options]  # as on any CPU


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(("dtype", "sparsity"), [("int4", "dense"), ("int8", "6:8")])
@pytest.mark.slow
def test_a_converted_models_calls_are_listed(tmp_path, run_json, dtype, sparsity):
    model = build("qwen2", dtype=torch.bfloat16, num_hidden_layers=1)
    model.config.dtype = "bfloat16"
    model.config.save_pretrained(tmp_path)
    flags = ("--target", "cpu", "--via", "compile", "--m", "4,64", "--dry-run")
    flags += ("--dtype", dtype, "--sparsity", sparsity)
    listed = [*map(stored_workload, run_json("search", "--model", tmp_path, *flags))]
    tuner.patch(model, quantize=dtype, sparsity=sparsity, prune=sparsity != "dense")
    stepped(model, fused(model), 1, "static", True)
    for _, own in tuner.fusions()[-1].calls:
        alike = [w.shape for w in listed if w.op == own.op and w.resized(own.shape) == own]
        assert nearest(own, alike), own


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.slow
def test_a_rank_has_its_share_of_the_head(tmp_path, run_json):
    build("qwen2", num_hidden_layers=1, vocab_size=1006).config.save_pretrained(tmp_path)
    flags = ("--target", "cpu", "--via", "compile", "--m", 4, "--tp", 2, "--dry-run")
    widths = {own["shape"].get("n") for own in run_json("search", "--model", tmp_path, *flags)}
    assert widths & {503, 1006} == {503}


@pytest.mark.parametrize(
    ("rows", "dtype", "device", "expected"),
    [
        (16, "bf16", H100, True),
        (17, "bf16", H100, False),
        (1, "fp16", H100, False),
        (1, "bf16", A100, True),
        (17, "bf16", A100, False),
    ],
)
def test_a_norm_is_folded_only_where_a_kernel_can_apply_it(rows, dtype, device, expected):
    workload = get_operator("fused_gemm").workload((rows, 512, 512), dtype, {"gain": True})
    assert is_needed(Possibility(workload), device) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-op", "gemm"), "--via needs a --model"),
        (("--model", "qwen2.5-7b", "--dtype", "q4_k"), "nvfp4, and not 'q4_k'"),
        (("--model", "qwen2.5-7b", "--dtype", "int4", "--sparsity", "2:4"), "int4 takes no --sp"),
        (("--model", "qwen2.5-7b", "--dtype", "fp32", "--sparsity", "2:4"), "fp32 takes no --sp"),
        (("--model", "qwen2.5-7b", "--layers", "o"), "takes no --layers"),
        (("--model", "qwen2.5-7b", "--via", "onnx"), "patch, compile, vllm, not 'onnx'"),
    ],
)
def test_what_cannot_be_compiled_is_refused(run, flags, message):
    assert message in run("search", "--via", "Compile", "--dry-run", *flags, status=2).err


def test_by_default_it_is_listed_for_patch_alone(run):
    printed = run("search", "--model", "qwen2.5-7b-int8", "--m", 8, "--dry-run", "--format", "csv")
    assert "not listed for torch.compile" in printed.err and "quantize_rows" in printed.out
    assert "traced only with --via compile" in printed.err
