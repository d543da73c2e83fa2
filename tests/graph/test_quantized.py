"""Models with packed weights through the backend, against the same models in eager torch."""

import json

import pytest
import torch

import tuner
from tests.checkpoints.models import SCHEMES
from tests.graph.helpers import build, calls, fused, options_of, stepped
from tests.workloads.test_models import w8a8
from tuner.ops import stored_workload
from tuner.runtime.lookup import nearest

pytestmark = pytest.mark.usefixtures("uncompiled")


def check(model, *step, error=0.02, **options):
    got, expected = (stepped(model, own, *step)[0] for own in (fused(model, **options), model))
    assert (got - expected).float().norm() < error * expected.float().norm()


def converted(kind="qwen2", device="cpu", fields=None, **conversion):
    model = build(kind, device, torch.bfloat16, num_hidden_layers=1, **fields or {})
    tuner.patch(model, **conversion)
    return model


@pytest.mark.usefixtures("every_join")
def test_low_bit_layers_are_joined_as_dense_ones_are(target):
    check(converted(device=target, quantize="int4"), 1, "static")
    assert options_of("qkv_gemm") == [{"bias": True, "w_dtype": "int4"}]
    assert {"w_dtype": "int4"} in options_of("fused_gemm")
    assert options_of("gemm") == [{"residual": True, "w_dtype": "int4"}] * 2
    assert calls()["cached_heads"] == 1


@pytest.mark.usefixtures("every_join")
def test_only_the_last_token_goes_through_low_bit_layers_with_biases():
    def function(x):
        return (x + layer(layer(x).tanh()))[:, -1:]

    w, x = torch.randn(256, 256).bfloat16(), torch.randn(2, 128, 256).bfloat16()
    layer = tuner.nn.Linear(tuner.quantize(w / 16, "int4"), w[0])
    torch.testing.assert_close(fused(function)(x), function(x), rtol=0.03, atol=0.03)
    assert {own.shape["m"] for _, own in tuner.fusions()[-1].calls} == {2}


def test_other_formats_and_parts_of_blocks_are_not_joined():
    model = converted(fields={"intermediate_size": 200}, quantize="nvfp4")
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight = tuner.quantize(attention.v_proj.weight.to_dense(), "mxfp4")
    check(model, 21, dynamic=True)
    assert "qkv_gemm" not in calls()
    assert not any("w_dtype" in own for own in options_of("fused_gemm"))


@pytest.mark.parametrize("quantize", ["fp8", "int8"])
def test_x_is_quantised_once_and_by_the_kernel_that_makes_it(quantize, target):
    check(converted(device=target, quantize=quantize), 21, error=0.15)
    counts = {name: count for name, count in calls().items() if "quantize" in name}
    assert counts == {"rms_norm_quantize": 2, "swiglu_quantize": 1, "quantize_rows": 1}
    assert sum("residual" in own for own in options_of("gemm")) == 2


def test_a_lifted_x_is_made_so_too(target):
    check(converted(device=target, quantize="int8", sparsity="6:8", prune=True), 21, error=0.08)
    lifted = {"lift": "6:8", "out_dtype": "int8"}
    assert options_of("rms_norm_quantize") + options_of("swiglu_quantize") == [lifted] * 3


@pytest.mark.parametrize("given", [{"scale": torch.tensor([0.02])}, {"group_size": 128}])
def test_a_given_scale_and_groups_are_fused(given, target):
    def function(x, gain):
        wide = x.float()
        y = (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).bfloat16() * gain
        both = y, torch.nn.functional.silu(x) * x.flip(0)
        return [tuner.quantize_rows(own, "int8", **given) for own in both]

    given = {name: own.to(target) if name == "scale" else own for name, own in given.items()}
    x, gain = (torch.randn(*shape, 256, device=target).bfloat16() for shape in ([4], []))
    for got, expected in zip(fused(function)(x, gain), function(x, gain), strict=True):
        assert (got[0].int() - expected[0].int()).abs().max() <= 2
        torch.testing.assert_close(got[1], expected[1], rtol=0.02, atol=0)
    assert calls()["swiglu_quantize"] == 1
    assert ("rms_norm_quantize" in calls()) == ("scale" in given or target == "cuda")


@pytest.mark.usefixtures("every_join")
def test_ggmls_formats_are_joined_too():
    def function(x):
        return torch.nn.functional.silu(tuner.gemm(x, gate)) * tuner.gemm(x, up)

    gate, up = (tuner.quantize(torch.randn(128, 256) / 16, "q4_k") for _ in range(2))
    x = torch.randn(3, 7, 256)
    torch.testing.assert_close(fused(function)(x), function(x))
    assert options_of("fused_gemm") == [{"w_dtype": "q4_k"}]


def test_a_norm_that_something_else_reads_is_still_stored():
    def function(x, gain):
        wide = x.float()
        y = (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).bfloat16() * gain
        return *tuner.quantize_rows(y, "int8"), y

    x, gain = torch.randn(4, 64).bfloat16(), torch.randn(64).bfloat16()
    codes, scales, y = fused(function)(x, gain)
    assert calls() == {"fused_rows": 1, "quantize_rows": 1}
    assert all(map(torch.equal, (codes, scales), tuner.quantize_rows(y, "int8")))


@pytest.mark.parametrize(
    ("stored", "quantize"),
    [
        (SCHEMES["gptq"] | {"group_size": 128}, "int4"),
        (w8a8("int", {"strategy": "channel"}, {"strategy": "token"}, ignore=["lm_head"]), "int8"),
    ],
)
def test_a_checkpoints_calls_are_listed(tmp_path, run_json, stored, quantize):
    model = converted(quantize=quantize)
    fields = model.config.to_dict() | {"quantization_config": stored, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    flags = ("--target", "cpu", "--via", "compile", "--m", "4,64", "--dry-run")
    listed = [*map(stored_workload, run_json("search", "--model", tmp_path, *flags))]
    stepped(model, fused(model), 1, "static", True)
    for _, own in tuner.fusions()[-1].calls:
        alike = [w.shape for w in listed if (w.op, w.settings) == (own.op, own.settings)]
        assert nearest(own, alike), own
