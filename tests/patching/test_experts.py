"""Mixtures of experts, patched and compiled, against the stock models."""

import copy

import pytest
import torch
import transformers

import tuner
from tools.decode_rate import active_bytes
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


def build(kind, device="cpu", **sizes):
    config = transformers.AutoConfig.for_model(kind, **SMALL | MODELS[kind] | sizes)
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


def _floats(projection):
    w, scale = projection.weight, projection.weight_scale
    w = w if isinstance(w, torch.Tensor) else w.to_dense()
    return w if scale is None else w.float() * scale


@pytest.mark.parametrize(
    ("kind", "conversion", "name"),
    [
        ("qwen3_moe", {"quantize": "int4"}, "int4"),
        ("mixtral", {"quantize": "fp8"}, "fp8"),
        ("deepseek_v3", {"sparsity": "2:4", "prune": True}, "2:4"),
        ("gpt_oss", {"quantize": "mxfp4"}, "mxfp4"),
        ("llama4_text", {"quantize": "int8", "sparsity": "2:4", "prune": True}, "int8 2:4"),
    ],
)
def test_converted_experts_are_the_stock_ones_with_their_values(kind, conversion, name, target):
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 64}
    model = copy.deepcopy(stock := build(kind, target, **sizes).bfloat16())
    assert f"{name} experts" in tuner.patch(model, "experts", **conversion).changed.values()
    ours, theirs = (_block(own).experts for own in (model, stock))
    for own, projection in ours.named_children():
        w = _floats(projection)
        getattr(theirs, own).copy_(w.mT if kind in ("gpt_oss", "llama4_text") else w)
    x = torch.randn(2, 5, 64, device=target).bfloat16()

    def assert_like_stock(model, x):
        got, expected = (_block(own)(x)[0] for own in (model, stock.to(x.dtype)))
        assert (got - expected).norm() < 0.02 * expected.norm()

    assert_like_stock(model, x)
    assert_like_stock(twin := copy.deepcopy(model).cpu().to(target), x)
    tuner.unpatch(twin)
    _block(twin).experts.down_proj.weight.data.view(torch.uint8).zero_()
    twin.load_state_dict(model.state_dict())
    assert_like_stock(twin, x)
    for dtype in (torch.float16, torch.float32):
        assert_like_stock(model.to(dtype), x.to(dtype))


def test_experts_that_cannot_be_converted_say_why():
    model = build("qwen3_moe").bfloat16()
    with pytest.raises(ValueError, match=r"experts cannot be converted: expert 0: w is not 2:4"):
        tuner.patch(build("mixtral", intermediate_size=64).half(), "experts", sparsity="2:4")
    for name, reason in (("int4", "inner size, 40, is no multiple of 64"), ("q8_0", "takes q8_0")):
        with pytest.raises(ValueError, match=f"no layer can be converted; .*{reason}"):
            tuner.patch(model, "experts", quantize=name)
    assert not isinstance(_block(model).experts, tuner.nn.Experts)


def test_converted_experts_refuse_a_checkpoint_that_would_load_as_random_ones(tmp_path):
    tuner.patch(model := build("mixtral").bfloat16(), "experts", quantize="int8")
    with pytest.raises(ValueError, match="save_pretrained cannot save converted experts"):
        model.save_pretrained(tmp_path)
    assert not [*tmp_path.glob("*.safetensors")]
    with pytest.raises(ValueError, match="has been converted already"):
        tuner.patch(model, "experts", quantize="int8")


def test_a_models_active_bytes_have_only_the_chosen_experts():
    model = build("mixtral")
    idle = 100 * 64 + (4 - 2) * 3 * 64 * 48  # the embedding, and two of the four experts
    assert active_bytes(model) == 4 * (model.num_parameters() - idle)
