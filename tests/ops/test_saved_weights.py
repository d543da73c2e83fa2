"""The saved forms of quantised and prepacked weights, and of experts. Sparse ones have a file."""

import copy
import io
import lzma
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

import tuner
from tests.ggml import vector
from tests.helpers import same_bits
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.ggml.formats import FORMATS

FIXTURES = Path(__file__).parent / "fixtures"
DENSE_TYPES = ("bf16", "fp16", "fp8", "int8", "fp4", "fp32")


def counting(*shape):
    """Bytes that no library's random numbers decide."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 251).byte().view(shape)


def matrix(dtype):
    return counting(19, 5 * DTYPES[dtype].itemsize).view(DTYPES[dtype].torch)


def weights():
    return tuner.quantize(vector("w"), "q5_0"), tuner.prepack(matrix("bf16"))


@pytest.mark.parametrize("version", range(1, tuner.QuantWeight.version + 1))
def test_every_quantised_version_opens_whole(version):
    tensors = load_file(FIXTURES / f"quant_v{version}.safetensors")
    for name, format in FORMATS.items():
        w = tuner.QuantWeight.from_state_dict(tensors, f"{name}.")
        assert (w.w_dtype, w.shape) == (name, (2, format.size))
        assert torch.equal(w.to_bytes(), counting(2, format.nbytes))


@pytest.mark.parametrize("version", range(1, tuner.PrepackedWeight.version + 1))
def test_every_prepacked_version_opens_whole(version):
    tensors = load_file(FIXTURES / f"prepacked_v{version}.safetensors")
    for dtype in DENSE_TYPES:
        w = tuner.PrepackedWeight.from_state_dict(tensors, f"{dtype}.")
        assert (w.dtype, w.shape) == (DTYPES[dtype].torch, (19, 5))
        assert same_bits(w.to_dense(), matrix(dtype))


def experts():
    """Each row reaches the largest code and has a power of two for its scale, so nothing rounds."""
    values = (counting(2, 3, 16).remainder(4) * 2 * (torch.arange(16) % 2)).bfloat16()
    values[..., 1] = -6
    return values, {"low": tuner.quantize(values, "mxfp4"), "sparse": tuner.sparsify(values, "2:4")}


@pytest.mark.parametrize("version", range(1, tuner.ExpertsWeight.version + 1))
def test_every_version_of_experts_opens_whole(version):
    saved = load(lzma.decompress((FIXTURES / f"experts_v{version}.safetensors.xz").read_bytes()))
    values, made = experts()
    for name, own in made.items():
        w = tuner.ExpertsWeight.from_state_dict(saved, f"{name}.")
        assert w.format == own.format
        assert torch.equal(w.to_dense(), values)
        with pytest.raises(ValueError, match="blocks for each expert"):
            w.from_state_dict(w.state_dict() | {"data": w.data[0]})


@pytest.mark.parametrize("w", [*weights(), *experts()[1].values()], ids=repr)
def test_torch_saves_and_copies_them(w, target):
    file = io.BytesIO()
    torch.save({"w": w.to(target)}, file)
    file.seek(0)
    for twin in (torch.load(file, weights_only=True)["w"], copy.deepcopy(w.to(target))):
        assert (type(twin), twin.format, twin.device.type) == (type(w), w.format, target)
        assert same_bits(twin.cpu().data, w.data)


@pytest.mark.parametrize("w", weights(), ids=repr)
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("header", lambda t: t + torch.tensor([1, 0, 0, 0]), "format version 2.*upgrade"),
        ("header", lambda t: t + torch.tensor([0, 0, 0, 99]), "header is damaged"),
        ("header", lambda t: t[:2], "header is damaged"),
        ("header", lambda t: t.float(), "header is damaged"),
        ("data", lambda t: t[1:], "needs|bytes"),
        ("data", lambda t: None, "no tensor named 'data'"),
    ],
)
def test_damage_is_named(w, name, change, message):
    tensors = w.state_dict()
    with pytest.raises(ValueError, match=message):
        type(w).from_state_dict(tensors | {name: change(tensors[name])})
