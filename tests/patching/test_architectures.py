"""Models that branch on their attention's name, or pass it more than the kernel takes."""

import copy
import json

import pytest
import torch
import transformers

import tuner
from tests.patching.test_transformers import (
    SIZES,
    WINDOWS,
    assert_near,
    build,
    generated,
    patched,
    prompts,
)
from tools import batch_rate
from tuner.patching.attention import batching, ragged

LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8, "head_dim": 8, "v_head_dim": 16, "first_k_dense_replace": 2,
}  # fmt: skip
SHARED_KV = {
    "num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 6, "global_head_dim": 16,
    "layer_types": WINDOWS["layer_types"] * 2, "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
}  # fmt: skip
SPARSE = LATENT | {"index_topk": 3, "index_n_heads": 2, "index_head_dim": 16}


def tuned(stock, how):
    model = copy.deepcopy(stock)
    if how == "patch":
        tuner.patch(model)
    else:
        model.set_attn_implementation(tuner.register_attention())
    return model


@pytest.mark.parametrize("how", ["patch", "name"])
def test_shared_kv_layers_drop_queries_as_in_the_stock_model(how, calls):
    stock, inputs = build("gemma4_text", **SHARED_KV), prompts(1, 5)
    model = tuned(stock, how)
    assert_near(*(each(**inputs, logits_to_keep=4).logits for each in (model, stock)))
    assert_near(*(generated(each, inputs, "static") for each in (model, stock)))
    looked_up = {"input_ids": inputs["input_ids"].repeat(1, 2), "prompt_lookup_num_tokens": 3}
    assert_near(*(generated(each, looked_up, None) for each in (model, stock)))
    assert calls["attention"]


@pytest.mark.parametrize("how", ["patch", "name"])
def test_sparse_attention_keeps_its_selection(how):
    stock, inputs = build("deepseek_v32", **SPARSE), prompts(2, 9)
    assert_near(tuned(stock, how)(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("deepseek_v3", LATENT | {"v_head_dim": 8}, None),
        ("gpt_oss", {}, None),
        ("deepseek_v3", LATENT, None),
        ("deepseek_v32", SPARSE, "takes indices"),
        ("doge", {}, "mask of its own"),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, "does not call"),
        ("gpt2", {}, None),
    ],
)
def test_attention_is_reported_as_changed_only_if_it_reaches_the_kernel(
    family, fields, reason, calls
):
    stock, inputs = build(family, **fields), prompts(2, 9, (3,))
    model, report = patched(stock)
    assert_near(model(**inputs).logits, stock(**inputs).logits)
    assert calls["attention"] == list(report.changed.values()).count("attention")
    assert calls["attention"] == (0 if reason else 2)
    assert reason is None or any(reason in each for each in report.skipped.values())


def test_an_encoder_with_an_additive_mask_is_reported_as_skipped():
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model("layoutlm", **SIZES)
    )
    assert "additive" in tuner.patch(model).skipped["encoder.layer.0.attention.self"]


def test_an_unknown_argument_goes_to_sdpa(fallbacks):
    model, inputs = patched(build("llama"))[0], prompts(1, 5)
    model(**inputs, novelty=None)
    assert not fallbacks
    model(**inputs, novelty=1)
    assert len(fallbacks) == 2


def test_the_name_patches_attention_until_another_is_chosen(calls):
    model, inputs = build("llama", implementation=tuner.register_attention()), prompts(2, 5, (1,))
    ours = model(**inputs).logits
    assert calls == {"attention": 2}
    model.set_attn_implementation("sdpa")
    assert_near(ours, model(**inputs).logits)
    assert calls == {"attention": 2}


def test_a_config_that_is_given_the_name_directly_is_still_right():
    stock, inputs = build("gemma4_text", **SHARED_KV), prompts(1, 5)
    model = copy.deepcopy(stock)
    model.config._attn_implementation = tuner.register_attention()
    assert_near(*(each(**inputs, logits_to_keep=4).logits for each in (model, stock)))


def test_a_patched_model_follows_a_switch_of_implementation(calls):
    model, inputs = patched(build("llama"))[0], prompts(2, 5)
    model.set_attn_implementation("eager")
    assert len(model(**inputs, output_attentions=True).attentions) == 2
    assert not calls["attention"]
    model.set_attn_implementation("sdpa")
    model(**inputs)
    assert calls["attention"] == 2


