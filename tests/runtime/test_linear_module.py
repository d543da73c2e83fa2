"""`tuner.nn.Linear` with each kind of weight, against its values in float64."""

import copy
import io

import pytest
import safetensors.torch
import torch

import tuner
from tuner.nn import Linear

N, K = 24, 256


def quantized(w, dtype, pack=lambda codes: codes):
    codes, scale = tuner.quantize_rows(w, dtype)
    return pack(codes), scale


def in_blocks(w):
    scale = torch.stack([part.abs().max() for part in w.chunk(2, 1)])[None].float() / 448
    return (w / scale.repeat_interleave(128, 1)).to(torch.float8_e4m3fn), scale


KINDS = {
    "plain": (lambda w: (w, None), 0.01),
    "prepacked": (lambda w: (tuner.prepack(w), None), 0.01),
    "2:4": (lambda w: (tuner.sparsify(w, "2:4"), None), 0.01),
    "q8_0": (lambda w: (tuner.quantize(w, "q8_0"), None), 0.02),
    "int4": (lambda w: (tuner.quantize(w, "int4", symmetric=False), None), 0.15),
    "mxfp4": (lambda w: (tuner.quantize(w, "mxfp4"), None), 0.2),
    "fp8": (lambda w: quantized(w, "fp8"), 0.06),
    "fp8 blocks": (in_blocks, 0.06),
    "fp4": (lambda w: quantized(w, "fp4"), 0.25),
    "int8": (lambda w: quantized(w, "int8"), 0.02),
    "fp4 prepacked": (lambda w: quantized(w, "fp4", tuner.prepack), 0.25),
    "int8 6:8": (lambda w: quantized(w, "int8", lambda codes: tuner.sparsify(codes, "6:8")), 0.02),
}


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")


def made(kind):
    """A layer, and a check that one computes the same as it should."""
    (pack, most), w = KINDS[kind], torch.randn(N, K).bfloat16() * (torch.arange(K) % 4 < 2)
    bias, (weight, scale) = torch.randn(N).bfloat16() * 4, pack(w.clone())

    def check(layer, dtype=torch.bfloat16, device="cpu"):
        x = torch.randn(2, 3, K).to(dtype)
        y, expected = layer(x.to(device)), x.double() @ w.double().T + bias
        assert (y.dtype, y.shape) == (dtype, expected.shape)
        assert (y.cpu() - expected).norm() < most * expected.norm()

    return torch.nn.Sequential(Linear(weight, bias.clone(), scale=scale)), check


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_copied_moved_and_cast(kind, target):
    layer, check = made(kind)
    torch.save(layer, file := io.BytesIO())
    check(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    moved = copy.deepcopy(layer).to(target, torch.float16)
    check(moved, torch.float16, target)
    check(layer)
    assert (layer[0].in_features, layer[0].out_features) == (K, N)
    assert layer[0].weight_scale is None or torch.equal(
        moved[0].weight_scale.cpu(), layer[0].weight_scale
    )


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_code_sees_what_is_loaded_from_safetensors(kind, tmp_path):
    (layer, check_old), (other, check_new) = made(kind), made(kind)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    check_old(compiled)
    safetensors.torch.save_file(other.state_dict(), tmp_path / "layer")
    stored = safetensors.torch.load_file(tmp_path / "layer")
    layer.load_state_dict(stored)
    check_new(compiled)
    third, _ = made(kind)
    third.load_state_dict(stored, assign=True)
    check_new(third)


@pytest.mark.parametrize(
    ("kind", "other", "message"),
    [
        ("2:4", "int8 6:8", r"0.weight: it is <SparseWeight \[24, 256\] int8 6:8"),
        ("fp8", "plain", "0.weight: it is torch.bfloat16, and this layer holds torch.float8"),
        (
            "plain",
            "fp8",
            "0.weight: it is torch.float8_e4m3fn, and this layer holds torch.bfloat16",
        ),
        ("2:4", "plain", "0.weight: it is torch.bfloat16, and this layer holds <SparseWeight"),
        ("plain", "2:4", "0.weight: it is packed, and this layer holds torch.bfloat16"),
        ("fp8", "fp8 blocks", r"with a scale of the shape \(24, 1\)"),
        ("q8_0", "2:4", "header is damaged"),
    ],
)
def test_a_weight_of_another_kind_is_refused_and_changes_nothing(kind, other, message):
    layer, check = made(kind)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(made(other)[0].state_dict(), strict=False)
    check(layer)


@pytest.mark.parametrize("kind", [*KINDS][1:])
def test_a_stock_layer_cannot_load_it(kind):
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        torch.nn.Linear(K, N).load_state_dict(made(kind)[0][0].state_dict(), strict=False)


def test_codes_are_not_loaded_without_their_scale():
    layer, check = made("int8")
    with pytest.raises(RuntimeError, match="must come with a scale"):
        layer.load_state_dict({"0.weight": made("int8")[0][0].weight}, strict=False)
    check(layer)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_autocast_and_fp32(kind):
    (layer, check), x = made(kind), torch.randn(3, K, requires_grad=True)
    check(layer.float(), torch.float32)
    y = layer[0](input=x)
    y.sum().backward()
    with torch.no_grad():
        assert torch.equal(y, layer(x))
        columns = (layer(torch.eye(K)) - layer[0].bias).sum(1)
        with torch.autocast("cpu"):
            assert (layer(x.bfloat16()) - y).norm() < KINDS[kind][1] * y.norm()
    torch.testing.assert_close(x.grad[0], columns, rtol=0.01, atol=0.01)


def test_a_missing_weight_is_named():
    layer, _ = made("2:4")
    missing = layer.load_state_dict({"0.bias": torch.ones(N)}, strict=False).missing_keys
    assert missing == ["0.weight", "0.weight_header"]


def test_a_plain_one_stands_for_torchs_and_shares_its_parameters():
    stock = torch.nn.Linear(5, 3)
    layer = tuner.nn.Linear(stock.weight, stock.bias)
    assert layer.weight is stock.weight and layer.state_dict().keys() == stock.state_dict().keys()
    layer(torch.ones(2, 5)).sum().backward()
    assert torch.equal(stock.weight.grad, torch.full((3, 5), 2.0))


def test_patch_leaves_it_alone():
    layer, _ = made("2:4")
    assert tuner.patch(layer).skipped == {"0": "it calls tuned kernels already"}


CODES = torch.ones(4, 8, dtype=torch.int8)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"weight": [[1.0]]}, "not list"),
        ({"weight": torch.ones(4)}, r"must be \[N, K\]"),
        ({"weight": CODES.double()}, "dtype torch.float64"),
        ({"weight": CODES}, "needs scale="),
        ({"weight": CODES.float(), "scale": torch.ones(4)}, "fp32 takes no scale="),
        ({"weight": CODES, "scale": 0.5}, "scale must be a torch.Tensor"),
        ({"weight": CODES, "scale": torch.ones(4, 2)}, r"scale has shape \(4, 2\)"),
        ({"weight": CODES.float(), "bias": torch.ones(8)}, r"it must be \(4,\)"),
    ],
)
def test_bad_arguments_are_named(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Linear(**given)
