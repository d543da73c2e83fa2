"""Checkpoints with quantised experts, against the stock model with the same values."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tuner
from tests.checkpoints.models import LAYERS, SCHEMES, SPARSE, error_of, parts, small_model, write
from tests.workloads.listed import of_model
from tuner.ops import get_operator
from tuner.ops.gemm.reference import block_scaled
from tuner.runtime.dispatch import DISPATCHER

pytestmark = pytest.mark.filterwarnings("ignore::tuner.MissWarning")
SIZES = {"hidden_size": 128, "num_experts_per_tok": 2, "head_dim": 32}
MODELS = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 256},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 256},
    "gpt_oss": {"num_local_experts": 3, "intermediate_size": 64, "hidden_size": 96},
}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
EXPERTS = "model.layers.0.mlp.experts"


def saved(folder, kind, dtype=torch.bfloat16, **changes):
    """A model, and each of its experts' matrices under its name in a checkpoint."""
    write(folder, model := small_model(kind, dtype, **SIZES | MODELS[kind] | changes))
    tensors = load_file(folder / "model.safetensors").items()
    return model, {name.removesuffix(".weight"): w for name, w in tensors if ".experts." in name}


def with_values(folder, model, values):
    """transformers itself joins the experts' matrices."""
    write(folder / "floats", model, None, {f"{name}.weight": w for name, w in values.items()})
    return type(model).from_pretrained(folder / "floats", dtype=model.dtype)


def assert_listed(folder, model, monkeypatch, compiles=False):
    made, x = [], torch.zeros(8, model.config.hidden_size, dtype=model.dtype, device=model.device)
    monkeypatch.setattr("tuner.api.operators._call", lambda *call: made.append(call) or x)
    model.get_submodule(EXPERTS)(x, x[:, :2].int(), x[:, :2])
    monkeypatch.setattr("tuner.api.operators._call", DISPATCHER.call)
    ((_, arguments, _, options),) = made
    given = {name: value for name, value in options if value is not None}
    called = get_operator("moe").describe(arguments, given).workload
    for via in ("patch", "compile")[: 1 + compiles]:
        assert of_model(folder, "moe", via=[via]) == [called]


