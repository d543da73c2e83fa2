"""`tuner.patch` on transformers' own classes, built from configs."""

import copy
import json
from functools import partial

import pytest
import torch
import transformers

import tuner
from tools import model_speed
from tools.model_speed import cache_keyword
from tuner.ops import stored_workload
from tuner.runtime.lookup import nearest
from tuner.runtime.misses import flush_misses
from tuner.search_db import Database
from tuner.workloads.entries import Request
from tuner.workloads.listing import list_workloads

SIZES = {
    "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": 16, "num_hidden_layers": 2, "vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": None, "initializer_range": 0.2,
}  # fmt: skip
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gemma3_text": WINDOWS,
    "mistral": {"sliding_window": 6},
    "phi3": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": 1.0},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


def build(family, device="cpu", implementation=None, **fields):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name or "sinks" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return model.to(device).eval()


def patched(stock):
    model = copy.deepcopy(stock)
    return model, tuner.patch(model)


def prompts(batch, length, padding=(), device="cpu"):
    ids = torch.randint(2, 128, (batch, length), device=device)
    mask = torch.ones_like(ids)
    for row, count in enumerate(padding):
        mask[row, :count] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generated(model, inputs, cache="dynamic", steps=4):
    """The logits of each step."""
    asked = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    done = model.generate(
        **inputs, max_new_tokens=steps, cache_implementation=cache, disable_compile=True, **asked
    )
    return torch.stack(done.logits)


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_and_a_search_of_the_model_lists_every_call(family, fallbacks, db):
    stock = build(family)
    model, report = patched(stock)
    assert {"linear", "norm", "attention"} <= set(report.changed.values())
    is_mixture = family in ("qwen3_moe", "gpt_oss")
    assert {"router" if is_mixture else "mlp"} == {"router", "mlp"} & {*report.changed.values()}
    left = {name.rpartition(".")[2] for name in report.skipped}
    assert left == {"embed_tokens", *["mlp"] * (family == "gpt_oss")}  # which only holds others
    for inputs in (prompts(1, 1), prompts(1, 5), prompts(3, 9), prompts(3, 11, (0, 4, 10))):
        seen = inputs["attention_mask"].bool()
        assert_near(model(**inputs).logits[seen], stock(**inputs).logits[seen])
        for cache in ("dynamic", "static"):
            assert_near(generated(model, inputs, cache), generated(stock, inputs, cache))
    assert fallbacks == []

    stock.config.save_pretrained(db.parent)
    listed = list_workloads(Request("cpu", via=["patch"]), model_names=[str(db.parent)])
    flush_misses()
    with Database(db) as database:
        called = [stored_workload(workload) for _, workload, _ in database.misses()]
    assert {"gemm", "rms_norm", "attention"} <= {workload.op for workload in called}
    for workload in called:
        alike = [
            w.shape for w in listed if w.op == workload.op and w.resized(workload.shape) == workload
        ]
        assert nearest(workload, alike), str(workload)


@pytest.mark.slow
def test_after_a_search_it_runs_on_generated_kernels_alone(target, run, db, monkeypatch):
    square = {"intermediate_size": 64, "vocab_size": 64, "num_key_value_heads": 4}
    stock = build("llama", target, **square, max_position_embeddings=8)
    stock.config.save_pretrained(db.parent)
    flags = ("--target", target, "--dtype", "fp32", "--backend", "tvm", "--trials", 1)
    run("search", "--model", db.parent, "--via", "patch", "--m", "1,8", *flags)
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    (model, _), inputs = patched(stock), prompts(1, 6, (2,), target)
    inputs["input_ids"] //= 2
    for cache in ("dynamic", "static"):
        assert_near(generated(model, inputs, cache), generated(stock, inputs, cache))


