"""`tuner.patch` on plain torch modules: what it proves, what it refuses, and its undoing."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import tuner
from tuner.runtime.dispatch import Dispatcher

WIDTH = 32


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.formula = nn.Parameter(torch.randn(WIDTH)), formula

    def forward(self, x):
        return self.formula(self, x)


class Mlp(nn.Module):
    def __init__(self, formula, act=None):
        super().__init__()
        self.w1, self.w3, self.w2 = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.formula, self.act = formula, act

    def forward(self, x):
        return self.formula(self, x)


def rms(x, eps=0.1, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def gated(m, x):
    return m.w2(m.act(m.w1(x)) * m.w3(x))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(module, change):
    change(module)
    return module


def in_place(m, x):
    y = rms(x) * m.weight
    y.mul_(2)
    return y


PROVEN = {
    "linear": lambda: nn.Linear(WIDTH, 8),
    "layer norm": lambda: nn.LayerNorm(WIDTH, 0.1),
    "torch's RMS norm": lambda: nn.RMSNorm(WIDTH, 0.1),
    "offset": lambda: Norm(lambda m, x: (rms(x.float()) * (1 + m.weight.float())).type_as(x)),
    "quotient": lambda: Norm(lambda m, x: x / ((x * x).mean(-1, True) + 0.1).sqrt() * m.weight),
    "no weight": lambda: Norm(lambda m, x: rms(x)),
    "silu": lambda: Mlp(lambda m, x: m.w2(m.w3(x) * functional.silu(m.w1(x)))),
    "gelu": lambda: Mlp(gated, nn.GELU()),
    "tanh": lambda: Mlp(gated, nn.GELU("tanh")),
}
REFUSED = {
    "subclass": (lambda: Doubled(WIDTH, 8), "overridden"),
    "instance": (
        lambda: changed(nn.Linear(WIDTH, 8), lambda m: setattr(m, "forward", abs)),
        "overridden",
    ),
    "parametrised": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 8)),
        "parametrised",
    ),
    "other axis": (lambda: Norm(lambda m, x: rms(x, dim=0) * m.weight), "no plain RMS"),
    "clamped": (lambda: Norm(lambda m, x: rms(x.clamp(-1e4, 1e4)) * m.weight), "no plain RMS"),
    "wider result": (lambda: Norm(lambda m, x: rms(x.float()) * m.weight), "no plain RMS"),
    "narrower sum": (
        lambda: Norm(lambda m, x: rms(x.half()).type_as(x) * m.weight),
        "no plain RMS",
    ),
    "branch": (
        lambda: Norm(lambda m, x: rms(x) * m.weight if x.shape[0] < 99 else x),
        "no plain RMS",
    ),
    "stores": (lambda: Norm(lambda m, x: setattr(m, "last", x) or rms(x)), "no plain RMS"),
    "in place": (lambda: Norm(in_place), "no plain RMS"),
    "training": (
        lambda: Mlp(lambda m, x: 0 * x if m.training else gated(m, x), nn.SiLU()),
        "no plain gated",
    ),
    "scaled": (lambda: Mlp(lambda m, x: gated(m, x) * 0.5, nn.SiLU()), "no plain gated"),
    "relu": (lambda: Mlp(gated, nn.ReLU()), "no plain gated"),
    "hooked": (
        lambda: Mlp(gated, changed(nn.SiLU(), lambda m: m.register_forward_hook(lambda *_: None))),
        "no plain gated",
    ),
    "identity test": (
        lambda: Mlp(lambda m, x: x if m.act is functional.silu else gated(m, x), functional.silu),
        "no plain gated",
    ),
    "type test": (
        lambda: Mlp(lambda m, x: x if isinstance(m.act, nn.SiLU) else gated(m, x), nn.SiLU()),
        "no plain gated",
    ),
    "dtype test": (
        lambda: Norm(lambda m, x: x if x.dtype == torch.float16 else rms(x)),
        "no plain RMS",
    ),
    "call for its effect": (
        lambda: Mlp(lambda m, x: (m.w1(2 * x), gated(m, x))[1], nn.SiLU()),
        "no plain gated",
    ),
    "cast between layers": (
        lambda: Mlp(lambda m, x: gated(m, x.float()).type_as(x), nn.SiLU()),
        "no plain gated",
    ),
    "activation in place": (lambda: Mlp(gated, nn.SiLU(inplace=True)), "no plain gated"),
    "convolution": (lambda: nn.Conv1d(3, 3, 1), "no tuned Conv1d"),
}


@pytest.fixture
def ops(monkeypatch):
    """The operators that have been called."""
    called, plan = [], Dispatcher._plan
    monkeypatch.setattr(Dispatcher, "_plan", lambda *a: called.append(a[2].name) or plan(*a))
    return called


@pytest.mark.parametrize("name", PROVEN)
def test_what_is_proven_runs_our_operator_to_the_same_result(name, ops):
    module, x = PROVEN[name](), torch.randn(3, 5, WIDTH)
    expected, kind = module(x), type(module)
    assert "" in tuner.patch(module).changed
    torch.testing.assert_close(module(x), expected)
    assert type(module) is kind
    assert set(ops) - {"gemm"} or (name == "linear" and ops)
    tuner.unpatch(module)
    assert type(module) is kind
    assert vars(module).keys() == vars(PROVEN[name]()).keys()


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_proven_is_skipped_with_its_reason(name):
    make, reason = REFUSED[name]
    module = make()
    kind, mode = type(module), module.training
    assert reason in tuner.patch(module).skipped[""]
    assert (type(module), module.training) == (kind, mode)


def test_hooks_copies_casts_and_gradients_still_work():
    model, x, seen = Mlp(gated, nn.SiLU()), torch.randn(4, WIDTH), []
    stock = copy.deepcopy(model)
    tuner.patch(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(x=x), stock(x))
    model.w1.register_forward_hook(lambda *given: seen.append(given[2].shape))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), stock(x))
    assert seen == [(4, WIDTH)]
    with torch.enable_grad():
        for each in (model, stock):
            each(x).sum().backward()
    torch.testing.assert_close(model.w3.weight.grad, stock.w3.weight.grad)
    assert torch.equal(model.double()(x.double()), stock.double()(x.double()))


def test_include_and_exclude_take_kinds_and_names():
    def chosen(**given):
        block = nn.ModuleDict({"norm1": nn.LayerNorm(WIDTH), "ff": Mlp(gated, nn.SiLU())})
        model = nn.ModuleDict({"layers": nn.ModuleList([block]), "head": nn.Linear(WIDTH, 4)})
        return [name.rpartition(".")[2] for name in tuner.patch(model, **given).changed]

    assert chosen(include="norm") == ["norm1"]
    assert chosen(include=["layers.0"], exclude=["w[13]", "mlp"]) == ["norm1", "w2"]
    assert chosen(exclude="*.ff") == ["norm1", "head"]
    with pytest.raises(ValueError, match="exclude has 'lm_head', which is no module"):
        chosen(exclude=["lm_head"])
    with pytest.raises(TypeError, match="include takes strings"):
        chosen(include=nn.Linear)
    with pytest.raises(TypeError, match="must be a torch"):
        tuner.patch("model")


def test_a_second_patch_changes_nothing_and_the_report_groups_layers():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    assert (
        str(tuner.patch(model)) == "changed * (2): linear\nskipped 0: there is no tuned Embedding"
    )
    assert tuner.patch(model).changed == {}
    tuner.unpatch(model)
    assert type(model[1]) is nn.Linear


def test_a_layer_that_is_never_called_is_not_reported_as_changed():
    assert "never calls it" in tuner.patch(nn.MultiheadAttention(WIDTH, 2)).skipped["out_proj"]
