"""ggml's formats, against its recorded results and the gguf package."""

import gguf
import pytest
import torch

import tuner
from tests.ggml import RECORDED, kind, vector
from tests.helpers import same_bits
from tuner.ops import get_operator
from tuner.ops.weights.ggml.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::tuner.MissWarning")
W = vector("w")


def error(values, w):
    return float((values - w).square().mean().sqrt())


@pytest.mark.parametrize("format", RECORDED)
def test_ggmls_bytes_decode_to_its_bits(format):
    w = tuner.QuantWeight.from_bytes(vector("bytes", format), format, (16, 512))
    assert same_bits(tuner.dequantize(w), vector("dequant", format))
    assert torch.equal(w.to_bytes(), vector("bytes", format))


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"q8_k"}))
def test_any_bytes_decode_as_gguf_has_them(format):
    """With a ragged panel, and for the small blocks half a step."""
    size, nbytes = gguf.GGML_QUANT_SIZES[kind(format)]
    raw = torch.randint(256, (19, 3 * nbytes), dtype=torch.uint8)
    w = tuner.QuantWeight.from_bytes(raw, format, (19, 3 * size))
    expected = torch.from_numpy(gguf.quants.dequantize(raw.numpy(), kind(format)))
    torch.testing.assert_close(tuner.dequantize(w), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(w.to_bytes(), raw)


@pytest.mark.parametrize("format", ["q4_0", "q5_0", "q5_1", "q8_0"])
def test_the_simple_formats_get_ggmls_bytes(format):
    expected = torch.from_numpy(gguf.quants.quantize(W.numpy(), kind(format)))
    assert torch.equal(tuner.quantize(W, format).to_bytes(), expected)


def test_so_does_q8_k():
    w = tuner.quantize(vector("x")[None], "q8_k")
    assert torch.equal(w.to_bytes()[0], vector("x_Q8_K_bytes"))
    assert torch.equal(tuner.dequantize(w)[0], vector("x_Q8_K_dequant"))


@pytest.mark.parametrize("format", RECORDED)
def test_the_error_is_within_five_percent_of_ggmls(format):
    raw = tuner.quantize(W, format).to_bytes().numpy()
    ours = torch.from_numpy(gguf.quants.dequantize(raw, kind(format)))
    assert error(ours, W) <= 1.05 * error(vector("dequant", format), W)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_constants_and_one_sign(format):
    w = torch.stack([W[0] * 0, W[0] * 0 + 0.25, W[0] * 0 - 3, W[1].abs(), -W[2].abs()])
    values = tuner.dequantize(tuner.quantize(w, format))
    assert not values[0].any()
    torch.testing.assert_close(values[1:3], w[1:3], rtol=0.01, atol=0)
    assert error(values[3:], w[3:]) < 0.4 * error(0, w[3:])


def test_any_float_layout_is_packed_and_left_alone():
    source = torch.nn.Parameter(W.bfloat16().T.contiguous().T)
    before, expected = source.clone(), tuner.quantize(source.detach().float().contiguous(), "q4_k")
    for spelling in ("Q4_K", "q4k", kind("q4_k"), "GGML_TYPE_Q4_K"):
        w = tuner.quantize(source, spelling)
        assert (w.shape, w.w_dtype, w.nbytes) == ((16, 512), "q4_k", 16 * 288)
        assert torch.equal(w.data, expected.data)
    assert torch.equal(source, before)


def test_bytes_in_any_container_are_copied():
    raw = vector("bytes", "q6_k")
    for given in (raw.numpy().tobytes(), raw.numpy(), raw.flatten().view(torch.int8)):
        assert torch.equal(tuner.QuantWeight.from_bytes(given, "q6_k", [16, 512]).to_bytes(), raw)
    mutable = bytearray(raw.numpy().tobytes())
    w = tuner.QuantWeight.from_bytes(mutable, "q6_k", (16, 512))
    mutable[0] ^= 1
    assert torch.equal(w.to_bytes(), raw)


def spoiled(value):
    w = W.clone()
    w[3, 300] = value
    return w


@pytest.mark.parametrize(
    ("w", "format", "message"),
    [
        (torch.zeros(2, 2752), "q4_k", "K is 2752, which is no multiple of q4_k's blocks of 256"),
        (
            W,
            "iq4_xs",
            "w_dtype must be one of int4, int8, fp8, mxfp4, nvfp4, q4_0, .* not 'iq4_xs'",
        ),
        (W, "Q4_K_M", "a file's mix of formats"),
        (W[0], "q4_k", r"shape \(512,\); it must be \[N, K\]"),
        (W.int(), "q4_k", "torch.int32"),
        (W.numpy(), "q4_k", "not ndarray"),
        (spoiled(torch.nan), "q4_k", "not finite.* row 3 among columns 256 to 511"),
        (spoiled(1e30), "q6_k", "too large for q6_k, in row 3"),
        (spoiled(1e9), "q4_0", "row 3 among columns 288 to 319"),
    ],
)
def test_what_cannot_be_quantised(w, format, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuner.quantize(w, format)


@pytest.mark.parametrize(
    ("raw", "shape", "message"),
    [
        (bytes(143), (1, 256), r"raw has 143 bytes; a q4_k weight \[1, 256\] has 144"),
        (bytes(144), (256,), "it must be .N, K."),
        (bytes(144), (2, 128), "K is 128"),
        (W, (1, 256), "it must be uint8"),
        ("text", (1, 256), "not str"),
    ],
)
def test_bytes_that_do_not_fit(raw, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuner.QuantWeight.from_bytes(raw, "q4_k", shape)


def test_a_format_given_as_the_dtype_is_the_weights():
    op = get_operator("quant_gemv")
    for target, dtype in (("cpu", "fp32"), ("cuda", "bf16")):
        workload = op.workload("1x16x256", "Q6_K", target=target)
        assert (workload.dtype, workload.options) == (dtype, {"w_dtype": "q6_k"})
    with pytest.raises(ValueError, match="K is 2752"):
        op.workload("1x16x2752", "q4_k")
