"""Models with packed weights through the backend, against the same models in eager torch."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

import tuner
from tests.checkpoints.models import SCHEMES
from tests.graph.helpers import assert_same, build, calls, fused, options_of, stepped
from tests.workloads.test_models import w8a8
from tuner.frontend.graph import context
from tuner.ops import stored_workload
from tuner.runtime.catalog import Catalog
from tuner.runtime.lookup import nearest

pytestmark = pytest.mark.usefixtures("uncompiled")
W8A8 = w8a8("int", {"strategy": "channel"}, {"strategy": "token"}, ignore=["lm_head"])


def check(model, *step, error=0.02, **options):
    got, expected = (stepped(model, own, *step)[0] for own in (fused(model, **options), model))
    assert (got - expected).float().norm() < error * expected.float().norm()


def joins():
    """The last graph's joined products of codes."""
    found = (w for _, w in tuner.fusions()[-1].calls)
    return [w for w in found if w.op != "gemm" and w.dtype in ("fp8", "int8")]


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


@pytest.mark.usefixtures("every_join")
@pytest.mark.parametrize("quantize", ["fp8", "int8"])
def test_layers_that_quantise_one_x_do_so_once_and_are_joined(quantize, target):
    check(converted(device=target, quantize=quantize), 21, error=0.15)
    counts = {name: count for name, count in calls().items() if "quantize" in name}
    assert counts == {"rms_norm_quantize": 2, "quantize_rows": 2}
    assert [(w.op, w.dtype) for w in joins()] == [("qkv_gemm", quantize), ("fused_gemm", quantize)]
    assert sum("residual" in own for own in options_of("gemm")) == 2


@pytest.mark.usefixtures("every_join")
def test_a_lifted_x_is_made_so_too_and_its_layers_are_joined(target):
    check(converted(device=target, quantize="int8", sparsity="6:8", prune=True), 21, error=0.08)
    assert options_of("rms_norm_quantize") == [{"lift": "6:8", "out_dtype": "int8"}] * 2
    assert [(w.sparsity, w.shape["k"]) for w in joins()] == [("2:4", 256)] * 2


def scaled(n, k, dtype="fp8", per_tensor=False, sparsity=None, device="cpu", **given):
    """A layer with a bias, which quantises its x."""
    w = torch.randn(n, k, device=device) * torch.rand(n, 1, device=device) / k**0.5
    scale = w.abs().max().view(1) / 100 if per_tensor else None
    codes, scale = tuner.quantize_rows(w, dtype, scale=scale)
    codes = tuner.sparsify(codes, sparsity, prune=True) if sparsity else codes
    return tuner.nn.Linear(codes, torch.randn(n, device=device), scale=scale, **given)


@pytest.mark.usefixtures("every_join")
@pytest.mark.parametrize(
    ("dtype", "sparsity", "per_tensor", "rows"),
    [("fp8", None, "xw", (3, 5)), ("int8", None, "none", (1, 1)), ("fp8", "2:4", "w", (2, 7))],
)
def test_joined_layers_match_float64(dtype, sparsity, per_tensor, rows, target):
    def function(x):
        codes, scale = tuner.quantize_rows(x, dtype, scale=static)
        q, k, v, gate, up = (
            tuner.gemm(codes, own.weight, own.bias, x_scale=scale, w_scale=own.weight_scale)
            for own in layers
        )
        return q.flip(0), k.flip(0), v, F.silu(gate) * up

    static = torch.tensor([0.03], device=target) if "x" in per_tensor else None
    widths = 128, 64, 64, 192, 192
    layers = [scaled(n, 96, dtype, "w" in per_tensor, sparsity, target) for n in widths]
    x = torch.randn(*rows, 96, device=target)
    codes, scale = tuner.quantize_rows(x, dtype, scale=static)
    dense = [own.weight.to_dense() if sparsity else own.weight for own in layers]
    q, k, v, gate, up = (
        codes.double() @ w.double().T * scale * own.weight_scale.flatten() + own.bias
        for own, w in zip(layers, dense, strict=True)
    )
    torch._dynamo.maybe_mark_dynamic(x, [0, 1])
    for ours, exact in zip(
        fused(function)(x), (q.flip(0), k.flip(0), v, F.silu(gate) * up), strict=True
    ):
        torch.testing.assert_close(ours.double(), exact, rtol=1e-4, atol=1e-4)
    assert calls() == {"quantize_rows": 1, "qkv_gemm": 1, "fused_gemm": 1}
    assert options_of("qkv_gemm")[0].get("per_tensor", "none") == per_tensor


