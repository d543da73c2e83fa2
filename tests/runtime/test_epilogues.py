"""`tuner.gemm` with a residual and with SwiGLU, against torch's own operators."""

import pytest
import torch
from torch.nn.functional import linear, silu

import tuner
from tests.helpers import operands


def expected(x, w, bias, residual):
    y = linear(x.double(), w.double(), bias.double())
    return silu(y[..., ::2]) * y[..., 1::2] + residual


@pytest.mark.parametrize("is_tuned", [False, True])
def test_in_every_form_of_call(target, is_tuned, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error" if is_tuned else "ignore")
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    x, w, bias = operands(24, 96, 64, torch.float16, target, bias=True)
    x, wide = x.view(2, 12, 64), torch.randn(2, 12, 96, device=target).half()

    def check(residual, **out):
        wanted = expected(x, w, bias, residual)
        y = tuner.gemm(x, w, bias, activation="swiglu", residual=residual, **out)
        torch.testing.assert_close(y.double(), wanted, rtol=0.005, atol=0.01)
        assert y is out.get("out", y)

    plain = wide[..., :48].contiguous()
    if is_tuned:
        with tuner.autotune(trials=2, backends=["tvm"]):
            check(plain)
    for residual in (plain, wide[..., 48:], wide[..., ::2], plain[:1, :1].expand_as(plain)):
        check(residual)
    check(plain, out=plain)


def test_gradients_reach_the_residual_and_both_halves_of_w():
    given = [*operands(3, 8, 5, torch.float32, "cpu", bias=True), torch.randn(3, 4)]
    *product, residual = given = [t.requires_grad_() for t in given]
    ours = tuner.gemm(*product, activation="swiglu", residual=residual)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), given) for y in (ours, expected(*given)))
    )


def test_codes_give_a_result_of_the_residuals_type(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    ones = torch.ones(2, 16, dtype=torch.int8)
    y = tuner.gemm(ones, ones, residual=torch.full((2, 2), 0.5))
    assert y.dtype == torch.float32 and y.tolist() == [[16.5] * 2] * 2


@pytest.mark.parametrize(
    ("n", "given", "message"),
    [
        (4, {"residual": torch.ones(4)}, r"residual has shape \(4,\); it must be \(2, 4\)"),
        (4, {"residual": torch.ones(2, 4).half()}, "residual has dtype torch.float16"),
        (4, {"residual": torch.ones(2, 4), "activation": "swiglu"}, r"it must be \(2, 2\)"),
        (4, {"residual": 1.0}, "residual must be a torch.Tensor"),
        (5, {"activation": "swiglu"}, "N must be even, not 5"),
    ],
)
def test_a_mismatch_is_named(n, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tuner.gemm(torch.ones(2, 8), torch.ones(n, 8), **given)
