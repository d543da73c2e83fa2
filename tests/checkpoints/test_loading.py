"""Plain checkpoints, and all that `tuner.from_pretrained` refuses."""

import json
import re

import pytest
import torch
import transformers

import tuner
from tests.checkpoints.models import DOWN, LAYERS, SCHEMES, error_of, parts, small_model, write
from tuner.checkpoints.tensors import Tensors
from tuner.patching.forwards import tuned_forward_of

pytestmark = pytest.mark.filterwarnings("ignore::tuner.MissWarning")
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", EXPERTS)]
)
def test_a_plain_checkpoint_in_shards_is_the_stock_model_patched(tmp_path, target, kind, changes):
    stock = small_model(kind, torch.bfloat16, **changes)
    stock.generation_config.update(do_sample=True, top_k=7)
    stock.save_pretrained(tmp_path, max_shard_size="10KB")
    model = tuner.from_pretrained(tmp_path, device=target)
    assert (type(model), model.dtype, model.training) == (type(stock), torch.bfloat16, False)
    assert (model.generation_config.top_k, model.name_or_path) == (7, str(tmp_path))
    assert {own.device.type for own in (*model.parameters(), *model.buffers())} == {target}
    assert tuned_forward_of(model.lm_head)
    assert error_of(model, stock) < 0.02
    assert tuner.from_pretrained(str(tmp_path), dtype="FP32").dtype == torch.float32


@pytest.fixture
def refused(tmp_path, monkeypatch):
    """No packed weight may have been read."""

    def refused(message, **options):
        monkeypatch.setattr(Tensors, "read", None)
        with pytest.raises(ValueError, match=message):
            tuner.from_pretrained(tmp_path, **options)

    return refused


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_missing_or_misshapen_tensor_is_named(tmp_path, refused, scheme):
    given, model = parts(scheme), small_model()
    for name, tensor in given.items():
        if tensor is None or name.endswith("shape"):
            continue
        for wrong in (
            None,
            torch.cat([tensor.reshape(-1, *tensor.shape[1:])] * 2),
            tensor.double(),
        ):
            if wrong is not None or not name.endswith("g_idx"):
                write(tmp_path, model, SCHEMES[scheme], given | {name: wrong})
                refused(re.escape(name))


