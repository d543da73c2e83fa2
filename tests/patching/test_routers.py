"""Patched routers, against the stock ones."""

import copy
import pickle
from functools import cache

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import tuner
from tests.patching.test_experts import IDS, MODELS, SMALL, assert_same, build
from tuner.patching import routers

GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
OTHERS = {
    "qwen2_moe": {"num_experts": 6},
    "olmoe": {"num_experts": 6, "norm_topk_prob": True},
    "glm4_moe": {"n_routed_experts": 8, "first_k_dense_replace": 0},  # it keeps its one group
    "granitemoe": {"num_local_experts": 4},
    "deepseek_v2": GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
}


@pytest.fixture
def gatings(monkeypatch):
    made = []

    def counted(*given, **options):
        made.append(options)
        return tuner.topk_gating(*given, **options)

    monkeypatch.setattr(routers, "topk_gating", counted)
    return made


def router_in(model):
    return next(own for own in model.modules() if type(own).__name__.endswith("Router"))


def with_bias(model):
    """`build` leaves the selection bias at zero."""
    for bias in router_in(model).buffers():
        bias.normal_(std=0.3)
    return model


@cache
def _stock(kind):
    if kind in MODELS:
        return router_in(with_bias(build(kind)))
    config = transformers.AutoConfig.for_model(kind, **SMALL | OTHERS[kind])
    with torch.device("meta"):
        router = router_in(transformers.AutoModelForCausalLM.from_config(config))
    for tensor in router.to_empty(device="cpu").state_dict().values():
        tensor.normal_(std=0.2)
    return router.requires_grad_(False)


def pair_of(kind, dtype=torch.float32):
    ours, stock = (copy.deepcopy(_stock(kind)).to(dtype) for _ in range(2))
    assert tuner.patch(ours).changed == {"": "router"}
    return ours, stock


def by_expert(results):
    """Weights and ids in the order of the ids."""
    ids = next((own for own in results if not own.is_floating_point()), None)
    if ids is None:
        return results
    return [own.gather(-1, ids.argsort()) if own.shape == ids.shape else own for own in results]


def assert_routes_alike(ours, stock, x=None):
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0)) if x is None else x
    got, expected = ours(x), stock(x)
    assert type(got) is type(expected)
    limit = 1e-5 if x.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(by_expert(got), by_expert(expected), rtol=limit, atol=limit)


@pytest.mark.parametrize("kind", MODELS)
def test_a_patched_model_gives_the_stock_logits_and_router_logits(kind, gatings):
    model = copy.deepcopy(stock := with_bias(build(kind)))
    kinds = [*(changed := tuner.patch(model).changed).values()]
    assert (kinds.count("router"), kinds.count("experts")) == (1, 1)
    shared = [own for name, own in changed.items() if name.endswith(("_expert", "shared_experts"))]
    assert shared == ["mlp"] * (kind in ("deepseek_v3", "llama4_text"))
    assert_same(model, stock)
    got, expected = (own.model(IDS, output_router_logits=True) for own in (model, stock))
    torch.testing.assert_close(got.get("router_logits"), expected.get("router_logits"))
    assert len(gatings) == 2


def test_generated_kernels_route_as_the_stock_router(target, monkeypatch):
    ours, stock = (own.to(target) for own in pair_of("deepseek_v3"))
    for name, value in (("ON_MISS", "error"), ("BACKENDS", "tvm")):
        monkeypatch.setenv(f"TUNER_{name}", value)
    with tuner.autotune(1, ["tvm"]):
        assert_routes_alike(ours, stock, torch.randn(9, 64, device=target))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [*MODELS, *OTHERS])
def test_a_router_returns_the_stock_tuple(kind, dtype, gatings):
    ours, stock = pair_of(kind, dtype)
    for router in (ours, stock):  # so that no two logits of a token are equal in bf16
        router.weight.copy_(torch.eye(*router.weight.shape))
    x = torch.rand(9, 64).argsort().to(dtype) / 16 - 2
    assert_routes_alike(ours, stock, x)
    assert len(gatings) == 1


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_deepseeks_logits_are_never_rounded(weight_dtype, gatings):
    ours, stock = pair_of("deepseek_v3")
    for router in (ours, stock):
        router.weight.data = router.weight.to(weight_dtype)
    x = torch.randn(2, 5, 64).bfloat16()
    torch.testing.assert_close(by_expert(ours(x)), by_expert(stock(x)), rtol=1e-5, atol=1e-5)
    assert len(gatings) == 1


def _setting(**values):
    return lambda router: [setattr(router, *pair) for pair in values.items()]