def batched(model, **limits):
    """More tokens than a step takes, so that steps mix parts of prompts with decoding."""
    settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    limits = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16, **limits)
    done = model.generate_batch(
        [[5, 6, 7, 8], [9, 10], [*range(20, 45)]], settings, continuous_batching_config=limits,
        progress_bar=False,
    )  # fmt: skip
    return sorted((each.prompt_ids, each.generated_tokens) for each in done.values())


@pytest.mark.parametrize(
    ("family", "how"), [("llama", "patch"), ("gemma3_text", "name"), ("gpt_oss", "name")]
)
def test_continuous_batching_gives_the_stock_tokens(family, how, calls, fallbacks):
    expected = batched(stock := build(family))
    assert [len(new) for _, new in expected] == [4, 4, 4]
    assert batched(tuned(stock, how)) == expected
    assert calls["paged_attention"] >= 8 and not fallbacks


@pytest.mark.parametrize(("page_size", "in_place"), [(256, True), (16, True), (8, False)])
def test_continuous_batching_gathers_only_pages_that_kernels_cannot_read(
    page_size, in_place, monkeypatch
):
    stock, gathers, gather = build("llama"), [], batching.Gather.result.func
    expected = batched(stock, page_size=page_size)
    monkeypatch.setattr(batching.Gather.result, "func", lambda g: gathers.append(g) or gather(g))
    assert batched(tuned(stock, "patch"), page_size=page_size) == expected
    assert bool(gathers) != in_place


def test_all_layers_of_a_step_have_one_workload(monkeypatch):
    shapes, attend = [], ragged.paged_attention

    def recorded(*given, **named):
        shapes.append([own.shape for own in given])
        return attend(*given, **named)

    monkeypatch.setattr(ragged, "paged_attention", recorded)
    batched(tuned(build("llama"), "patch"))
    assert shapes and shapes[::2] == shapes[1::2]


def test_continuous_batching_serves_a_model_that_changes_its_cached_keys(monkeypatch):
    def flipped(*given, **named):
        keys, values = update(*given, **named)
        keys.neg_()
        return keys, values

    stock = build("llama")
    model, plain, update = (
        tuned(stock, "patch"),
        batched(stock),
        batching.PagedAttentionCache.update,
    )
    monkeypatch.setattr(batching.PagedAttentionCache, "update", flipped)
    assert batched(model) == batched(stock) != plain


def test_continuous_batching_reads_the_slots_that_a_hook_has_chosen():
    def shuffle(module, args, given):
        for index in given.get("read_index", ()):
            index.copy_(index.flip(0))

    plain = batched(stock := build("llama"))
    stock.model.layers[1].register_forward_pre_hook(shuffle, with_kwargs=True)
    assert batched(tuned(stock, "patch")) == batched(stock) != plain


def test_continuous_batching_takes_memory_that_cannot_be_sealed(calls, fallbacks):
    """NumPy's stands for the pinned memory that transformers uses on a machine with a GPU."""

    def move(module, args, given):
        if given.get("read_index"):
            given["attention_mask"] = torch.from_numpy(given["attention_mask"].numpy().copy())
            given["read_index"] = [torch.from_numpy(t.numpy().copy()) for t in given["read_index"]]
        return args, given

    expected, model = batched(stock := build("llama")), tuned(stock, "patch")
    for layer in model.model.layers:
        layer.register_forward_pre_hook(move, with_kwargs=True)
    assert batched(model) == expected
    assert calls["paged_attention"] >= 8 and not fallbacks


def test_continuous_batching_obeys_a_mask_that_a_hook_has_edited(fallbacks):
    def show_all(module, args, given):
        if given["attention_mask"] is not None:
            given["attention_mask"].zero_()

    plain = batched(stock := build("llama"))
    stock.model.layers[1].register_forward_pre_hook(show_all, with_kwargs=True)
    assert batched(model := tuned(stock, "patch")) == batched(stock) != plain
    assert {*fallbacks} == {model.model.layers[1].self_attn}


def test_the_batch_benchmark_times_both_sides(db, capsys):
    build("llama").config.save_pretrained(db.parent)
    batch_rate.main(str(db.parent), 2, 5, 2, rounds=1, target="cpu", format="json")
    (row,) = json.loads(capsys.readouterr().out)
    assert row["speed_up"] == pytest.approx(row["patched"] / row["stock"])
