"""The operators on ggml's formats, by generated kernels and by torch."""

import pytest
import torch

import tuner
from tests.ggml import RECORDED, vector
from tests.helpers import same_bits

served = pytest.mark.usefixtures("backend")


def recorded(format, target):
    w = tuner.QuantWeight.from_bytes(vector("bytes", format), format, (16, 512))
    return w.to(target), vector("dequant", format).double().to(target)


def assert_product(y, x, values):
    """Rounding x costs about 0.5% of a result's spread."""
    expected = x.double() @ values.T
    assert (y.dtype, y.shape) == (x.dtype, expected.shape)
    atol = 0.03 * float(expected.std())
    torch.testing.assert_close(y.double(), expected, rtol=torch.finfo(y.dtype).eps, atol=atol)


@served
@pytest.mark.parametrize("format", RECORDED)
def test_the_error_is_no_worse_than_ggmls(target, format):
    (w, values), x = recorded(format, target), vector("x").to(target)
    exact = (values @ x.double()).cpu()
    ours, theirs = (
        (y.cpu() - exact).norm() for y in (tuner.quant_gemv(x, w), vector("dot", format))
    )
    assert ours <= 1.01 * theirs


@served
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_x_is_rounded_alike_whatever_serves(target, dtype):
    """Outliers make the rounding coarse, and halves of them lie on its ties."""
    (w, values), x = recorded("q8_0", target), torch.randn(40, 16, 32, device=target)
    x[..., 0] = 127 * 2.0 ** torch.randint(-2, 1, (40, 16), device=target)
    x[..., 1] = x[..., 0] / 2
    x = x.to(dtype)
    steps = x[..., :1].double() / 127
    expected = ((x / steps).round() * steps).flatten(1) @ values.T
    y = tuner.quant_gemv(x.flatten(1), w).double()
    torch.testing.assert_close(y, expected, rtol=torch.finfo(dtype).eps, atol=1e-5 * expected.std())


@served
def test_any_layout_and_any_number_of_rows(target):
    w, values = recorded("q4_k", target)
    x = torch.randn(40, 512, dtype=torch.bfloat16, device=target)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    wide = torch.cat([x, x], 1)[:, 3:515]
    for given in (x, x.view(2, 20, 512), x.T.contiguous().T, shifted, wide, x[:1].expand(40, -1)):
        assert_product(tuner.quant_gemv(given, w), given, values)
    out = x.new_empty(40, 32)[:, ::2]
    assert tuner.quant_gemv(x, w, out=out) is out
    assert same_bits(out, tuner.quant_gemv(x, w))
    kernel = tuner.load("quant_gemv", (40, 16, 512), "bf16", device=target, w_dtype="q4_k")
    assert_product(kernel(x[:33], w), x[:33], values)
    with pytest.raises(ValueError, match="this kernel is for"):
        kernel(x, recorded("q6_k", target)[0])


@served
def test_odd_rows_of_x_leave_the_others_alone(target):
    w, values = recorded("q4_k", target)
    x = torch.randn(40, 512, dtype=torch.bfloat16, device=target)
    x[0, 5], x[1, 500], x[2], x[3], x[4] = torch.nan, torch.inf, 0, x[3] * 1e30, x[4] * 1e-30
    y = tuner.quant_gemv(x, w)
    assert not y[:2].isfinite().any()
    assert not y[2].any()
    for rows in (3, 4, slice(5, None)):
        assert_product(y[rows], x[rows], values)


@served
def test_values_in_each_type(target):
    w, values = recorded("q6_k", target)
    assert same_bits(tuner.dequantize(w), values.float())
    out = torch.empty(16, 512, dtype=torch.float16, device=target)
    assert tuner.dequantize(w, out=out) is out
    assert same_bits(out, values.float().half())
    assert same_bits(tuner.dequantize(w, "half"), out)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 256), (2, 0, 256), (2, 16, 0)])
def test_empty_sizes(target, m, n, k):
    w = tuner.quantize(torch.ones(n, k, device=target), "q4_k")
    y = tuner.quant_gemv(torch.ones(m, k, device=target), w)
    assert torch.equal(y, torch.zeros(m, n, device=target))
    if m:
        assert tuner.dequantize(w).shape == (n, k)


def test_a_gradient_reaches_x():
    (w, values), x = recorded("q8_0", "cpu"), vector("x").requires_grad_()
    tuner.quant_gemv(x, w).sum().backward()
    torch.testing.assert_close(x.grad, values.sum(0).float())


def test_bad_arguments():
    (w, values), x = recorded("q4_k", "cpu"), vector("x")
    for call, message in (
        (lambda: tuner.quant_gemv(x, values), "w must be a QuantWeight"),
        (lambda: tuner.quant_gemv(x[:256], w), r"it must be \[..., 512\]"),
        (lambda: tuner.quant_gemv(x.double(), w), "torch.float64"),
        (lambda: tuner.quant_gemv(w, w), "x must be a torch.Tensor"),
        (lambda: tuner.quant_gemv(x, w, out=torch.empty(15)), "out"),
        (lambda: tuner.dequantize(w, torch.int8), "it must be bf16, fp16, fp32"),
        (lambda: tuner.gemm(x[:256], w), r"it must be \[\.\.\., 512\] to match w"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
