"""Whatever is done to a model, before or after `patch`, it gives what the stock model gives."""

import copy
import pickle
import threading
import warnings

import accelerate
import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama as llama

import tuner
from tests.patching.test_transformers import assert_near, build, patched, prompts

EVERY_CALL = {"gemm": 15, "rms_norm": 5, "swiglu": 2, "attention": 2}


class Twice(nn.Module):
    def forward(self, x):
        return 2 * x


class Negated(torch.Tensor):
    """A weight that holds other values than it stands for, as a quantised one does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is functional.linear:
            return -function(args[0], args[1].as_subclass(torch.Tensor))
        return super().__torch_function__(function, types, args, kwargs)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def negate(linear):
    linear.weight = nn.Parameter(linear.weight.as_subclass(Negated))


def reclass(module):
    module.__class__ = type("Sub", (type(module),), {"forward": doubled(type(module).forward)})


CHANGES = {
    "hook on the activation": lambda b: b.mlp.act_fn.register_forward_hook(lambda *a: a[2] + 1),
    "pre-hook on it": lambda b: b.mlp.act_fn.register_forward_pre_hook(lambda _, a: -a[0]),
    "its forward": lambda b: setattr(b.mlp.act_fn, "forward", torch.tanh),
    "another activation": lambda b: setattr(b.mlp, "act_fn", nn.ReLU()),
    "a tuned activation": lambda b: setattr(b.mlp, "act_fn", nn.GELU("tanh")),
    "a wrapped layer": lambda b: setattr(b.mlp, "up_proj", nn.Sequential(b.mlp.up_proj, Twice())),
    "eps": lambda b: setattr(b.input_layernorm, "variance_epsilon", 5.0),
    "eps as a tensor": lambda b: setattr(b.input_layernorm, "variance_epsilon", torch.tensor(5.0)),
    "a scalar weight": lambda b: setattr(b.input_layernorm, "weight", nn.Parameter(torch.ones(1))),
    "a new bias": lambda b: setattr(b.mlp.up_proj, "bias", nn.Parameter(torch.ones(128))),
    "a weight subclass": lambda b: negate(b.mlp.up_proj),
    "parametrize": lambda b: parametrize.register_parametrization(b.mlp.up_proj, "weight", Twice()),
    "prune": lambda b: prune.l1_unstructured(b.mlp.up_proj, "weight", 0.5),
    "another class": lambda b: reclass(b.input_layernorm),
    "attention's scale": lambda b: setattr(b.self_attn, "scaling", 2.0),
    "attention's causality": lambda b: setattr(b.self_attn, "is_causal", False),
}
REPLACED = {
    "a norm's forward": (llama.LlamaRMSNorm, "forward"),
    "an MLP's forward": (llama.LlamaMLP, "forward"),
    "Linear's forward": (nn.Linear, "forward"),
    "linear": (functional, "linear"),
    "silu": (functional, "silu"),
    "rsqrt": (torch, "rsqrt"),
    "sdpa": (functional, "scaled_dot_product_attention"),
}


@pytest.fixture
def stock():
    return build("llama")


@pytest.fixture
def ids():
    return prompts(2, 7)["input_ids"]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_module_has_its_effect(name, when, stock, ids):
    model, unchanged = copy.deepcopy(stock), stock(ids).logits
    if when == "after":
        tuner.patch(model)
        model(ids)
    for each in (model, stock):
        CHANGES[name](each.model.layers[0])
    if when == "before":
        tuner.patch(model)
    expected = stock(ids).logits
    assert not torch.allclose(expected, unchanged, atol=0.01)
    assert_near(model(ids).logits, expected)
    tuner.unpatch(model)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("name", REPLACED)
def test_a_replaced_function_has_its_effect_while_it_lasts(name, stock, ids, calls):
    model, _ = patched(stock)
    with pytest.MonkeyPatch.context() as replace:
        replace.setattr(*REPLACED[name], doubled(getattr(*REPLACED[name])))
        assert_near(model(ids).logits, stock(ids).logits)
    calls.clear()
    assert_near(model(ids).logits, stock(ids).logits)
    assert calls == EVERY_CALL


def test_a_global_hook_sees_every_module(stock, ids):
    model, seen = patched(stock)[0], []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        model(ids)
        ours, seen[:] = list(seen), []
        stock(ids)
    assert ours == seen


def test_a_compiled_model_follows_a_change(stock, ids):
    model, _ = patched(stock)
    block, x = model.model.layers[0], torch.randn(3, 64)
    compiled = torch.compile(
        lambda x: block.mlp(block.input_layernorm(x)), fullgraph=True, backend="eager"
    )
    own = stock.model.layers[0]
    compiled(x)
    for name in ("eps", "hook on the activation"):
        for each in (block, own):
            CHANGES[name](each)
        assert_near(compiled(x), own.mlp(own.input_layernorm(x)))


@pytest.mark.parametrize("layer", ["k_proj", "v_proj", "up_proj", "input_layernorm"])
def test_one_layer_alone_may_need_a_gradient(layer, stock, ids):
    gradients = []
    for model in (patched(stock)[0], stock):
        weight = next(w for name, w in model.named_parameters() if f".{layer}." in name)
        model.requires_grad_(False)
        weight.requires_grad_()
        with torch.enable_grad():
            gradients += torch.autograd.grad(model(ids, labels=ids).loss, weight)
    assert_near(*gradients)


@pytest.mark.parametrize(
    "steps",
    ["patch offload unpatch remove", "offload patch remove unpatch", "offload remove patch"],
)
def test_accelerates_hooks_come_and_go_in_any_order(steps, stock, ids):
    model, expected = copy.deepcopy(stock), stock(ids).logits
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())  # a tie does not survive
    actions = {
        "patch": lambda: tuner.patch(model).changed["lm_head"],
        "unpatch": lambda: tuner.unpatch(model),
        "offload": lambda: accelerate.cpu_offload(model, torch.device("cpu")),
        "remove": lambda: remove_hook_from_module(model, recurse=True),
    }
    for step in steps.split():
        actions[step]()
        assert_near(model(ids).logits, expected)
    tuner.unpatch(model)
    assert b"tuner" not in pickle.dumps(model)


def test_copies_and_checkpoints_are_whole(stock, ids, calls, tmp_path):
    model, expected = patched(stock)[0], stock(ids).logits
    model.save_pretrained(tmp_path)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.model.norm.weight.zero_()
    tuner.unpatch(model)
    for twin in twins:
        calls.clear()
        assert_near(twin(ids).logits, expected)
        assert calls == EVERY_CALL
    assert torch.equal(type(stock).from_pretrained(tmp_path)(ids).logits, expected)


def test_a_second_model_on_the_same_config_is_left_alone(stock, calls):
    inputs = prompts(2, 7, (3,))
    expected, config = stock(**inputs).logits, stock.config.to_dict()
    first = transformers.LlamaForCausalLM(stock.config)
    tuner.patch(first)
    assert torch.equal(stock(**inputs).logits, expected)
    assert not calls
    assert (stock.config.to_dict(), stock.config._attn_implementation) == (config, "sdpa")


def test_another_thread_runs_on_while_a_model_is_patched(stock, ids):
    model, expected, results = copy.deepcopy(stock), stock(ids).logits, []
    patching = threading.Thread(
        target=lambda: [(tuner.patch(model), tuner.unpatch(model)) for _ in range(20)]
    )
    patching.start()
    while patching.is_alive() or not results:
        results.append((stock(ids).logits, model(ids).logits))
    for other, same in results:
        assert torch.equal(other, expected)
        assert_near(same, expected)


def test_dynamic_quantisation_converts_the_same_layers(stock, ids):
    with warnings.catch_warnings(action="ignore"):
        ours, theirs = map(torch.ao.quantization.quantize_dynamic, (patched(stock)[0], stock))
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))
    assert sum(isinstance(m, torch.ao.nn.quantized.dynamic.Linear) for m in ours.modules()) == 15
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, rtol=0, atol=0.5)
    assert tuner.patch(theirs).skipped["lm_head"] == "there is no tuned DynamicQuantizedLinear"


def test_modes_see_the_models_own_operators(stock, ids, calls):
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.seen += [function] * (getattr(function, "__name__", "") != "__get__")
            return function(*args, **kwargs or {})

    found = []
    for model in (patched(stock)[0], stock):
        recorder = Recorder()
        recorder.seen = []
        with FlopCounterMode(display=False) as counter:
            model(ids)
        with recorder:
            model(ids)
        found.append((counter.get_total_flops(), recorder.seen))
    assert found[0] == found[1]
    assert found[0][0] > 0
    with torch.device("cpu"):
        patched(stock)[0](ids)
    assert calls == EVERY_CALL