@pytest.mark.parametrize(
    ("scheme", "tensors", "message"),
    [
        (None, {"model.norm.weight": None}, "lacks the tensors model.norm.weight$"),
        (None, {f"{DOWN}.weight": torch.ones(4, 4)}, r"weight is \[4, 4\].* needs \[32, 128\]"),
        (None, parts("awq"), "qweight is quantised, but its config does not say how"),
        (None, {f"{DOWN}.weight": torch.ones(32, 128).char()}, "does not say how"),
        ({"quant_method": "bitsandbytes"}, {}, "no kernels .*quant_method bitsandbytes"),
        (SCHEMES["awq"] | {"version": "gemv"}, {}, "awq with 4 bits in the layout gemv"),
        (SCHEMES["gptq"] | {"bits": 3}, {}, "gptq with 3 bits"),
        (SCHEMES["gptq"] | {"checkpoint_format": "marlin"}, {}, "layout marlin"),
        (SCHEMES["gptq"] | {"group_size": 40}, {}, "groups of 40"),
        (SCHEMES["gptq"] | {"dynamic": {".*mlp": {"bits": 8}}}, {}, r"other settings for \.\*mlp"),
        (SCHEMES["gptq_int8"] | {"sym": False}, {}, "zero points in int8"),
        (SCHEMES["bitmask"] | {"transform_config": {"config_groups": {}}}, {}, "rotations"),
        (SCHEMES["awq"], parts("awq") | {f"{DOWN}.pre_quant_scale": torch.ones(128)}, "no part of"),
        (SCHEMES["awq"], parts("awq") | {f"{DOWN}.bias": torch.ones(32)}, "bias is no part of"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, refused, scheme, tensors, message):
    write(tmp_path, small_model(), scheme, tensors)
    refused(message)


def test_a_config_as_it_is_typed(tmp_path, refused):
    typed = SCHEMES["gptq"] | {"bits": "4", "group_size": 32.0}
    write(tmp_path, model := small_model(), typed, parts("gptq"))
    layer = tuner.from_pretrained(tmp_path).get_submodule(DOWN)
    assert torch.equal(layer.weight.to_dense(), LAYERS["gptq"])
    model.config.hidden_act = "SILU"
    write(tmp_path, model)
    refused("it does not know 'SILU'")


def test_a_type_that_the_weights_do_not_take(tmp_path, refused):
    write(tmp_path, small_model(), SCHEMES["awq"], parts("awq"))
    refused("take an x in bf16 or fp16, not fp32", dtype=torch.float32)
    refused("dtype is 'int4'", dtype="int4")


def test_an_idle_bias_and_a_layer_beyond_the_model_are_left_out(tmp_path):
    extra = parts("awq", "mtp.proj") | {f"{DOWN}.bias": torch.zeros(32)}
    write(tmp_path, small_model(), SCHEMES["awq"], parts("awq") | extra)
    assert tuner.from_pretrained(tmp_path).get_submodule(DOWN).bias is None


@pytest.mark.parametrize(
    ("scheme", "name", "value", "message"),
    [
        ("awq", "scales", torch.inf, "a scale that is not finite"),
        ("gptq_reordered", "g_idx", 9, "its groups do not each have 32 columns"),
        ("bitmask", "bitmask", 255, "row 0 of its bitmask"),
    ],
)
def test_values_that_make_no_sense(tmp_path, scheme, name, value, message):
    wrong = {f"{DOWN}.{name}": torch.full_like(LAYERS[f"{scheme}.{name}"], value)}
    write(tmp_path, small_model(), SCHEMES[scheme], parts(scheme) | wrong)
    with pytest.raises(ValueError, match=f"{DOWN}.*{message}"):
        tuner.from_pretrained(tmp_path)


def test_damaged_files(tmp_path, refused):
    weights = write(tmp_path, small_model()) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    refused("model.safetensors is no whole safetensors file")
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("git lfs pull")
    weights.rename(tmp_path / "pytorch_model.bin")
    refused("has no model.safetensors; only safetensors are read, and nothing is unpickled")
    for shard, message in (("a.safetensors", "has no a.safetensors"), ("../a", "files beside it")):
        index = {"weight_map": {"lm_head.weight": shard}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        refused(message)


def test_a_models_own_code_is_never_run(tmp_path, refused):
    path = write(tmp_path, small_model()) / "config.json"
    (tmp_path / "own.py").write_text("raise SystemExit")
    config = json.loads(path.read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    path.write_text(json.dumps(config | {"attn_implementation": "someone/kernel"}))
    assert type(tuner.from_pretrained(tmp_path)) is transformers.LlamaForCausalLM
    path.write_text(json.dumps(config | {"model_type": "own", "architectures": ["Model"]}))
    refused("own code is never run")


@pytest.mark.parametrize("quantize", ["int4", "int8", "fp8"])
def test_what_a_converted_model_saved_is_not_taken_for_floats(tmp_path, refused, quantize):
    tuner.patch(model := small_model(), quantize=quantize)
    model.save_pretrained(tmp_path)
    refused("as a converted model saves it")


def test_transformers_is_given_no_floats_for_a_packed_layer(tmp_path):
    """Its weight is one value, repeated, until the packed one takes its place."""
    held = []

    def note(module, name, parameter):
        if parameter.shape == (32, 128) and not parameter.is_meta:
            held.append(parameter.untyped_storage().nbytes())

    write(tmp_path, small_model(), SCHEMES["awq"], parts("awq"))
    with torch.nn.modules.module.register_module_parameter_registration_hook(note):
        tuner.from_pretrained(tmp_path, dtype="bf16")
    assert held == [2]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("device", ["cuda", 0])
def test_a_missing_gpu_is_named_before_anything_is_read(device, tmp_path):
    with pytest.raises(ValueError, match=f"device is {device!r}, but .*(CUDA|GPU)"):
        tuner.from_pretrained(tmp_path / "absent", device=device)
