"""Mixtures of experts, patched and compiled, against the stock models."""

import copy

import pytest
import torch
import transformers

import tuner
from tuner.patching import experts

SMALL = {
    "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 4, "vocab_size": 100, "pad_token_id": 0, "num_experts_per_tok": 2,
}  # fmt: skip
MODELS = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 40, "head_dim": 16},
    "mixtral": {"num_local_experts": 4, "hidden_act": "gelu_pytorch_tanh"},
    "deepseek_v3": {
        "n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 24,
        "first_k_dense_replace": 0, "kv_lora_rank": 16, "q_lora_rank": 16,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "swiglu_limit": 1.0},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 32},
}  # fmt: skip
IDS = torch.arange(1, 23).view(2, 11)


def build(kind, device="cpu"):
    config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, weight in model.named_parameters():
        if "norm" not in name:
            weight.data.normal_(std=0.2)
    return model.eval().requires_grad_(False).to(device)


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(experts, "moe", lambda *a, **k: made.append(k) or tuner.moe(*a, **k))
    return made


def assert_same(model, stock):
    ids = IDS.to(stock.device)
    torch.testing.assert_close(model(ids).logits, stock(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", MODELS)
def test_generated_kernels_give_the_stock_logits(kind, target, calls, monkeypatch):
    model = copy.deepcopy(stock := build(kind, target))
    assert [*tuner.patch(model, "experts").changed.values()] == ["experts"]
    for name, value in (("ON_MISS", "error"), ("BACKENDS", "tvm")):
        monkeypatch.setenv(f"TUNER_{name}", value)
    with tuner.autotune(1, ["tvm"]):
        assert_same(model, stock)
    assert len(calls) == 1


def _block(model):
    layer = model.model.layers[0]
    return getattr(layer, "mlp", None) or layer.feed_forward


def _double(module, given, result):
    return result * 2


@pytest.mark.parametrize(
    ("kind", "change", "is_tuned"),
    [
        ("qwen3_moe", lambda e: setattr(e, "act_fn", torch.nn.ReLU()), True),
        ("qwen3_moe", lambda e: setattr(e, "act_fn", torch.nn.Tanh()), False),
        ("qwen3_moe", lambda e: e.act_fn.register_forward_hook(_double), False),
        ("qwen3_moe", lambda e: e.down_proj.mul_(3), True),
        ("qwen3_moe", lambda e: e.requires_grad_(), False),
        ("gpt_oss", lambda e: setattr(e, "limit", 0.25), True),
        ("gpt_oss", lambda e: setattr(e, "alpha", 1.0), False),
        ("llama4_text", lambda e: e.register_forward_hook(_double), False),
        ("llama4_text", lambda e: setattr(e, "act_fn", torch.nn.Sigmoid()), False),
    ],
)
def test_a_later_change_gives_what_the_stock_model_does(kind, change, is_tuned, calls):
    model = copy.deepcopy(stock := build(kind))
    tuner.patch(model)
    model(IDS)
    for own in (model, stock):
        change(_block(own).experts)
    with torch.enable_grad():
        assert_same(model, stock)
    assert len(calls) == 1 + is_tuned


def test_a_users_implementation_is_left_alone(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "mine", lambda _, x, *routing: x)
    (stock := build("mixtral")).config._experts_implementation = "mine"
    report = tuner.patch(model := copy.deepcopy(stock))
    assert "implementation of its own" in report.skipped["model.layers.0.mlp.experts"]
    assert_same(model, stock)
