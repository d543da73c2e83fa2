"""`tuner.gemm` on prepacked weights, by generated kernels and by torch."""

import pytest
import torch

import tuner
from tests.helpers import assert_linear, operands, same_bits, values_of
from tests.runtime.test_quantized import assert_near, codes

served = pytest.mark.usefixtures("backend")


@served
@pytest.mark.parametrize(
    ("shape", "dtype"), [((40, 272, 384), torch.float32), ((37, 1001, 523), torch.bfloat16)]
)
def test_it_is_the_plain_product(target, shape, dtype, request):
    x, w, bias = operands(*shape, dtype, target, bias=True)

    def check(y, given):
        # torch's own bf16 product on a GPU rounds more coarsely than our kernels may.
        coarse = target == "cuda" and request.node.callspec.params["backend"] == "torch"
        if coarse and dtype == torch.bfloat16:
            assert_near(y, given.double() @ w.double().T + bias, dtype)
        else:
            assert_linear(y, given, w, bias)

    source = w.T.contiguous().T
    packed = tuner.prepack(source)
    source.zero_()
    assert tuner.prepack(packed) is packed
    assert same_bits(packed.to_dense(), w)
    for given in (x, x[None], x.T.contiguous().T):
        check(tuner.gemm(given, packed, bias), given)
    assert tuner.gemm(x[:0], packed, bias).shape == (0, len(w))
    kernel = tuner.load("gemm", shape, dtype, device=target, bias=True, prepacked=True)
    check(kernel(x[:33], packed, bias), x[:33])


@served
def test_narrow_types(target):
    x, w = codes(40, torch.int8, target), codes(272, torch.int8, target)
    assert torch.equal(tuner.gemm(x, tuner.prepack(w)).double(), x.double() @ w.double().T)
    x, w = (codes(rows, torch.float4_e2m1fn_x2, target) for rows in (40, 272))
    y = tuner.gemm(x, tuner.prepack(w), x_scale=0.5, w_scale=0.25)
    assert_near(y, values_of(x) @ values_of(w).T / 8, torch.bfloat16)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_torch_takes_one_that_is_laid_out_as_on_a_gpu(activation, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    x, w = operands(3, 8, 16, torch.float32, "cpu")
    packed = tuner.PrepackedWeight.around(w, tuner.prepack(w).packing)
    assert torch.equal(*(tuner.gemm(x, each, activation=activation) for each in (packed, w)))


@pytest.mark.parametrize(("n", "k"), [(0, 8), (8, 0)])
def test_empty_weights(n, k):
    y = tuner.gemm(torch.ones(2, k), tuner.prepack(torch.ones(n, k)))
    assert torch.equal(y, torch.zeros(2, n))


def test_bad_arguments():
    w = tuner.prepack(torch.ones(4, 8))
    for call, message in (
        (lambda: tuner.prepack(torch.ones(4, 8).double()), "prepack takes bf16"),
        (lambda: tuner.prepack(torch.ones(4)), r"it must be \[N, K\]"),
        (lambda: tuner.gemm(torch.ones(2, 16), w), r"16"),
        (lambda: tuner.gemm(torch.ones(2, 8).half(), w), "float16"),
        (lambda: w.to(torch.half), "takes a device"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
