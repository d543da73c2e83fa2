"""GGUF files, against the model that they were written from and against transformers' reading."""

import copy

import gguf
import pytest
import torch
import transformers

import tuner
from tests.checkpoints.models import IDS, error_of, small_model, values_of

pytestmark = pytest.mark.filterwarnings("ignore::tuner.MissWarning")
Q8_0 = gguf.GGMLQuantizationType.Q8_0
WIDER = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 16}


def write(path, model, changes=None, fields=None, **options):
    """Write a model as llama.cpp's converter does, in Q8_0, and round the model's weights alike."""
    config, kind, rope = model.config, model.config.model_type, model.config.rope_parameters
    writer = gguf.GGUFWriter(path, (fields or {}).get("architecture", kind), **options)
    given = {
        "block_count": 1, "embedding_length": 64, "feed_forward_length": 96, "head_count": 2,
        "head_count_kv": 1, "key_length": 32, "context_length": 64, "eos_token_id": 2,
        "layer_norm_rms_eps": config.rms_norm_eps, "rope_freq_base": rope["rope_theta"],
    }  # fmt: skip
    if rope["rope_type"] == "yarn":
        given |= {"rope_scaling_type": gguf.RopeScalingType.YARN, "rope_scaling_factor": 4.0}
        given["rope_scaling_orig_ctx_len"] = 16
    for name, value in (given | {"vocab_size": 70} | (fields or {})).items():
        if name != "architecture" and value is not None:
            getattr(writer, f"add_{name}")(value)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], 1), {}
    for name, w in model.named_parameters():
        if w.dim() == 2:
            rounded = gguf.dequantize(gguf.quantize(w.detach().numpy(), Q8_0), Q8_0)
            w.data.copy_(torch.from_numpy(rounded))
        own = w.detach()
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            own = own.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(name, (".weight", ".bias"))] = own
    if rope["rope_type"] == "llama3":
        usual = 100.0 ** (-torch.arange(0, 32, 2) / 32)
        tensors["rope_freqs.weight"] = usual / model.model.rotary_emb.inv_freq
    for name, w in (tensors | (changes or {})).items():
        if w is not None and w.dim() == 2 and "attn_k" not in name:
            writer.add_tensor(name, gguf.quantize(w.numpy(), Q8_0), raw_dtype=Q8_0)
        elif w is not None:
            writer.add_tensor(name, w.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def stock_model(kind="llama", **changes):
    model = small_model(kind, torch.float32, max_position_embeddings=64, **WIDER | changes)
    for vector in (own for own in model.parameters() if own.dim() == 1):
        vector.data += torch.randn_like(vector) / 3
    return model


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {}),
    ],
)
def test_it_is_the_model_that_was_written(tmp_path, target, kind, changes):
    stock = stock_model(kind, **changes)
    path = write(tmp_path / "a.gguf", stock)
    model = tuner.from_pretrained(path, device=target, dtype="fp32")
    for name, w in stock.named_parameters(remove_duplicate=False):
        owner, _, last = name.rpartition(".")
        own = (
            values_of(model.get_submodule(owner)) if last == "weight" else model.get_parameter(name)
        )
        assert torch.equal(own.cpu(), w), name
    table, rope = model.model.embed_tokens, model.model.rotary_emb
    assert (table.weight is model.lm_head.weight) == stock.config.tie_word_embeddings
    assert isinstance(table.weight, tuner.QuantWeight)
    torch.testing.assert_close(rope.inv_freq.cpu(), stock.model.rotary_emb.inv_freq)
    assert error_of(model, stock) < 0.02
    assert error_of(copy.deepcopy(model).bfloat16(), stock) < 0.04
    assert model.generation_config.eos_token_id == [2]
    assert model.generate(IDS.to(target), max_new_tokens=2, min_new_tokens=2).shape == (1, 7)


def test_transformers_reads_the_same_from_it(tmp_path):
    write(tmp_path / "a.gguf", stock_model())
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file="a.gguf", dtype=torch.float32, use_kernels=False
    )
    assert error_of(tuner.from_pretrained(tmp_path, gguf_file="a.gguf"), theirs) < 0.02


def test_a_folder_in_place_of_its_file(tmp_path):
    write(tmp_path / "a.gguf", stock_model())
    with pytest.raises(ValueError, match=r"no config\.json; .* such as .*a\.gguf$"):
        tuner.from_pretrained(tmp_path)


def test_a_split_file(tmp_path):
    write(tmp_path / "a.gguf", stock := stock_model(), split_max_tensors=5)
    assert error_of(tuner.from_pretrained(tmp_path / "a-00002-of-00003.gguf"), stock) < 0.02


@pytest.mark.parametrize(
    ("changes", "fields", "message"),
    [
        ({}, {"architecture": "mamba"}, "its architecture is mamba; these load: llama"),
        ({}, {"block_count": None}, "it has no field llama.block_count"),
        ({}, {"expert_count": 8}, "experts"),
        ({}, {"rope_dimension_count": 8}, "RoPE must turn them all"),
        ({"blk.0.ffn_up.weight": None}, {}, "lacks the tensors model.layers.0.mlp.up_proj.weight"),
        ({"blk.0.ffn_up.weight": torch.ones(5, 64)}, {}, r"ffn_up.weight stands for \[5, 64\]"),
        ({"blk.0.ssm_a": torch.ones(5)}, {}, "blk.0.ssm_a has no place"),
    ],
)
def test_what_cannot_be_run_is_named(tmp_path, changes, fields, message):
    with pytest.raises(ValueError, match=message):
        tuner.from_pretrained(write(tmp_path / "a.gguf", stock_model(), changes, fields))


def test_a_table_is_looked_up_as_torch_does():
    w = tuner.quantize(torch.randn(21, 256), "q6_k")
    table, ids = tuner.nn.Embedding(w, torch.bfloat16), torch.tensor([[20, 0], [17, 17]])
    assert torch.equal(table(ids), tuner.dequantize(w, torch.bfloat16)[ids])
    assert torch.equal(torch.compile(table, backend="aot_eager", fullgraph=True)(ids), table(ids))
    assert table.float()(ids[:0]).shape == (0, 2, 256)
    for wrong in (21, -1):
        with pytest.raises(IndexError):
            table(torch.tensor([wrong]))


def test_a_search_of_the_file_lists_all_that_its_model_calls(tmp_path, run_json):
    write(path := tmp_path / "model.gguf", stock_model())
    listed = run_json("search", "--model", path, "--target", "cpu", "--dry-run")
    assert {own["op"] for own in listed} == {
        "quant_gemv",
        "gemm",
        "rms_norm",
        "swiglu",
        "attention",
    }
