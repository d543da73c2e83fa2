"""The backend on attention's variants, and on writes to a paged cache."""

from unittest.mock import Mock

import pytest
import torch

import tuner
from tests.graph.helpers import assert_same, build, calls, fused, options_of, stepped
from tests.patching.test_architectures import LATENT
from tests.patching.test_transformers import WINDOWS
from tuner.frontend.graph import sdpa

MODELS = {
    "gemma2": ("softcap", WINDOWS | {"attn_logit_softcapping": 0.5}),
    "gpt_oss": ("sinks", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": ("v_dim", LATENT | {"v_head_dim": 8}),
}


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("kind", "new", "cache", "is_patched"),
    [
        ("gemma2", 21, None, False),
        ("gpt_oss", 1, "dynamic", False),
        ("deepseek_v3", 21, None, False),
        ("gpt_oss", 1, "static", True),
    ],
)
@pytest.mark.slow
def test_a_models_variant_reaches_the_kernel(kind, new, cache, is_patched):
    option, fields = MODELS[kind]
    model, padded = build(kind, **fields), not is_patched
    expected = stepped(model, model, new, cache, padded)[0]
    if is_patched:
        tuner.patch(model)
    got = stepped(model, fused(model), new, cache, padded)[0]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert calls()["attention"] == 2
    assert all(option in options for options in options_of("attention"))


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(("kind", "fields"), [("llama", {}), ("gemma2", MODELS["gemma2"][1])])
def test_a_packed_batch_reaches_the_kernels(kind, fields, target, monkeypatch):
    model, ids = build(kind, target, **fields), torch.randint(96, (2, 21), device=target)
    forward, places = fused(model), torch.arange(42, device=target).view(2, 21)

    def check(positions):
        given = {"position_ids": positions, "use_cache": False}
        expected = model(ids, **given).logits
        torch.testing.assert_close(forward(ids, **given).logits, expected, rtol=1e-4, atol=1e-4)

    monkeypatch.setattr(sdpa, "starts_of", found := Mock(wraps=sdpa.starts_of))
    check(places)
    check(places % 17)
    assert calls()["attention"] == found.call_count == 2  # once a call, and not once a layer
    monkeypatch.setattr(sdpa, "starts_of", lambda _: None)  # as in a CUDA graph
    check(places % 17)


@pytest.mark.usefixtures("uncompiled")
def test_a_direct_call_keeps_its_variant():
    def attend(q, k, sinks):
        changes = {"score_mod": "score-table(head,0)*key", "score_table": sinks, "softcap": 2.0}
        return tuner.attention(q, k.to(torch.float8_e4m3fn), k[..., :4].to(torch.float8_e4m3fn),
                               causal=True, sinks=sinks, k_scale=0.5, **changes)  # fmt: skip

    assert_same(attend, *torch.randn(2, 1, 2, 5, 8), torch.rand(2))
    assert calls() == {"attention": 1}


@pytest.mark.parametrize("keeps_k", [False, True])
def test_rope_and_the_write_to_a_paged_cache_are_one_call(keeps_k, target, request):
    if keeps_k:
        request.getfixturevalue("uncompiled")

    def step(qkv, angles, cache, slots, table, lens):
        q, k, v = qkv.split([4, 2, 2], 1)
        q, k = tuner.rope(q, k, angles.cos(), angles.sin())
        tuner.append_kv(k, v, cache[0], cache[1], slots)
        return tuner.paged_attention(q, cache[0], cache[1], table, lens), k if keeps_k else None

    with torch.device(target):
        qkv, angles, cache = torch.randn(3, 8, 16), torch.randn(3, 8), torch.randn(2, 4, 2, 2, 16)
        places = [*map(torch.tensor, ([2, -1, 7], [[0, 1], [2, 0], [3, 0]], [3, 0, 2]))]
    expected, ours = step(qkv, angles, stock := cache.clone(), *places), cache.clone()
    torch.testing.assert_close((fused(step)(qkv, angles, ours, *places), ours), (expected, stock))
    assert not torch.equal(ours, cache)
    assert calls() == {"append_kv" if keeps_k else "rope_append_kv": 1}
