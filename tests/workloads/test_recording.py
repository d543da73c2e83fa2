"""What is listed from a run on fake tensors, against what a small real model calls."""

import inspect
import json
import re
from collections import Counter

import pytest
import torch
import transformers

import tuner
from tests.patching.test_architectures import LATENT
from tests.patching.test_transformers import SIZES, WINDOWS
from tests.workloads.listed import of_model, request, saved, sizes
from tuner.runtime import dispatch
from tuner.workloads.listing import list_workloads
from tuner.workloads.models.presets import PRESETS, preset_recording
from tuner.workloads.models.recording import record
from tuner.workloads.models.steps import Step

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GROUPED = {"first_k_dense_replace": 1, "n_routed_experts": 32, "moe_intermediate_size": 24}
MAMBA = {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 16}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
MINILM = {
    "model_type": "bert", "architectures": ["BertModel"], "hidden_size": 384,
    "intermediate_size": 1536, "num_attention_heads": 12, "num_hidden_layers": 2,
}  # fmt: skip


@pytest.fixture
def called(monkeypatch):
    """How often each workload has really been called."""
    counts, real = Counter(), dispatch.plain_plan

    def counting(op, call, arguments):
        plan = real(op, call, arguments)
        return lambda *given: counts.update([call.workload]) or plan(*given)

    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    monkeypatch.setattr(dispatch, "plain_plan", counting)
    with torch.no_grad():
        yield counts
    dispatch.DISPATCHER.forget()


def expected(recording, step):
    counts = Counter()
    for call, workload, times in recording.at(step):
        if not (call.experts or call.on_request):
            counts[workload] += times * len(call.paths)
    return counts


def really(name, fields):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SIZES | fields)).eval()
    tuner.patch(model)
    config = json.loads(model.config.to_json_string()) | {"architectures": [name]}
    return model, record(config, "fp32", 1)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Gemma3ForCausalLM", WINDOWS),
        ("MistralForCausalLM", {"sliding_window": 32}),
        ("Qwen3MoeForCausalLM", EXPERTS),
        ("DeepseekV3ForCausalLM", LATENT | GROUPED),
        ("GPT2LMHeadModel", {}),
        ("OPTForCausalLM", {"ffn_dim": 96, "word_embed_proj_dim": 32}),
        ("Mamba2ForCausalLM", MAMBA),
    ],
)
def test_any_step_of_a_decoder_is_known_call_for_call(name, fields, called):
    model, recording = really(name, fields)
    assert not called
    for batch, length, padded in ((1, 4, False), (3, 4, True), (2, 40, False), (2, 40, True)):
        mask = torch.ones(batch, length + 1, dtype=torch.long)
        mask[0, 0] = not padded
        ids = torch.randint(2, 128, (batch, length))
        called.clear()
        output = model(ids, attention_mask=mask[:, :-1], use_cache=True)
        assert called == expected(recording, Step.prefill(batch * length, batch, padded)) != {}
        called.clear()
        taken = inspect.signature(model.forward).parameters
        keyword = next(
            name for name in taken if re.fullmatch("cache(_params)?|past_key_values", name)
        )
        model(ids[:, :1], attention_mask=None if "Mamba" in name else mask, **{keyword: output[1]})
        assert called == expected(recording, Step.decode(batch, length + 1, padded)) != {}


IDS = torch.ones(3, 7, dtype=torch.long)


@pytest.mark.parametrize(
    ("name", "fields", "inputs"),
    [
        ("BertForSequenceClassification", {}, {"input_ids": IDS}),
        ("T5ForConditionalGeneration", T5, {"input_ids": IDS, "decoder_input_ids": IDS}),
        ("ViTModel", {"image_size": 32}, {"pixel_values": torch.zeros(3, 3, 32, 32)}),
    ],
)
def test_so_is_a_step_of_a_model_with_an_encoder(name, fields, inputs, called):
    model, recording = really(name, fields)
    model(**inputs)
    assert called == expected(recording, Step.prefill(21, 3)) != {}


@pytest.mark.parametrize(("preset", "tp"), [*((name, 1) for name in PRESETS), ("llama3.2-1b", 16)])
def test_a_preset_is_what_its_real_model_calls(preset, tp):
    fields = PRESETS[preset] | {"num_hidden_layers": 2}
    assert preset_recording(fields, "bf16", tp) == record(fields, "bf16", tp)