@pytest.mark.usefixtures("every_join")
def test_layers_that_differ_in_their_scales_are_not_joined():
    def function(x):
        return [own(x).flip(0) for own in (*static, *mixed)]

    static = [scaled(64, 32, input_scale=torch.tensor([0.01 * at])) for at in (1, 2, 3)]
    mixed = [scaled(64, 32, per_tensor=at == 0) for at in range(3)]
    assert_same(function, torch.randn(4, 32))
    assert calls() == {"quantize_rows": 4, "gemm": 6}


def test_a_gated_product_pays_for_quantising_its_result(monkeypatch):
    """It takes 10 us and `quantize_rows`. Apart, two products take 8 us and `swiglu_quantize`."""

    def serving(catalog, workload, device):
        time = SimpleNamespace(latency_us=times[workload.op], trial=SimpleNamespace(backend="tvm"))
        return SimpleNamespace(tuned=workload, standing=time)

    def function(x):
        return down(F.silu(gate(x)) * up(x))

    gate, up, down, x = scaled(64, 32), scaled(64, 32), scaled(32, 64), torch.randn(4, 32)
    expected = function(x)
    monkeypatch.setitem(context._HOST_US, "cpu", 0)
    monkeypatch.setattr(Catalog, "serving", serving)
    times = {"fused_gemm": 10, "gemm": 4, "swiglu": 4, "swiglu_quantize": 5}
    for times["quantize_rows"], made in (
        (2, {"quantize_rows": 2, "fused_gemm": 1, "gemm": 1}),
        (4, {"quantize_rows": 1, "gemm": 3, "swiglu_quantize": 1}),
    ):
        torch.compiler.reset()
        torch.testing.assert_close(fused(function)(x), expected, rtol=1e-3, atol=1e-3)
        assert calls() == made


def test_layers_with_no_kernel_for_both_stay_apart():
    """A CPU has none for two sparse weights."""

    def function(x, y):
        return down(F.silu(gate(x)) * up(x)), F.gelu(gate(y)) * up(y)

    gate, up, down = (scaled(64, 64, "int8", sparsity="2:4") for _ in range(3))
    assert_same(function, torch.randn(4, 64), torch.randn(4, 64))
    assert calls() == {"quantize_rows": 2, "gemm": 5, "swiglu_quantize": 1}


@pytest.mark.parametrize("kind", ["rows", "static", "blocks", "6:8", "int4"])
def test_only_the_last_token_goes_through_quantised_layers(kind):
    def function(x):
        return (x + last(first(x).tanh()))[:, -1:]

    def layer():
        w = torch.randn(256, 256).bfloat16()
        if kind == "int4":
            return tuner.nn.Linear(tuner.quantize(w / 16, kind), w[0])
        if kind == "blocks":
            return tuner.nn.Linear(w.to(torch.float8_e4m3fn), scale=torch.rand(2, 2) / 16)
        static = {"input_scale": torch.tensor([0.01])} if kind == "static" else {}
        return scaled(256, 256, sparsity=kind if ":" in kind else None, **static)

    first, last = layer(), layer()
    x = torch.randn(2, 128, 256, dtype=torch.bfloat16 if kind == "int4" else None)
    torch.testing.assert_close(fused(function)(x), function(x), rtol=0.03, atol=0.03)
    assert {w.shape["m"] for _, w in tuner.fusions()[-1].calls} == {2}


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
        (
            W8A8 | {"sparsity_config": {"sparsity_structure": "2:4", "targets": ["re:.*attn.*"]}},
            "int8",
        ),
    ],
)
@pytest.mark.slow
def test_a_checkpoints_calls_are_listed(tmp_path, run_json, stored, quantize):
    model = build("qwen2", dtype=torch.bfloat16, num_hidden_layers=1)
    if "sparsity_config" in stored:
        tuner.patch(model.model.layers[0].self_attn, quantize=quantize, sparsity="2:4", prune=True)
    tuner.patch(model, quantize=quantize)
    fields = model.config.to_dict() | {"quantization_config": stored, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    flags = ("--target", "cpu", "--via", "compile", "--m", "4,64", "--dry-run")
    listed = [*map(stored_workload, run_json("search", "--model", tmp_path, *flags))]
    stepped(model, fused(model), 1, "static", True)
    for _, own in tuner.fusions()[-1].calls:
        alike = [w.shape for w in listed if w.op == own.op and w.resized(own.shape) == own]
        assert nearest(own, alike), own
