"""Each scheme's checkpoint, against the same one as its makers' code decodes it."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tuner
from tests.checkpoints.models import (
    DOWN,
    IDS,
    LAYERS,
    SCHEMES,
    SPARSE,
    error_of,
    parts,
    small_model,
    values_of,
    write,
)
from tests.helpers import script
from tests.workloads.listed import of_model
from tuner.frontend.graph.backend import BACKEND
from tuner.ops.gemm.reference import block_scaled
from tuner.runtime.dispatch import DISPATCHER

pytestmark = pytest.mark.filterwarnings("ignore::tuner.MissWarning")
WEIGHT_ONLY = ["W4A16", "W4A16_ASYM", "W8A16", "MXFP4A16", "MXFP4", "NVFP4A16", "NVFP4"]
PRESETS = [*WEIGHT_ONLY, "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
WIDER = {"hidden_size": 256, "intermediate_size": 384, "attention_bias": True}
FP8 = torch.float8_e4m3fn


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """In a process of its own, since importing compressed-tensors changes loguru's handlers."""
    folder = tmp_path_factory.mktemp("made")
    small_model(dtype=torch.bfloat16, **WIDER).save_pretrained(folder / "plain")
    script(
        "from pathlib import Path; from tools.make_checkpoints import main;"
        f"main({str(folder / 'plain')!r}, Path({str(folder)!r}), {PRESETS}, 64)"
    )
    return folder


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(made, preset, target):
    model = tuner.from_pretrained(made / preset, device=target)
    expected = small_model(dtype=torch.bfloat16, **WIDER)
    expected.load_state_dict(load_file(made / preset / "decoded.safetensors"))
    layers = {n: m for n, m in model.named_modules() if isinstance(m, tuner.nn.Linear)}
    assert len(layers) == 7
    for name, layer in layers.items():
        assert isinstance(layer.weight, tuner.LowBitWeight) == (preset in WEIGHT_ONLY)
        assert (layer.input_scale is not None) == (preset == "FP8")
        theirs, rounding = expected.get_submodule(name).weight, 2**-7 * ("NVFP4" in preset)
        torch.testing.assert_close(values_of(layer).bfloat16(), theirs, rtol=rounding, atol=0)
    assert error_of(model, expected) < (0.02 if preset in WEIGHT_ONLY else 0.15)
    assert model.generate(IDS.to(target), max_new_tokens=2, min_new_tokens=2).shape == (1, 7)


@pytest.mark.parametrize("preset", PRESETS)
def test_search_lists_the_products_that_the_loaded_model_calls(made, preset, monkeypatch):
    model, called, call = tuner.from_pretrained(made / preset), set(), DISPATCHER.call

    def recording(op, arguments, out, options=()):
        called.add(op.describe(arguments, dict(options)).workload)
        return call(op, arguments, out, options)

    for name in ("_call", "_call_for_pair"):
        monkeypatch.setattr(f"tuner.api.operators.{name}", recording)
    with torch.no_grad():
        model(torch.arange(8)[None])
    called = {own for own in called if own.op in ("gemm", "quantize_rows") and own.shape["m"] == 8}
    assert len(called) > 4
    assert {own for own in called if own.shape.get("n") != 70} <= {*of_model(made / preset)}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_by_its_makers(tmp_path, scheme, target):
    expected = small_model()
    write(tmp_path, expected, SCHEMES[scheme], parts(scheme))
    model = tuner.from_pretrained(tmp_path, device=target)
    expected.get_submodule(DOWN).weight.data = LAYERS[scheme]
    layer, rounding = model.get_submodule(DOWN), 2**-10 * (scheme == "modelopt")
    assert type(layer.weight) is (tuner.SparseWeight if scheme == "bitmask" else tuner.LowBitWeight)
    torch.testing.assert_close(values_of(layer).half(), LAYERS[scheme], rtol=rounding, atol=0)
    assert error_of(model, expected) < 0.003
    other = copy.deepcopy(model).to("cpu", torch.bfloat16)
    assert error_of(other, expected) < 0.03
    again = tuner.from_pretrained(tmp_path)
    again.get_submodule(DOWN).weight.data.zero_()
    again.load_state_dict(model.state_dict())
    assert error_of(again, expected) < 0.003


@pytest.mark.parametrize("backend", ["aot_eager", BACKEND], ids=["aot_eager", "tuner"])
def test_reordered_groups_compile(tmp_path, backend, target):
    write(tmp_path, small_model(), SCHEMES["gptq_reordered"], parts("gptq_reordered"))
    mlp = tuner.from_pretrained(tmp_path, device=target).model.layers[0].mlp
    x = torch.randn(3, 32, device=target).half()
    with torch.no_grad():
        y = torch.compile(mlp, backend=backend, fullgraph=True)(x)
        torch.testing.assert_close(y, mlp(x), rtol=0.01, atol=0.01)


