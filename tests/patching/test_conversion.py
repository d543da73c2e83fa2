"""`patch` with `quantize`, `sparsity` and `prepack`."""

import copy
import weakref

import pytest
import torch
from torch import nn

import tuner
from tests.patching.test_transformers import build

IDS = torch.arange(1, 13).view(2, 6)


def pruned(model):
    for name, weight in model.named_parameters():
        if "proj" in name and weight.dim() == 2:
            weight *= torch.arange(weight.shape[1], device=weight.device) % 4 < 2
    return model


@pytest.mark.parametrize(
    ("asked", "kind", "most"),
    [
        ({"quantize": "FP8"}, "fp8 linear", 0.08),
        ({"quantize": torch.int8, "prepack": True}, "int8 prepacked linear", 0.03),
        ({"quantize": "q8_0"}, "q8_0 linear", 0.03),
        ({"quantize": "int4"}, "int4 linear", 0.3),
        ({"sparsity": "2:4"}, "2:4 linear", 0.02),
        ({"quantize": "int8", "sparsity": "2_8"}, "int8 6:8 linear", 0.03),
    ],
)
def test_a_model_keeps_its_logits_and_its_hooks_and_frees_its_floats(asked, kind, most, target):
    """Larger weights would amplify the rounding, by an amount that depends on the draw."""
    stock = pruned(build("qwen2", target, intermediate_size=96, initializer_range=0.1).bfloat16())
    model, seen, ids = copy.deepcopy(stock), [], IDS.to(target)
    tuner.patch(model)
    model(ids)
    up = model.model.layers[0].mlp.up_proj
    up.register_forward_hook(lambda *_: seen.append(1))
    old = weakref.ref(up.weight)
    report = tuner.patch(model, **asked)
    assert old() is None and type(up) is tuner.nn.Linear
    assert [*report.changed.values()] == [kind] * 14
    assert report.notes == {"lm_head": "it is not converted unless include names it"}
    expected = stock(ids).logits
    assert (model(ids).logits - expected).norm() < most * expected.norm()
    assert seen == [1]

    other = build("qwen2", target, intermediate_size=96).bfloat16()
    tuner.patch(other, **asked, prune="sparsity" in asked)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(ids).logits, model(ids).logits)


def test_a_weight_without_the_pattern_is_named_and_nothing_changes():
    model = pruned(build("llama").bfloat16())
    model.model.layers[1].mlp.down_proj.weight[3, 4:8] = torch.tensor([4, -3, 1, 2])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"^model.layers.1.mlp.down_proj cannot .* row 3"):
        tuner.patch(model, sparsity="2:4")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any("forward" in vars(module) for module in model.modules())
    tuner.patch(model, sparsity="2:4", prune=True)
    assert model.model.layers[1].mlp.down_proj.weight.to_dense()[3, 4:8].tolist() == [4, -3, 0, 0]


def test_transformers_refuses_a_converted_checkpoint(tmp_path):
    with torch.inference_mode():
        tuner.patch(model := build("llama"), quantize="int8")
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


def test_a_weight_that_is_not_finite_is_refused():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight[1, 1] = torch.nan
    with pytest.raises(ValueError, match=r"0 cannot be converted: .*not finite"):
        tuner.patch(model, quantize="int8")


def test_plain_patch_mentions_a_pattern():
    model = nn.Sequential(*(nn.Linear(16, 8) for _ in range(4)))
    model[0].weight[:, ::2] = model[1].weight[:, ::4] = model[2].weight[:7, ::2] = 0
    model[3].weight.zero_()
    report = tuner.patch(model)
    assert [*report.notes] == ["0", "1"] and "sparsity='6:8'" in report.notes["1"]
    assert "note on 0: its weight fits sparsity='2:4'" in str(report)


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.tied, self.twin, self.free, self.out = (nn.Linear(8, 8) for _ in range(5))
        self.twin.weight = self.tied.weight

    def forward(self, x):
        return self.free(self.twin(self.tied(self.read(x)))) + self.read.weight.float().sum()


def test_a_weight_that_something_else_uses_stays():
    report = tuner.patch(Reads(), exclude="out", quantize="int8")
    assert report.changed == dict.fromkeys(["read", "tied", "twin"], "linear") | {
        "free": "int8 linear"
    }
    assert report.notes == {
        "read": "it is not converted: its parent reads its weight",
        **dict.fromkeys(["tied", "twin"], "it is not converted: another module shares its weight"),
    }


@pytest.mark.parametrize(
    ("chosen", "parent"), [({"exclude": "mlp"}, "self_attn"), ({"include": "mlp"}, "mlp")]
)
def test_a_kind_stands_for_its_projections(chosen, parent):
    tuner.patch(model := build("llama"), quantize="int8", **chosen)
    found = [name for name, own in model.named_modules() if isinstance(own, tuner.nn.Linear)]
    assert {name.split(".")[-2] for name in found} == {parent}


def test_a_weight_that_is_no_parameter_stays():
    """`functional_call` puts such a tensor in a parameter's place."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0]._parameters["weight"] = torch.ones(8, 8)
    report = tuner.patch(model, quantize="int8")
    assert report.notes == {"0": "it is not converted: it is no plain nn.Linear"}


def test_the_head_is_converted_if_it_is_named():
    report = tuner.patch(build("qwen2"), include=["*", "lm_head"], quantize="int8")
    assert report.changed["lm_head"] == "int8 linear"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"quantize": "bf16"}, "quantize is 'bf16'; it must be one of fp8, int8"),
        ({"quantize": "int3"}, "quantize is 'int3'"),
        ({"quantize": "q4_k"}, "0 cannot be converted: .*32.* 256"),
        ({"quantize": "q4_0", "sparsity": "2:4"}, "quantize='q4_0' and sparsity='2:4' exclude"),
        ({"quantize": "int4"}, "no fp32 kernel takes int4 weights; cast the model"),
        ({"sparsity": "2:4", "prune": True}, "0 cannot be converted: no fp32 kernel is sparse"),
        ({"prepack": "no"}, "prepack must be True or False"),
        ({"quantize": "fp8", "include": "mlp"}, "no layer can be converted"),
        ({"prune": True}, "needs a sparsity"),
    ],
)
def test_what_cannot_be_done_is_refused(asked, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuner.patch(nn.Sequential(nn.Linear(32, 4)), **asked)
