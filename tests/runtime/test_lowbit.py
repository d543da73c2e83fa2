"""`tuner.gemm` on low-bit weights, by generated kernels and by torch."""

import pytest
import torch

import tuner
from tests.helpers import operands
from tests.runtime.test_quantized import assert_near
from tuner.ops.weights.ggml.formats import FORMATS

pytestmark = pytest.mark.filterwarnings("ignore::tuner.MissWarning")


@pytest.mark.usefixtures("backend")
def test_it_is_the_product_with_the_dense_weight(target):
    x, dense, bias = operands(40, 272, 392, torch.bfloat16, target, bias=True)
    w = tuner.quantize(dense, "int4", group_size=64, symmetric=False)
    expected = x.double() @ w.to_dense().double().T + bias
    for given in (x, x[None], x.T.contiguous().T):
        assert_near(tuner.gemm(given, w, bias).view(40, 272), expected, x.dtype)
    assert tuner.gemm(x[:0], w, bias).shape == (0, 272)
    options = {"w_dtype": "int4", "group_size": 64, "zero_points": True}
    kernel = tuner.load("gemm", (40, 272, 392), "bf16", device=target, bias=True, **options)
    assert_near(kernel(x[:33], w, bias), expected[:33], x.dtype)


def test_x_must_have_the_type_that_was_quantised():
    w = tuner.quantize(torch.ones(8, 32).half(), "int8")
    with pytest.raises(TypeError, match=r"w has dtype torch\.float16; it must match x"):
        tuner.gemm(torch.ones(2, 32).bfloat16(), w)


@pytest.mark.parametrize("format", FORMATS)
def test_ggmls_formats_are_multiplied_with_x_as_it_is(format, target):
    x, dense, bias = operands(21, 40, 512, torch.bfloat16, target, bias=True)
    w = tuner.quantize(dense, format)
    expected = x.double() @ tuner.dequantize(w, x.dtype).double().T + bias
    assert_near(tuner.gemm(x, w, bias), expected, x.dtype)
    assert tuner.gemm(x.float()[:0], w).shape == (0, 40)
    with pytest.raises(TypeError, match="must match x"):
        tuner.gemm(x.to(torch.int8), w)