def test_gptq_zero_points_of_both_versions_reach_zero(tmp_path):
    """Version 1 takes one off each in a whole word, so that a zero borrows from the next."""
    given, loaded = parts("gptq_reordered"), []
    zeros = torch.full_like(given[f"{DOWN}.qzeros"], 0x70F05F00)
    for version, less in (("gptq", 0x11111111), ("gptq_v2", 0)):
        scheme = SCHEMES["gptq_reordered"] | {"checkpoint_format": version}
        write(tmp_path, small_model(), scheme, given | {f"{DOWN}.qzeros": zeros - less})
        loaded.append(values_of(tuner.from_pretrained(tmp_path).get_submodule(DOWN)))
    assert torch.equal(*loaded)
    assert loaded[0][0].min() >= 0 >= loaded[0][2].max()


@pytest.mark.parametrize("kind", ["block", "modelopt", "fbgemm", "sparse"])
def test_fp8(tmp_path, kind, target):
    expected = small_model(dtype=torch.bfloat16, hidden_size=192, intermediate_size=320)
    codes = (torch.randn(192, 320) * 60).to(FP8)
    scale = torch.rand({"block": (2, 3), "modelopt": ()}.get(kind, (192, 1))) / 1e3 + 1e-3
    given = {"weight_scale_inv" if kind == "block" else "weight_scale": scale}
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    if kind == "modelopt":
        scheme, given["input_scale"] = None, torch.tensor(0.05)
        stated = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(stated))
        given["k_scale"] = torch.tensor(1.0)
    if kind == "fbgemm":
        scheme = {"quant_method": "fbgemm_fp8"}
    if kind == "sparse":
        codes.view(torch.uint8)[:, ::2] = 0
        sides = {"weights": "channel", "input_activations": "token"}
        fp8 = {"num_bits": 8, "type": "float", "dynamic": True}
        groups = {"all": {side: fp8 | {"strategy": by} for side, by in sides.items()}}
        scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
        scheme["sparsity_config"] = SPARSE | {"format": "dense"}
    given = {f"{DOWN}.{name}": own for name, own in (given | {"weight": codes}).items()}
    model = tuner.from_pretrained(write(tmp_path, expected, scheme, given), device=target)
    w = block_scaled(codes.float(), scale, 128) if kind == "block" else codes.float() * scale
    layer, expected.get_submodule(DOWN).weight.data = model.get_submodule(DOWN), w.bfloat16()
    assert isinstance(layer.weight, tuner.SparseWeight) == (kind == "sparse")
    assert torch.equal(values_of(layer), w)
    assert error_of(model, expected) < 0.05
    if kind == "modelopt":  # a static scale saturates
        x = torch.full((1, 320), 448 * 0.05, device=target).bfloat16()
        assert torch.equal(layer(x * 2), layer(x * 4))


@pytest.mark.parametrize(
    ("by", "scales"), [("tensor", (1,)), ("channel", (192, 1)), ("block", (2, 3))]
)
def test_fp8_weights_for_an_x_of_floats(tmp_path, by, scales):
    weights = {"num_bits": 8, "type": "float", "strategy": by, "block_structure": [128, 128]}
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"": {"weights": weights}}}
    codes, scale = (torch.randn(192, 320) * 60).to(FP8), (torch.rand(scales) / 1e3).bfloat16()
    model = small_model(dtype=torch.bfloat16, hidden_size=192, intermediate_size=320)
    write(tmp_path, model, scheme, {f"{DOWN}.weight": codes, f"{DOWN}.weight_scale": scale})
    w = block_scaled(codes.float(), scale, 128) if by == "block" else codes.float() * scale
    layer = tuner.from_pretrained(tmp_path).get_submodule(DOWN)
    assert torch.equal(layer.weight.to_dense(), w.bfloat16())


def test_pruned_floats_run_sparse_in_bf16_and_other_layers_stay_dense(tmp_path):
    expected = small_model(dtype=torch.float32, tie_word_embeddings=True)
    for pruned in (expected.get_submodule(DOWN), expected.lm_head):
        pruned.weight.data[:, ::2] = 0
    scheme = SCHEMES["bitmask"] | {"sparsity_config": SPARSE | {"format": "dense"}}
    model = tuner.from_pretrained(write(tmp_path, expected, scheme))
    packed = [name for name, own in model.named_modules() if isinstance(own, tuner.nn.Linear)]
    assert (packed, model.dtype) == ([DOWN], torch.bfloat16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert error_of(model, expected) < 0.03


def test_a_quantised_head_is_not_tied(tmp_path):
    sizes = {"hidden_size": 128, "vocab_size": 32, "tie_word_embeddings": True}
    scheme = SCHEMES["gptq"] | {"lm_head": True}
    write(tmp_path, stock := small_model(**sizes), scheme, parts("gptq", "lm_head"))
    model = tuner.from_pretrained(tmp_path)
    assert torch.equal(model.lm_head.weight.to_dense(), LAYERS["gptq"])
    assert torch.equal(model.model.embed_tokens.weight, stock.model.embed_tokens.weight)


def test_a_layer_that_transformers_renames(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    config = transformers.LlavaConfig(text_config=small_model().config, vision_config=vision)
    stock = transformers.LlavaForConditionalGeneration(config).half()
    write(tmp_path, stock, SCHEMES["awq"], parts("awq", f"language_model.{DOWN}"))
    layer = tuner.from_pretrained(tmp_path).model.language_model.layers[0].mlp.down_proj
    assert torch.equal(layer.weight.to_dense(), LAYERS["awq"])