@pytest.mark.parametrize(("kind", "by"), [("qwen3_moe", "block"), ("mixtral", "tensor")])
def test_fp8(tmp_path, kind, by, target, monkeypatch):
    (stock, matrices), given, values = saved(tmp_path, kind), {}, {}
    for name, w in matrices.items():
        codes = (w * 500).to(torch.float8_e4m3fn)
        scale = (1 + torch.rand([size // 128 for size in w.shape] * (by == "block"))) / 700
        values[name] = (
            block_scaled(codes.float(), scale, 128) if scale.dim() else codes.float() * scale
        )
        given |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scale}
    expected = with_values(tmp_path, stock, values)
    write(tmp_path, stock, BLOCKS if by == "block" else {"quant_method": "fp8"}, given)
    model = tuner.from_pretrained(tmp_path, device=target)
    assert model.get_submodule(EXPERTS).down_proj.weight.dtype == torch.float8_e4m3fn
    assert error_of(model, expected) < 0.02 < error_of(stock, expected)
    assert_listed(tmp_path, model, monkeypatch)


def awq(matrices):
    """The makers' layer is [32, 128], so each matrix has it several times, with other scales."""
    given, values = {}, {}
    for at, (name, w) in enumerate(matrices.items()):
        down, across, factor = len(w) // 32, w.shape[1] // 128, 2.0 ** (at % 4 - 2)
        own = {
            key: t.repeat(across, down) for key, t in parts("awq", name).items() if t is not None
        }
        own[f"{name}.scales"] *= factor
        given |= own | {f"{name}.weight": None}
        values[name] = LAYERS["awq"].repeat(down, across) * factor
    return given, values


def test_awq(tmp_path, target, monkeypatch):
    stock, matrices = saved(tmp_path, "qwen3_moe", torch.float16)
    given, values = awq(matrices)
    expected = with_values(tmp_path, stock, values).get_submodule(EXPERTS)
    model = tuner.from_pretrained(write(tmp_path, stock, SCHEMES["awq"], given), device=target)
    for name, own in model.get_submodule(EXPERTS).named_children():
        assert torch.equal(own.weight.to_dense().cpu(), getattr(expected, name))
    assert_listed(tmp_path, model, monkeypatch)


def test_gpt_oss_in_mxfp4(tmp_path, target, monkeypatch):
    (stock, _), given = saved(tmp_path, "gpt_oss"), {}
    for name, w in stock.get_submodule(EXPERTS).named_parameters():
        if name.endswith("_bias"):
            w.data.normal_(std=0.2)
            continue
        count, k, n = w.shape
        blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        w.data = convert_moe_packed_tensors(blocks, scales)
        ends = {"": None, "_blocks": blocks, "_scales": scales}
        given |= {f"{EXPERTS}.{name}{end}": tensor for end, tensor in ends.items()}
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    model = tuner.from_pretrained(write(tmp_path, stock, scheme, given), device=target)
    for name, own in model.get_submodule(EXPERTS).named_children():
        assert torch.equal(own.weight.to_dense().mT.cpu(), stock.get_parameter(f"{EXPERTS}.{name}"))
    assert error_of(model, stock) < 0.02
    assert_listed(tmp_path, model, monkeypatch, compiles=True)
    write(tmp_path, stock, scheme, given | {f"{EXPERTS}.down_proj_scales": None})
    with pytest.raises(ValueError, match="down_proj_scales is missing"):
        tuner.from_pretrained(tmp_path)


@pytest.mark.parametrize("is_whole", [True, False])
def test_pruned_experts_are_sparse_only_if_all_have_the_pattern(tmp_path, is_whole):
    stock, matrices = saved(tmp_path, "qwen3_moe")
    for w in [*matrices.values()][not is_whole :]:
        w[:, ::2] = 0
    expected = with_values(tmp_path, stock, matrices)
    scheme = SCHEMES["bitmask"] | {"sparsity_config": SPARSE | {"format": "dense"}}
    model = tuner.from_pretrained(write(tmp_path, expected, scheme))
    kinds = {type(own.weight) for own in model.get_submodule(EXPERTS).children()}
    assert kinds == {tuner.ExpertsWeight if is_whole else torch.nn.Parameter}
    assert error_of(model, expected) < 0.02


def test_what_cannot_be_joined_is_refused_by_name(tmp_path):
    def refused(scheme, given, message):
        with pytest.raises(ValueError, match=message):
            tuner.from_pretrained(write(tmp_path, stock, scheme, given))

    stock, matrices = saved(tmp_path, "qwen3_moe", torch.float16)
    whole, one = awq(matrices)[0], f"{EXPERTS}.1.up_proj"
    refused(SCHEMES["awq"], {n: t for n, t in whole.items() if one not in n}, f"{one}.* not packed")
    refused(SCHEMES["awq"], whole | {f"{one}.scales": None}, f"{one}.scales is missing")
    last = {n: None for n in whole if f"{EXPERTS}.2." in n}
    refused(SCHEMES["awq"], whole | last, r"stands for \[2, .* needs \[3, ")
    codes = {f"{EXPERTS}.down_proj": torch.zeros(3, 128, 256).to(torch.float8_e4m3fn)}
    refused(BLOCKS, codes, "down_proj has quantised experts in one tensor")
    stock, matrices = saved(tmp_path, "qwen3_moe", moe_intermediate_size=64)
    given = {f"{name}.weight": w.to(torch.float8_e4m3fn) for name, w in matrices.items()}
    given |= {f"{name}.weight_scale_inv": torch.ones(1, 1) for name in matrices}
    refused(BLOCKS, given, "inner size, 64, is no multiple of 128")