def test_keys_and_ties_are_kept_and_it_can_be_undone():
    stock, inputs = build("llama"), prompts(2, 7)
    model, _ = patched(stock)
    assert list(model.state_dict()) == list(stock.state_dict())
    model.double().float().load_state_dict(stock.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_near(model(**inputs).logits, stock(**inputs).logits)
    tuner.unpatch(model)
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss"])
def test_right_padded_and_packed_batches(family, calls):
    stock, ids = build(family), prompts(2, 9)["input_ids"]
    model, _ = patched(stock)
    for first in ([1] * 5 + [0] * 4, [0, 1, 0] + [1] * 6):
        given = {"input_ids": ids, "attention_mask": torch.tensor([first, [1] * 9])}
        assert_near(model(**given).logits, stock(**given).logits)
        assert_near(generated(model, given, steps=2), generated(stock, given, steps=2))
    assert (calls["attention"], calls["paged_attention"]) == (12, 0)
    places = torch.tensor([[0, *range(8)], [0, 1, 2, 3, 0, 1, 2, 3, 4]])
    given = {"input_ids": ids, "position_ids": places, "use_cache": False}
    assert_near(model(**given).logits, stock(**given).logits)
    assert calls["attention"] + calls["paged_attention"] == 14
    assert calls["paged_attention"] == 2 or family == "gpt_oss"  # whose masks ignore packing


def test_other_masks_go_to_sdpa(fallbacks):
    stock, ids = build("llama"), prompts(2, 8)["input_ids"]
    given = {"attention_mask": torch.ones(2, 1, 8, 8, dtype=torch.bool)}
    assert_near(patched(stock)[0](ids, **given).logits, stock(ids, **given).logits)
    assert len(fallbacks) == 2


def test_a_cache_is_continued_with_several_tokens(fallbacks):
    stock, inputs = build("gemma3_text"), prompts(2, 12, (3,))
    results = []
    for model in (patched(stock)[0], stock):
        first = model(**{name: tensor[:, :8] for name, tensor in inputs.items()})
        rest = inputs | {"input_ids": inputs["input_ids"][:, 8:]}
        results.append(model(**rest | {cache_keyword(model): first[1]}).logits)
    assert_near(*results)
    assert fallbacks == []


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_eager_attention_still_gives_its_weights_to_whoever_asks(family, calls):
    stock, inputs, seen = build(family), prompts(2, 6), []
    model, _ = patched(stock)
    assert_near(*(each(**inputs, output_attentions=True).attentions for each in (model, stock)))
    assert not calls["attention"]
    model.model.layers[0].self_attn.register_forward_hook(lambda *given: seen.append(given[2][1]))
    model(**inputs)
    assert (seen[0].shape, calls["attention"]) == ((2, 4, 6, 6), 1)


def test_one_layers_attention_can_be_left_out(calls):
    model = build("llama")
    assert "left out" in tuner.patch(model, exclude="layers.1").skipped["model.layers.1.self_attn"]
    model(**prompts(1, 4))
    assert calls["attention"] == 1


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_static_decode_step_compiles_whole(family):
    stock, inputs = build(family), prompts(2, 4, (1,))
    model, graphs = patched(stock)[0], []
    whole = torch.compile(
        model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    eager, expected = model.forward, generated(stock, inputs, "static", 2)
    model.forward = lambda **given: (whole if given["input_ids"].shape[1] == 1 else eager)(**given)
    assert_near(generated(model, inputs, "static", 2), expected)
    (graph,) = graphs
    assert graph.count("torch.ops.tuner.attention") == 2
    assert graph.count("torch.ops.tuner.gemm") == 15
    assert graph.count("torch.ops.tuner.rms_norm") == (5 if family == "llama" else 13)
    assert (
        graph.count("torch.ops.tuner.swiglu" if family == "llama" else "torch.ops.tuner.gelu") == 2
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_decoding_replays_from_a_cuda_graph(family, fallbacks):
    stock, ids = build(family, "cuda", sliding_window=16), prompts(2, 8, device="cuda")["input_ids"]
    model, cache = patched(stock)[0], transformers.StaticCache(stock.config, 16)
    model = partial(model, **{cache_keyword(model): cache})
    model(ids[:, :4])
    token, graph = ids[:, 4:5].clone(), torch.cuda.CUDAGraph()
    model(token)
    place = torch.tensor([[5]], device="cuda")
    with torch.cuda.graph(graph):
        logits = model(token, position_ids=place).logits
    token.copy_(ids[:, 5:6])
    graph.replay()
    assert_near(logits[:, 0], stock(ids[:, :6]).logits[:, -1])
    assert fallbacks == []


@pytest.mark.gpu
def test_a_captured_prefill_calls_what_an_eager_one_does(db):
    stock, ids = build("llama", "cuda"), prompts(2, 8, device="cuda")["input_ids"]
    model, graph = patched(stock)[0], torch.cuda.CUDAGraph()
    model(ids)
    with torch.cuda.graph(graph):
        logits = model(ids).logits
    graph.replay()
    assert_near(logits, stock(ids).logits)
    flush_misses()
    with Database(db) as database:
        called = [workload for _, workload, _ in database.misses() if workload["op"] == "attention"]
    assert [workload["options"] for workload in called] == [{"causal": True}]


@pytest.mark.slow
def test_the_benchmark_times_each_case(target, db, monkeypatch, capsys):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    build(
        "llama", intermediate_size=64, vocab_size=64, num_key_value_heads=4
    ).config.save_pretrained(db.parent)
    asked = {"batch": [1], "context": 8, "prompt": 8, "dtype": "fp32", "trials": 1, "rounds": 1}
    model_speed.main(str(db.parent), **asked, sides="patched,fused", target=target, format="json")
    rows = json.loads(capsys.readouterr().out)
    assert [row["case"] for row in rows] == ["decode, batch 1", "prefill, 8"]
    assert all(row["fused_ms"] > 0 and row["patched_ms"] > 0 for row in rows)
    assert all(row["fused_error"] < 1e-3 and row["patched_error"] < 1e-3 for row in rows)
