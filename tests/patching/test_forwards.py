"""A patched layer follows what is done to it, and survives copies, wrappers and tracers."""

import copy
import gc
import inspect
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import tuner
from tests.patching.test_layers import WIDTH, Mlp, Norm, gated, rms
from tuner.patching import forwards, layers


def test_a_formula_follows_the_training_mode_globals_and_closures(monkeypatch):
    eps, x = 0.1, torch.randn(4, WIDTH)
    norm = Norm(lambda m, x: x if m.training else rms(x, eps) * m.weight).eval()
    assert tuner.patch(norm).changed
    eps = 2.0
    torch.testing.assert_close(norm(x), rms(x, 2.0) * norm.weight)
    monkeypatch.setitem(globals(), "rms", lambda x, eps: x + eps)
    torch.testing.assert_close(norm(x), (x + 2.0) * norm.weight)
    assert norm.train()(x) is x


def test_an_mlp_calls_its_layers_in_its_own_order():
    mlp, order = Mlp(lambda m, x: m.w2(m.w3(x) * functional.silu(m.w1(x)))), []
    tuner.patch(mlp)
    for name, layer in mlp.named_children():
        layer.register_forward_hook(lambda *_, name=name: order.append(name))
    mlp(torch.randn(4, WIDTH))
    assert order == ["w3", "w1", "w2"]


def test_shapes_that_only_torch_takes_go_to_torch():
    norm, linear = Norm(lambda m, x: rms(x) * m.weight), nn.Linear(WIDTH, 8)
    stock = nn.Sequential(norm, linear)
    linear.bias = nn.Parameter(torch.randn(1))
    model, x = copy.deepcopy(stock), torch.randn(4, 1)  # the norm broadcasts it
    tuner.patch(model)
    torch.testing.assert_close(model(x), stock(x))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model[1](x)


@pytest.mark.parametrize("replicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_runs_on_its_own_attributes(replicate, calls):
    linear, x = nn.Linear(WIDTH, 8), torch.randn(4, WIDTH)
    tuner.patch(linear)
    twin, weight = replicate(linear), torch.randn(8, WIDTH)
    twin._parameters = {}
    twin.weight, twin.bias = weight, None
    torch.testing.assert_close(twin(x), x @ weight.T)
    tuner.unpatch(twin)
    torch.testing.assert_close(linear(x), functional.linear(x, linear.weight, linear.bias))
    assert calls["gemm"] == 2


def test_a_deleted_model_frees_its_weights_at_once():
    model = nn.Sequential(nn.RMSNorm(WIDTH, 0.1), Mlp(gated, nn.SiLU()))
    gc.disable()
    try:
        tuner.patch(model)
        model(torch.randn(4, WIDTH))
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_wrapper_around_a_patched_forward_outlives_unpatch(calls):
    linear, x = nn.Linear(WIDTH, 8), torch.randn(4, WIDTH)
    expected, signature = 2 * linear(x), inspect.signature(linear.forward)
    tuner.patch(linear)
    assert inspect.signature(linear.forward) == signature
    linear.forward = partial(lambda inner, x: 2 * inner(x), linear.forward)
    tuner.unpatch(linear)
    assert torch.equal(linear(x), expected)
    assert not calls


@pytest.mark.parametrize(("step", "act"), [("install", tuner.patch), ("remove", tuner.unpatch)])
def test_an_interrupted_patch_or_unpatch_changes_nothing(step, act, monkeypatch):
    model, real = Mlp(gated, nn.SiLU()), getattr(forwards.TunedForward, step)
    if step == "remove":
        tuner.patch(model)
    before = [dict(vars(module)) for module in model.modules()]

    def interrupted(forward):
        real(forward)
        if forward._module() is model.w3:
            raise KeyboardInterrupt

    monkeypatch.setattr(forwards.TunedForward, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        act(model)
    assert [vars(module) for module in model.modules()] == before


def test_a_module_pickled_with_a_tuned_subclass_loads_patched(calls):
    linear, x = nn.Linear(WIDTH, 8), torch.randn(4, WIDTH)

    class Pickled:
        def __reduce__(self):
            return layers._blank, (layers.TunedLinear, nn.Linear), vars(linear)

    torch.testing.assert_close(pickle.loads(pickle.dumps(Pickled()))(x), linear(x))
    assert calls["gemm"] == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", ["fx", "jit", "script", "export", "vmap", "jvp"])
def test_tracers_and_transforms_give_the_stock_result(tracer):
    stock = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH, 0.1))
    model, (x, other) = copy.deepcopy(stock), torch.randn(2, 4, WIDTH)
    tuner.patch(model)
    run = {
        "fx": lambda m: torch.fx.symbolic_trace(m)(x),
        "jit": lambda m: torch.jit.trace(m, other)(x),
        "script": lambda m: torch.jit.script(m)(x),
        "export": lambda m: torch.export.export(m, (other,)).module()(x),
        "vmap": lambda m: torch.vmap(m)(x),
        "jvp": lambda m: torch.func.jvp(m, (x,), (other,)),
    }[tracer]
    torch.testing.assert_close(run(model), run(stock))
