"""Mixtures of experts through the backend, stock and patched."""

import copy
from collections import defaultdict

import pytest
import torch
from torch.nn import functional
from transformers.integrations import moe as interface

import tuner
from tests.graph.helpers import calls, fused
from tests.patching.test_experts import MODELS, _block, assert_same, build
from tests.patching.test_routers import router_in, with_bias

ROUTING = {"topk", "sort", "bmm", "_grouped_mm", "grouped_mm_fallback", "scatter", "gather"}


def stock_of(kind, implementation="grouped_mm", device="cpu"):
    model = with_bias(build(kind, device))
    if kind != "llama4_text":
        model.set_experts_implementation(implementation)
    return model


def block_of(*given):
    return _block(stock_of(*given))


def assert_block_same(block, tokens=(8,), **options):
    compiled = fused(block, **options)
    for count in tokens:
        x = torch.randn(1, count, 64, device=router_in(block).weight.device)
        torch.testing.assert_close(compiled(x), block(x), rtol=1e-4, atol=1e-4)


def taken():
    return {"moe", "topk_gating"} & calls().keys()


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kind", MODELS)
def test_a_stock_model_compiles_as_one_graph(kind):
    stock = stock_of(kind)
    assert_same(fused(stock), stock)
    report = tuner.fusions()[-1]
    ops = defaultdict(set)
    for module, workload in report.calls:
        ops[module.rpartition(".")[2]].add(workload.op)
    assert ops.get("gate", ops.get("router")) == {"gemm", "topk_gating"}
    assert ops.get("experts", ops.get("feed_forward")) == {"moe"}
    shared = ops.get("shared_experts", ops.get("shared_expert"))
    assert shared == ({"fused_gemm"} if kind in ("deepseek_v3", "llama4_text") else None)
    assert not (ROUTING - {"bmm"}) & report.left.keys()  # gpt-oss's attention has its own bmm


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_a_patched_block_compiles_as_one_graph(kind):
    block, x = copy.deepcopy(stock := block_of(kind, "eager")), torch.randn(1, 8, 64)
    tuner.patch(block)
    torch.testing.assert_close(fused(block)(x), stock(x), rtol=1e-4, atol=1e-4)
    assert taken() == {"moe", "topk_gating"}


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_one_graph_takes_any_number_of_tokens(kind):
    block, before = block_of(kind, "batched_mm"), tuner.fusions()[-1:]
    assert_block_same(block, (8, 4, 13), dynamic=True)
    assert taken() == {"moe", "topk_gating"}
    assert not ROUTING & tuner.fusions()[-1].left.keys()
    assert [*map(id, tuner.fusions()[-2:-1])] == [*map(id, before)]


@pytest.mark.usefixtures("uncompiled")
def test_a_bf16_block_casts_neither_its_routers_weight_nor_its_routing():
    block, x = block_of("deepseek_v3").bfloat16(), torch.randn(1, 8, 64).bfloat16()
    torch.testing.assert_close(fused(block)(x), block(x), rtol=0.05, atol=0.1)
    report = tuner.fusions()[-1]
    assert "gemm 8x8x64 bf16 out_dtype=fp32" in {str(own) for _, own in report.calls}
    assert taken() == {"moe", "topk_gating"}
    assert not report.left


def test_inductor_compiles_a_stock_block(target):
    assert_block_same(block_of("qwen3_moe", "grouped_mm", target))
    assert taken() == {"moe", "topk_gating"}


def _double(module, given, result):
    return result * 2


def _shift_ids(module, given, result):
    result[2].add_(1).remainder_(4)


def _double_products(block, monkeypatch):
    real = interface._grouped_linear
    monkeypatch.setattr(interface, "_grouped_linear", lambda *a, **k: real(*a, **k) * 2)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("kind", "change", "expected"),
    [
        ("qwen3_moe", lambda b, _: b.experts.register_forward_hook(_double), "moe topk_gating"),
        ("mixtral", lambda b, _: setattr(b.experts, "act_fn", torch.nn.ReLU()), "moe topk_gating"),
        ("qwen3_moe", lambda b, _: b.experts.act_fn.register_forward_hook(_double), ""),
        ("qwen3_moe", _double_products, ""),
        ("mixtral", lambda b, _: b.gate.register_forward_hook(_shift_ids), "moe"),
        ("mixtral", lambda b, _: tuner.patch(b, "experts"), "moe topk_gating"),
        ("gpt_oss", lambda b, _: setattr(b.experts, "alpha", 1.0), ""),
        ("llama4_text", lambda b, _: b.experts.register_forward_hook(_double), ""),
        ("llama4_text", lambda b, _: setattr(b.experts, "act_fn", torch.nn.Sigmoid()), ""),
    ],
)
def test_a_changed_block_gives_its_own_result(kind, change, expected, monkeypatch):
    change(block := block_of(kind), monkeypatch)
    assert_block_same(block)
    assert taken() == {*expected.split()}


@pytest.mark.usefixtures("uncompiled")
def test_a_top_k_that_feeds_no_experts_stays_torchs():
    x, w = torch.randn(8, 64), torch.randn(10, 64)
    fused(lambda x: functional.linear(x, w).softmax(-1).topk(3))(x)
    assert "topk" in tuner.fusions()[-1].left and not taken()