def weights(folder, config):
    return {size[1:] for size in sizes(of_model(saved(folder, config), "gemm"))}


def test_experts_beside_a_dense_mlp_are_listed_with_it(tmp_path):
    text = SIZES | WINDOWS | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}
    listed = of_model(saved(tmp_path, {"model_type": "gemma4", "text_config": text}), rows=[64])
    assert {(64, 8, 2, 64, 24), (64, 128, 64)} <= set(sizes(listed))


def test_experts_that_are_stored_transposed_keep_their_sizes_and_biases(tmp_path):
    config = SIZES | {"model_type": "gpt_oss", "num_local_experts": 8, "intermediate_size": 40}
    listed = of_model(saved(tmp_path, config), layers=["gate_up", "down", "router"])
    assert sizes(listed) == [(4, 80, 64), (4, 64, 40), (8, 8, 64)]
    assert [workload.options for workload in listed] == [{"bias": True}] * 3


def test_a_model_that_also_sees_has_its_head_and_not_its_vision_tower(tmp_path):
    text = SIZES | EXPERTS | {"head_dim": 128, "vocab_size": 1000}
    config = {"model_type": "qwen3_vl_moe", "text_config": text, "vision_config": {"depth": 1}}
    assert weights(tmp_path, config) == {
        (512, 64), (256, 64), (64, 512), (48, 64), (64, 24), (8, 64), (1000, 64),
    }  # fmt: skip
    assert any(w.shape["queries"] == 1 for w in of_model(tmp_path, "attention"))


@pytest.mark.parametrize("architectures", [["BertModel"], None])
def test_an_encoder_has_no_head(tmp_path, architectures):
    folder = saved(tmp_path, MINILM | {"architectures": architectures})
    listed = of_model(folder, rows=[16384])
    assert {size[1:] for size in sizes(w for w in listed if w.op == "gemm")} == {
        (384, 384), (1536, 384), (384, 1536),
    }  # fmt: skip
    assert [str(w) for w in listed if w.op != "gemm"] == [
        "layer_norm 16384x384 bf16",
        "attention 16x12x12x1024x1024x32 bf16",  # no longer sequence fits its 512 positions
    ]


def test_what_patch_skips_is_named_and_not_listed(tmp_path):
    asked, folder = request("gemm"), saved(tmp_path, {"model_type": "gpt2", "n_layer": 1})
    assert sizes(list_workloads(asked, model_names=[str(folder)])) == [(8, 50257, 768)]
    assert "c_attn and 3 more: there is no tuned Conv1D" in asked.notes[0]


def test_a_known_architecture_is_built_under_any_model_type_and_no_remote_code_runs(tmp_path):
    (tmp_path / "theirs.py").write_text("raise SystemExit")
    config = SIZES | LATENT | {
        "model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"],
        "auto_map": {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"},
        "attn_implementation": "owner/kernel", "first_k_dense_replace": 1,
        "n_routed_experts": 384, "moe_intermediate_size": 1 << 24,  # 2.5 TB of weights
    }  # fmt: skip
    assert {(2 << 24, 64), (64, 1 << 24)} <= weights(tmp_path, config)
    with pytest.raises(ValueError, match=r"no model_type 'kimi_k2' and no class 'Kimi'.*never run"):
        weights(tmp_path, config | {"architectures": ["Kimi"]})


def test_a_config_that_transformers_saved_with_an_infinity(tmp_path):
    transformers.Mamba2Config(**SIZES | MAMBA).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["time_step_limit"][1] == {"__float__": "Infinity"}
    assert weights(tmp_path, config) == {(296, 64), (64, 128), (128, 64)}


@pytest.mark.parametrize(
    ("config", "note"),
    [
        ({"model_type": "bros", **SIZES}, "norms are listed, since it does not run.*bbox"),
        (
            {"model_type": "unheard_of", "text_config": {"model_type": "llama", **SIZES}},
            "only its text_config is listed, as a LlamaForCausalLM, since .*unheard_of",
        ),
    ],
)
def test_a_model_that_is_listed_in_part_says_why(tmp_path, config, note):
    asked = request()
    listed = list_workloads(asked, model_names=[str(saved(tmp_path, config))])
    assert {(8, 128, 64), (8, 64, 128), (8, 64)} <= set(sizes(listed))
    assert re.search(note, asked.notes[0])
