"""`tuner.gemm` and `tuner.quantize_rows` on narrow types, by generated kernels and by torch."""

import pytest
import torch
from torch import (
    bfloat16,
    float4_e2m1fn_x2 as fp4,
    float8_e4m3fn as fp8,
    float16,
    float32,
    int8,
    int32,
)
from torch.nn import functional

import tuner
from tests.helpers import operands, same_bits, values_of

M, N, K = 40, 272, 384
ACTIVATIONS = {
    None: lambda y: y,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
}


def codes(rows, dtype, device):
    if dtype == fp8:
        return (torch.randn(rows, K, device=device) * 60).to(fp8)
    width = K // 2 if dtype == fp4 else K
    return torch.randint(256, (rows, width), dtype=torch.uint8, device=device).view(dtype)


def scales(*shape, device):
    return (torch.rand(shape, device=device) + 0.5) / 256


def assert_near(y, expected, dtype):
    assert y.dtype == dtype
    slack = 2**-8 + torch.finfo(dtype).eps
    torch.testing.assert_close(y.double(), expected, rtol=slack, atol=slack * float(expected.std()))


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "activation"),
    [(fp8, float16, "gelu"), (int8, float32, "silu"), (fp4, bfloat16, "relu")],
)
def test_scales_bias_and_activation(backend, target, dtype, out_dtype, activation):
    x, w = codes(M, dtype, target).view(4, 10, -1), codes(N, dtype, target)
    x_scale, w_scale = scales(4, 10, 1, device=target), scales(N, device=target)
    bias = (torch.randn(N, device=target) / 100).to(out_dtype)
    y = tuner.gemm(x, w, bias, activation=activation, x_scale=x_scale, w_scale=w_scale)
    expected = values_of(x) @ values_of(w).T * x_scale * w_scale + bias
    assert_near(y, ACTIVATIONS[activation](expected), out_dtype)


def test_scales_as_checkpoints_give_them(backend, target):
    x, w = codes(M, fp8, target), codes(N, fp8, target)
    x_scale, w_scale = scales(M, 1, device=target), scales(N, device=target).bfloat16()
    expected = values_of(x) @ values_of(w).T * x_scale * w_scale
    every_other = w_scale.float().repeat_interleave(2)[::2]
    for form in (w_scale[:, None], w_scale.float()[None], every_other):
        assert_near(tuner.gemm(x, w, x_scale=x_scale.flatten(), w_scale=form), expected, bfloat16)
    for form in (0.25, torch.tensor(0.25, device=target), torch.tensor([0.25], device=target)):
        out = torch.empty(M, N, dtype=bfloat16, device=target)
        assert tuner.gemm(x, w, x_scale=form, w_scale=form, out=out) is out
        assert_near(out, values_of(x) @ values_of(w).T / 16, bfloat16)


def test_a_record_for_row_scales_serves_a_scale_per_tensor(target, monkeypatch):
    x, w, w_scale = codes(M, int8, target), codes(N, int8, target), scales(N, device=target)
    with tuner.autotune(trials=1, backends=["tvm"]):
        kernel = tuner.load("gemm", (M, N, K), "int8", device=target)
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    half = torch.tensor([0.5], device=target)
    y = tuner.gemm(x, w, x_scale=half, w_scale=w_scale)
    assert_near(y, values_of(x) @ values_of(w).T * w_scale / 2, bfloat16)
    assert torch.equal(kernel(x, w, x_scale=half, w_scale=w_scale), y)


def test_block_scales_in_either_order(backend, target):
    x, w = codes(M, fp8, target), codes(N, fp8, target)
    x_scale, w_scale = scales(M, 3, device=target), scales(3, 3, device=target)
    whole_w = values_of(w) * torch.kron(w_scale, torch.ones(128, 128, device=target))[:N]
    expected = values_of(x) * x_scale.repeat_interleave(128, 1) @ whole_w.T
    for form in (x_scale, x_scale.T.contiguous().T):
        y = tuner.gemm(x.view(2, 20, K), w, x_scale=form.view(2, 20, 3), w_scale=w_scale)
        assert_near(y.view(M, N), expected, bfloat16)


def test_int8_sums_are_exact(backend, target):
    x, w = (torch.full((rows, 4096), -128, dtype=int8, device=target) for rows in (24, 16))
    x[:, 0], w[:, 0] = torch.arange(24), 1  # past 2^24, where fp32 would lose these
    y = tuner.gemm(x, w)
    assert y.dtype == int32
    assert torch.equal(
        y.cpu(), (4095 * 128**2 + torch.arange(24, dtype=int32))[:, None].expand(24, 16)
    )