@pytest.mark.parametrize(
    ("kind", "change", "is_tuned"),
    [
        ("qwen3_moe", _setting(top_k=3, norm_topk_prob=True), True),
        ("qwen3_moe", _setting(top_k=0), False),
        ("qwen3_moe", lambda r: r.weight.neg_(), True),
        ("qwen3_moe", lambda r: r.register_forward_pre_hook(lambda _, given: -given[0]), True),
        ("mixtral", lambda r: r.register_forward_hook(lambda *all: all[2][1:]), True),
        ("mixtral", lambda r: r.requires_grad_(), False),
        ("gpt_oss", _setting(bias=None), True),
        ("gpt_oss", lambda r: r.bias.requires_grad_(), False),
        ("deepseek_v3", _setting(num_group=2, topk_group=1, routed_scaling_factor=7), True),
        ("deepseek_v3", _setting(routed_scaling_factor=-1.0), False),
        ("deepseek_v3", lambda r: r.e_score_correction_bias.neg_().sub_(2), True),
        ("deepseek_v3", _setting(e_score_correction_bias=torch.ones(1)), False),
        ("llama4_text", _setting(top_k=1), True),
        ("llama4_text", _setting(bias=nn.Parameter(torch.arange(4.0), False)), True),
    ],
)
def test_a_later_change_gives_what_the_stock_router_does(kind, change, is_tuned, gatings):
    ours, stock = pair_of(kind)
    assert_routes_alike(ours, stock)
    change(ours), change(stock)
    with torch.enable_grad():
        assert_routes_alike(ours, stock)
    assert len(gatings) == 1 + is_tuned


def test_a_router_follows_the_forward_that_it_inherits(monkeypatch, gatings):
    ours, stock = pair_of("llama4_text")
    monkeypatch.setattr(nn.Linear, "forward", lambda m, x: functional.linear(x, m.weight) * 2)
    assert_routes_alike(ours, stock)
    assert not gatings


def test_other_shapes_give_the_stock_result(gatings):
    assert_routes_alike(*pair_of("gpt_oss"), torch.randn(2, 3, 64))  # its softmax is then of tokens
    assert_routes_alike(*pair_of("qwen3_moe"), torch.randn(2, 128))
    assert not gatings
    assert_routes_alike(*pair_of("deepseek_v3"), torch.randn(3, 1, 64))
    assert_routes_alike(*pair_of("llama4_text"), torch.randn(0, 64))
    assert len(gatings) == 2


def test_a_copy_and_a_compiled_router_are_tuned_and_follow_a_change():
    ours, stock = pair_of("deepseek_v3")
    twin, graphs = pickle.loads(pickle.dumps(ours)), []
    compiled = torch.compile(twin, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for k in (2, 3):
        twin.top_k = stock.top_k = k
        assert_routes_alike(compiled, stock)
    assert ["tuner.topk_gating" in graph.code for graph in graphs] == [True, True]


class Chooser(nn.Module):
    def __init__(self, weigh, rank=lambda m, scores: scores):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.randn(8, 64) / 8), nn.Buffer(torch.randn(8))
        self.weigh, self.rank = weigh, rank

    def forward(self, x):
        logits = functional.linear(x, self.weight)
        scores = logits.float().sigmoid()
        best = self.rank(self, scores).topk(2)
        return best.indices, self.weigh(scores, best), logits


def _gathered(scores, best):
    return scores.gather(-1, best.indices)


def _divided_through_an_alias(_, best):
    alias = best.values.float()
    alias /= alias.sum(-1, keepdim=True) + 1e-20
    return best.values


def _in_top_groups(fill):
    def rank(module, scores):
        keys = scores + module.shift
        of_groups = keys.view(-1, 4, 2).topk(2)[0].sum(-1)
        kept = torch.zeros_like(of_groups).scatter(1, of_groups.topk(1)[1], 1)
        return keys.masked_fill(~kept.unsqueeze(-1).expand(-1, 4, 2).reshape(-1, 8).bool(), fill)

    return rank


@pytest.mark.parametrize(
    ("parts", "is_tuned"),
    [
        ([lambda _, best: 2 * best.values], True),
        ([_gathered, lambda m, scores: m.shift + scores], True),
        ([_gathered, _in_top_groups(-torch.inf)], True),
        ([_gathered, _in_top_groups(0.0)], False),
        ([lambda _, best: best.values, lambda m, scores: scores + m.shift], False),
        ([_gathered, lambda _, scores: scores * -1], False),
        ([lambda _, best: best.values / (best.values.sum(-1, keepdim=True) + 1e-2)], False),
        ([lambda _, best: best.values / best.values.sum(0, keepdim=True)], False),
        ([lambda _, best: best.values.softmax(-1)], False),
        ([_divided_through_an_alias], False),
    ],
)
def test_a_router_is_known_by_what_it_computes(parts, is_tuned, gatings):
    ours = copy.deepcopy(stock := Chooser(*parts))
    report = tuner.patch(ours)
    assert_routes_alike(ours, stock)
    assert len(gatings) == len(report.changed) == is_tuned
    assert is_tuned or "topk_gating" in report.skipped[""]
