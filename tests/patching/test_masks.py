"""A mask's bounds are used only for as long as nothing has written to the mask."""

import copy

import pytest
import torch
import transformers
from transformers.masking_utils import create_causal_mask

from tests.patching.test_transformers import assert_near, build, patched, prompts
from tools.model_speed import cache_keyword

EDITS = {
    "index": lambda mask: mask.__setitem__((..., 2), False),
    "view": lambda mask: mask[0, 0, :, 2].zero_(),
    "data": lambda mask: mask.data[..., 2].zero_(),
    "new data": lambda mask: setattr(mask, "data", torch.ones_like(mask)),
    "numpy": lambda mask: mask.numpy()[..., 2].fill(False),
    "transpose": lambda mask: mask.transpose_(2, 3),
}


def edit_before_last_layer(model, edit):
    def hook(module, args, given):
        edit(given["attention_mask"])

    model.model.layers[-1].register_forward_pre_hook(hook, with_kwargs=True)


def decoder(model, ids):
    """A step on a static cache, whose mask is made even when nothing is padded."""
    cache = transformers.StaticCache(model.config, 8)
    given = {cache_keyword(model): cache}
    model(ids[:, :5], **given)
    return given | {"input_ids": ids[:, 5:6], "position_ids": ids.new_full((1, 1), 5)}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_a_hook_edits_the_mask_in_place(edit, mode, target, fallbacks):
    if (edit, target) == ("numpy", "cuda"):
        pytest.skip("NumPy cannot share a GPU's memory")
    stock, inputs = build("llama", target), prompts(2, 7, (1,), target)
    model, unedited = patched(stock)[0], stock(**inputs).logits
    for each in (model, stock):
        edit_before_last_layer(each, EDITS[edit])
    with mode():
        ours, expected = model(**inputs).logits, stock(**inputs).logits
    assert not torch.allclose(expected, unedited, atol=0.01)
    assert_near(ours, expected)
    assert fallbacks == [model.model.layers[-1].self_attn]


def test_a_hook_that_only_reads_the_mask_keeps_the_kernel(fallbacks):
    model, counts = patched(build("llama"))[0], []
    edit_before_last_layer(model, lambda mask: counts.append(int(mask.sum())))
    model(**prompts(1, 4, (1,)))
    assert (counts, fallbacks) == ([6], [])


def test_rows_that_share_memory_in_the_stock_mask_still_do():
    stock, ids = build("llama"), prompts(2, 7)["input_ids"]
    results = []
    for model in (patched(stock)[0], stock):
        given = decoder(model, ids)
        edit_before_last_layer(model, EDITS["view"])
        results.append(model(**given).logits)
    assert_near(*results)


@pytest.mark.parametrize("edit", ["index", "data"])
def test_a_compiled_hook_edits_the_mask(edit):
    stock, ids = build("llama"), prompts(1, 7)["input_ids"]
    model, graphs = patched(stock)[0], []
    given = [decoder(each, ids) for each in (model, stock)]
    for each in (model, stock):
        edit_before_last_layer(each, EDITS[edit])
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    assert_near(compiled(**given[0]).logits, stock(**given[1]).logits)
    assert graphs[0].count("torch.ops.tuner.attention") == 1


def test_a_mask_is_edited_before_it_enters_a_graph():
    stock, inputs = build("llama", num_hidden_layers=1), prompts(2, 7, (1,))
    model, graphs, ids = patched(stock)[0], [], inputs["input_ids"]
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    embeds = torch.empty(2, 7, 0)
    mask = create_causal_mask(model.config, embeds, inputs["attention_mask"], None)
    for edit in (copy.deepcopy, EDITS["data"]):
        edit(mask)
        given = {"attention_mask": mask, "use_cache": False}
        assert_near(compiled(ids, **given).logits, stock(ids, **given).logits)
    assert [graph.count("torch.ops.tuner.attention") for graph in graphs] == [1, 0]


@pytest.mark.gpu
def test_a_hook_edits_the_mask_under_capture(fallbacks):
    stock, ids = build("llama", "cuda"), prompts(1, 7, device="cuda")["input_ids"]
    model, graph = patched(stock)[0], torch.cuda.CUDAGraph()
    warm_up, ours, theirs = (decoder(each, ids) for each in (model, model, stock))
    for each in (model, stock):
        edit_before_last_layer(each, EDITS["data"])
    model(**warm_up)
    fallbacks.clear()
    with torch.cuda.graph(graph):
        logits = model(**ours).logits
    graph.replay()
    assert_near(logits, stock(**theirs).logits)
    assert len(fallbacks) == 1


@pytest.mark.gpu
def test_generate_compiles_its_decoding_with_our_attention():
    stock, inputs = build("llama", "cuda"), prompts(2, 7, (2,), "cuda")
    model, _ = patched(stock)
    asked = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    torch._dynamo.utils.counters.clear()
    ours = model.generate(**inputs, **asked, cache_implementation="static")
    assert_near(torch.stack(ours.logits), torch.stack(stock.generate(**inputs, **asked).logits))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
