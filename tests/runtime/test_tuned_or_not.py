"""Tuning changes a call's speed and its rounding, and nothing else."""

import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_leaves

import tuner
from tests.helpers import assert_linear, operands
from tests.runtime.forms import FORMS, activations, calls

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:There is a performance"
)


@pytest.fixture
def xw(tuned, target):
    """Operands whose plan is already made, with a generated kernel."""
    x, w = operands(64, 128, 256, torch.float32, target)
    tuner.gemm(x, w)
    return x, w


def test_autograd_notices_that_out_was_written(xw):
    (x, w), y = xw, xw[0].new_ones(64, 128)
    tuner.gemm(x, w, out=torch.empty_like(y))
    loss = (torch.ones_like(y, requires_grad=True) * y).sum()
    tuner.gemm(x, w, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_be_an_inference_tensor_only_in_inference_mode(xw):
    with torch.inference_mode():
        y = xw[0].new_empty(64, 128)
        assert_linear(tuner.gemm(*xw, out=y), *xw)
    with pytest.raises(RuntimeError, match="inference tensor"):
        tuner.gemm(*xw, out=y)


def test_a_negative_view_keeps_its_sign(xw):
    x, w = xw
    assert_linear(tuner.gemm(torch._neg_view(x), w), -x, w)
    assert_linear(tuner.gemm(x, torch._neg_view(w)), x, -w)
    y = tuner.gemm(x, w, out=x.new_empty(64, 128))
    assert_linear(tuner.gemm(x, w, out=torch._neg_view(y)).clone(), x, w)


@pytest.mark.parametrize("function", [tuner.gemm, torch.ops.tuner.gemm])
def test_transforms_of_a_tuned_call(xw, function):
    (x, w), tangent = xw, torch.randn_like(xw[0])
    with forward_ad.dual_level():
        dual = function(forward_ad.make_dual(x, tangent), w)
        assert_linear(forward_ad.unpack_dual(dual).tangent, tangent, w)
    assert_linear(torch.func.jvp(lambda x: function(x, w), (x,), (tangent,))[1], tangent, w)
    stack = torch.stack([x, tangent])
    assert_linear(torch.vmap(function, (0, None))(stack, w), stack, w)
    gradient = torch.func.grad(lambda x: function(x, w).sum())(x)
    torch.testing.assert_close(gradient, w.sum(0).expand_as(x))
    assert_linear(torch.jit.trace(lambda x: function(x, w), x)(tangent[:40]), tangent[:40], w)


def test_subclasses_and_modes_see_torchs_operators(xw):
    class Tagged(torch.Tensor):
        pass

    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            return -result if function is torch.nn.functional.linear else result

    x, w = xw
    assert type(tuner.gemm(x.as_subclass(Tagged), w)) is Tagged
    assert_linear(tuner.gemm(TwoTensor(x, -x), w).b, -x, w)
    with Negating():
        y = tuner.gemm(x, w)
    assert_linear(y, -x, w)


def test_the_default_device_and_parameters_leave_a_call_to_its_kernel(xw, target):
    x, w = xw
    with torch.device(target), pytest.raises(tuner.MissError):
        tuner.gemm(x[:1], torch.nn.Parameter(w, requires_grad=False))


def leaves(results):
    return [t.float() for t in tree_leaves(results)]


@pytest.mark.parametrize("form", FORMS)
def test_every_operator_follows_every_transform(form, target, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    function, x, other = calls(target)[form], activations(5, target), activations(5, target)
    close = {"rtol": 0.03, "atol": 0.03}
    stacked = [
        torch.stack(pair) for pair in zip(*map(leaves, map(function, (x, other))), strict=True)
    ]
    torch.testing.assert_close(
        leaves(torch.vmap(function)(torch.stack([x, other]))), stacked, **close
    )
    if form != "dequantize":  # whose result a trace would hold as a constant
        traced = torch.jit.trace(function, x, check_trace=False)
        torch.testing.assert_close(leaves(traced(other)), leaves(function(other)), rtol=0, atol=0)
    if "quantize" in form or "fp8" in form or form == "add":  # codes, and `out`, have no gradient
        return

    def loss(x):
        result = leaves(function(x))[0]  # a softmax's plain sum would have almost no slope
        return (
            result.sin() * torch.arange(result.numel(), device=target).cos().view(result.shape)
        ).sum()

    (expected,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    close["atol"] *= float(expected.abs().max())
    torch.testing.assert_close(torch.func.grad(loss)(x.detach()), expected, **close)
    direction = expected / expected.float().norm()
    slope = torch.func.jvp(loss, (x.detach(),), (direction,))[1]
    torch.testing.assert_close(slope, expected.float().norm(), rtol=0.05, atol=0)


@pytest.mark.usefixtures("backend")
def test_int64_bounds_are_clamped(target):
    q, k = torch.randn(2, 3, 2, 4, 16, device=target).bfloat16()
    far, near = (
        ([0, 3, 4], [4, 4, 0]),
        ([-sys.maxsize, 3, 2**32], [sys.maxsize, 2**32 + 1, -(2**32) + 3]),
    )
    results = [
        tuner.attention(q, k, k, kv_starts=starts, kv_lens=lens)
        for starts, lens in torch.tensor([far, near], device=target)
    ]
    assert torch.equal(*results) and results[0][:2].all() and not results[0][2].any()


@pytest.mark.usefixtures("backend")
def test_a_result_is_contiguous_whatever_serves(target):
    assert tuner.silu(torch.randn(32, 48, device=target).T).is_contiguous()