def test_strided_and_misaligned_fp4(backend, target):
    x, w = codes(M, fp4, target), codes(N, fp4, target)
    shifted = functional.pad(x.view(torch.uint8), (1, 2))[:, 1:-2].view(fp4)
    y = tuner.gemm(shifted, w, out_dtype=float32)
    assert torch.equal(y.double(), values_of(x) @ values_of(w).T)


def test_floats_with_a_wider_result_and_an_activation(backend, target):
    x, w, bias = operands(M, N, K, bfloat16, target, bias=True)
    y = tuner.gemm(x, w, bias, activation="gelu_tanh", out_dtype=float32)
    expected = ACTIVATIONS["gelu_tanh"](x.double() @ w.double().T + bias)
    torch.testing.assert_close(y.double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "largest", "step"), [(fp8, 448, 32), (int8, 127, 1), (fp4, 6, 2)]
)
def test_quantised_rows_come_back(backend, target, dtype, largest, step):
    x = torch.randn(2, 8, K, device=target)
    x[0, 0], x[0, 1], x[0, 2, 7] = 0, x[0, 1] * 1e-40, torch.nan
    q, scale = tuner.quantize_rows(x, dtype)
    assert (q.dtype, scale.dtype, scale.shape) == (dtype, float32, (2, 8, 1))
    assert scale[0, 2].isnan()
    back = values_of(q) * scale
    x[0, 2] = back[0, 2] = scale[0, 2] = 1
    assert (scale > 0).all()
    assert ((back - x).abs() <= scale * step * 0.5001).all()
    assert (values_of(q)[1].abs().amax(-1) == largest).all()


def test_groups_have_their_own_scales(backend, target):
    x = torch.randn(2, 8, 328, device=target).bfloat16()
    q, scale = tuner.quantize_rows(x, "fp8", group_size=128)
    for g, group in enumerate(x.float().split(128, -1)):
        torch.testing.assert_close(scale[..., g], group.abs().amax(-1) / 448)
    assert same_bits(q, (x / scale.repeat_interleave(128, -1)[..., :328]).to(fp8))


def test_a_given_scale_saturates(backend, target):
    x = torch.tensor([[0.25, 0.75, -100, 100, torch.inf, torch.nan, 1, 2]] * 2, device=target)
    q, scale = tuner.quantize_rows(x, int8, scale=0.5)
    assert (q[0].tolist(), scale.tolist()) == ([0, 2, -128, 127, 127, 0, 2, 4], [0.5])


def test_empty_tensors(target):
    q, scale = tuner.quantize_rows(torch.ones(0, 3, K, device=target), fp4)
    assert (q.shape, scale.shape) == ((0, 3, K // 2), (0, 3, 1))
    y = tuner.gemm(q, codes(N, fp4, target), x_scale=scale, w_scale=1.0)
    assert (y.shape, y.dtype) == ((0, 3, N), bfloat16)


X8, X = torch.zeros(4, 256, dtype=fp8), torch.zeros(4, 256)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tuner.gemm(X8, X8, x_scale=torch.ones(3)), ValueError, r"x_scale has shape \(3,"),
        (lambda: tuner.gemm(X8, X8, x_scale=torch.ones(4, 2)), ValueError, r"w_scale \[1, 2\]"),
        (lambda: tuner.gemm(X8, X8, w_scale=torch.ones(4).int()), TypeError, "w_scale has dtype"),
        (lambda: tuner.gemm(X8, X8, w_scale="row"), TypeError, "w_scale must be a torch.Tensor"),
        (lambda: tuner.gemm(X8, X8.view(int8)), TypeError, "w has dtype torch.int8"),
        (lambda: tuner.gemm(X8, X8, out_dtype=fp8), ValueError, "out_dtype must be one of"),
        (lambda: tuner.gemm(X, X, x_scale=2.0), ValueError, "are for fp8, int8, fp4, not fp32"),
        (lambda: tuner.gemm(X, X, activation=["relu"]), ValueError, "activation must be one of"),
        (lambda: tuner.quantize_rows(X, float16), ValueError, "one of fp8, int8, fp4"),
        (lambda: tuner.quantize_rows(X8, fp8), TypeError, "x has dtype"),
        (lambda: tuner.quantize_rows(X[:, :5], fp4), ValueError, "K must be even, not 5"),
        (lambda: tuner.quantize_rows(X, fp8, 100), ValueError, "group_size must be a power of two"),
        (lambda: tuner.quantize_rows(X, fp8, 128, 1.0), ValueError, "either it or scale"),
        (lambda: tuner.quantize_rows(X, fp8, scale=0), ValueError, "above zero"),
        (lambda: tuner.quantize_rows(X.clone().requires_grad_(), fp8), ValueError, "no_grad"),
    ],
)  # fmt: skip
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
