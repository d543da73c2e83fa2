"""Real transformers models through the backend, against the same models in eager torch."""

import copy

import pytest
import torch
import transformers

import tuner
from tests.graph.helpers import assert_same, build, calls, fused, options_of, stepped
from tuner.frontend.graph.backend import BACKEND

LAYER = {"qkv_gemm": 2, "attention": 2, "fused_gemm": 2, "gemm": 5}


def check(model, *step, **options):
    got = stepped(model, fused(model, **options), *step)
    torch.testing.assert_close(got, stepped(model, model, *step), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("uncompiled", "every_join")
@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("llama", {}, LAYER | {"fused_gemm": 3, "gemm": 4}),
        ("qwen3", {"vocab_size": 40_000}, LAYER | {"fused_rows": 1}),
        ("gemma3_text", {"sliding_window": 64}, LAYER | {"fused_rows": 4}),
        ("phi3", {}, {"attention": 2, "fused_gemm": 5, "gemm": 4}),
        ("phi", {}, LAYER | {"fused_gemm": 4, "gemm": 3, "fused_rows": 3}),
    ],
)
def test_a_decoding_layer_is_a_few_calls(kind, fields, expected):
    check(build(kind, **fields), 1, "static")
    assert calls() == expected | {"cached_heads": 2}
    assert not tuner.fusions()[-1].left.keys() & {"mm", "addmm", "index_put", "mean", "rsqrt"}


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("step", "options"),
    [
        ((21,), {"causal": True}),
        ((21, None, True), {"causal": True, "key_mask": True}),
        ((1, "static", True), {"key_mask": True, "kv_lens": True, "kv_starts": True}),
        ((5, "static", True), {"causal": True, "key_mask": True, "kv_lens": True}),
        ((1, "dynamic", True), {"key_mask": True, "kv_lens": True, "kv_starts": True}),
        ((5, "dynamic"), {"causal": True}),
    ],
)
def test_each_kind_of_step_has_its_mask_as_bounds(step, options):
    check(build("qwen2", num_hidden_layers=1), *step)
    assert options_of("attention") == [options]
    assert [w.shape["kv_heads"] for _, w in tuner.fusions()[-1].calls if w.op == "attention"] == [2]


@pytest.mark.usefixtures("uncompiled")
def test_a_prefill_without_a_cache_is_seen_to_be_causal():
    """transformers then looks for packed sequences in positions that it has made itself."""
    model, ids = build("llama", num_hidden_layers=1), torch.randint(96, (2, 9))
    assert_same(lambda ids: model(ids, use_cache=False).logits, ids)
    assert options_of("attention") == [{"causal": True}]


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("step", [(21,), (1, "static"), (3, "dynamic")])
def test_a_window_that_is_shorter_than_the_prompt(step):
    check(build("gemma3_text", num_hidden_layers=1, sliding_window=8), *step)
    assert calls()["attention"] == 1


@pytest.mark.usefixtures("uncompiled", "every_join")
@pytest.mark.parametrize("kind", ["bert", "gpt2", "cohere", "olmo2", "gemma2"])
def test_other_architectures_keep_their_results(kind):
    check(build(kind, num_hidden_layers=1), 21, None, True)
    assert calls()["attention"] == 1


@pytest.mark.usefixtures("uncompiled", "every_join")
def test_a_patched_model_is_fused_as_far():
    model = build("qwen3")
    patched = copy.deepcopy(model)
    tuner.patch(patched)
    got = stepped(model, fused(patched), 1, "static")
    torch.testing.assert_close(got, stepped(model, model, 1, "static"), rtol=1e-4, atol=1e-4)
    assert calls() == LAYER | {"fused_gemm": 3, "gemm": 4, "cached_heads": 2}


@pytest.mark.usefixtures("uncompiled", "every_join")
def test_hooks_and_hidden_states_get_their_values():
    model = build("llama")
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, given, y: y.flip(-1))
    ids = torch.randint(96, (2, 5))
    assert_same(
        lambda ids: model(ids, output_hidden_states=True, use_cache=False).hidden_states, ids
    )


@pytest.mark.usefixtures("uncompiled", "every_join")
def test_dynamic_sizes_and_weights_that_are_loaded_later():
    model = build("qwen3", num_hidden_layers=1)
    fast, before = fused(model, dynamic=True), tuner.fusions()
    for shape in ((3, 7), (5, 19), (2, 4)):
        ids = torch.randint(96, shape)
        torch.testing.assert_close(fast(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)
        model.load_state_dict(build("qwen3", num_hidden_layers=1).state_dict())
    assert tuner.fusions()[-2:-1] == before[-1:]  # one graph served them all
    assert calls()["fused_rows"] == 3


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.slow
def test_generate_with_a_padded_batch(target, cache, request, monkeypatch):
    if (target, cache) == ("cpu", "dynamic"):
        request.getfixturevalue("uncompiled")
    model = build("llama", target, num_hidden_layers=1 + (target == "cuda"))
    ids = torch.randint(1, 96, (3, 6), device=target)
    ids[1, :2] = 0
    asked = {"attention_mask": ids != 0, "max_new_tokens": 5, "do_sample": False}
    asked |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **asked, disable_compile=True)
    if (target, cache) == ("cuda", "static"):  # transformers compiles the steps, into CUDA graphs
        asked["compile_config"] = transformers.CompileConfig(backend=BACKEND)
    else:
        model.forward = torch.compile(model.forward, backend=BACKEND)
    got = model.generate(ids, **asked)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert calls()["attention"] == model.config.num_hidden_layers


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "phi"])
def test_tuned_kernels_are_as_near_to_fp32_as_the_stock_model(kind, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    model = build(kind, "cuda", torch.bfloat16)
    exact, step = copy.deepcopy(model).float(), (1, "static", True)
    with tuner.autotune(2, ["tvm"]):
        got = stepped(model, fused(model), *step)
    stock, expected = (stepped(own, own, *step) for own in (model, exact))
    for ours, theirs, right in zip(got, stock, expected, strict=True):
        assert (ours - right).norm() < 1.3 * (theirs - right).norm()
    assert calls()["cached_heads"] == 2
