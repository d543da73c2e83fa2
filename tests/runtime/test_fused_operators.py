"""RoPE, the gated product and the operators with quantised results, generated and by torch."""

import pytest
import torch
from torch.nn import functional
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as rotate_neighbours
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb as rotate_halves

import tuner


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_that_of_transformers(draw, interleaved):
    q, k, _ = draw(2, 5, 7, 64).split((4, 2, 1), 2)
    for pairs in (32, 24, 19):
        angles = draw(2, 5, pairs) * 100
        cos, sin = angles.cos(), angles.sin()
        parts = q[..., : 2 * pairs], k[..., : 2 * pairs]
        if interleaved:
            turned = [rotate_neighbours(part, sin, cos) for part in parts]
        else:
            turned = rotate_halves(*parts, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), 2)
        expected = [
            torch.cat((t, x[..., 2 * pairs :]), -1) for t, x in zip(turned, (q, k), strict=True)
        ]
        torch.testing.assert_close(tuner.rope(q, k, cos, sin, interleaved), expected)


def test_rope_keeps_the_accuracy_of_fp32_angles(draw):
    q, k, cos, sin = draw(9, 4, 32).bfloat16(), draw(9, 1, 32).bfloat16(), draw(9, 16), draw(9, 16)
    expected = rotate_halves(q.double(), k.double(), cos.repeat(1, 2), sin.repeat(1, 2))
    for got, wanted in zip(tuner.rope(q, k, cos, sin), expected, strict=True):
        assert got.dtype == torch.bfloat16
        torch.testing.assert_close(got.double(), wanted, rtol=2**-8, atol=1e-6)


def test_the_gated_product(draw):
    x, gate, up = draw(2, 3, 64), draw(40, 64) / 8, draw(40, 64) / 8
    torch.testing.assert_close(
        tuner.gated_gemm(x, gate, up), functional.silu(x @ gate.T) * (x @ up.T)
    )


def assert_codes(codes, scales, values, size, dtype):
    """Each value is within half a step of its code, and each group's largest has the top code."""
    largest, groups = (448 if dtype == torch.float8_e4m3fn else 127), values.abs().split(size, -1)
    assert (codes.dtype, codes.shape) == (dtype, values.shape)
    torch.testing.assert_close(scales, torch.stack([g.amax(-1) for g in groups], -1) / largest)
    ratios = values / scales.repeat_interleave(size, -1)[..., : values.shape[-1]]
    rtol, atol = (2**-4, 2**-10) if largest == 448 else (0, 0.5)
    torch.testing.assert_close(codes.float(), ratios, rtol=rtol + 1e-5, atol=atol + 1e-5)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float8_e4m3fn, 128), (torch.int8, None)])
def test_swiglu_with_quantised_results(draw, dtype, size):
    for k in (384, 300):
        gate, up = draw(2, 5, 2 * k).chunk(2, -1)
        codes, scales = tuner.swiglu_quantize(gate, up, dtype, size)
        assert_codes(codes, scales, functional.silu(gate) * up, size or k, dtype)
        assert scales.stride() == tuner.quantize_rows(gate, dtype, size)[1].stride()


def test_a_norm_with_quantised_results(draw):
    x, residual, weight = (
        draw(2, 5, 200).bfloat16(),
        draw(2, 5, 200).bfloat16(),
        draw(200).bfloat16(),
    )
    codes, scales, total = tuner.rms_norm_quantize(
        x, weight, 0.5, residual=residual, weight_offset=1
    )
    assert torch.equal(total, x + residual)
    normed = functional.rms_norm(total.float(), [200], weight.float() + 1, 0.5)
    assert_codes(codes, scales, normed, 200, torch.float8_e4m3fn)


@pytest.mark.parametrize("given", [{"lift": "6:8"}, {"scale": 0.01}, {"lift": "4:6", "scale": 0.5}])
def test_quantised_results_are_lifted_and_scaled_as_rows_are(draw, given):
    x, up = draw(2, 5, 200), draw(2, 5, 200)
    pairs = (
        (tuner.swiglu_quantize(x, up, "int8", **given), functional.silu(x) * up),
        (
            tuner.rms_norm_quantize(x, None, 0.5, "int8", **given),
            functional.rms_norm(x, [200], eps=0.5),
        ),
    )
    for (codes, scales), values in pairs:
        expected = tuner.quantize_rows(values, "int8", **given)
        torch.testing.assert_close(codes.float(), expected[0].float(), rtol=0, atol=1)
        torch.testing.assert_close(scales, expected[1])


def test_a_norms_groups_have_their_own_scales(target):
    x = torch.randn(3, 328, device=target)
    codes, scales = tuner.rms_norm_quantize(x, None, 0.5, "int8", 128)
    assert_codes(codes, scales, functional.rms_norm(x, [328], eps=0.5), 128, torch.int8)


Q, ANGLES, X = torch.zeros(3, 2, 8), torch.zeros(3, 4), torch.zeros(2, 8)


def test_empty_tensors_and_gradients_run_on_torch():
    assert tuner.rope(Q[:0], Q[:0], ANGLES[:0], ANGLES[:0])[1].shape == (0, 2, 8)
    assert [t.shape for t in tuner.swiglu_quantize(X[:0], X[:0])] == [(0, 8), (0, 1)]
    assert [t.shape for t in tuner.rms_norm_quantize(X[:0], None)] == [(0, 8), (0, 1)]
    assert tuner.gated_gemm(X[:0], X, X).shape == (0, 2)
    q = Q.clone().requires_grad_()
    tuner.rope(q, Q, ANGLES + 2, ANGLES + 1)[0].sum().backward()
    assert q.grad[0, 0].tolist() == [3] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tuner.rope(X, X, ANGLES, ANGLES), ValueError, r"must be \[tokens, heads, dim\]"),
        (lambda: tuner.rope(Q, Q[:2], ANGLES, ANGLES), ValueError, "transpose them"),
        (lambda: tuner.rope(Q, Q, ANGLES[:2], ANGLES[:2]), ValueError, r"must be \[3, pairs\]"),
        (
            lambda: tuner.rope(Q, Q, Q[:, 0], Q[:, 0]),
            ValueError,
            "have 8 pairs, .* a head of 8",
        ),
        (lambda: tuner.rope(Q, Q, ANGLES.half(), ANGLES.half()), TypeError, "it must be fp32"),
        (lambda: tuner.gated_gemm(X, X, X[:1]), ValueError, r"up has shape \(1, 8\)"),
        (lambda: tuner.gated_gemm(X, X.T, X.T), ValueError, r"it must be \[N, 8\] to match x"),
        (lambda: tuner.gated_gemm(X, X, X, "tanh"), ValueError, "activation"),
        (lambda: tuner.swiglu_quantize(X, X, "fp4"), ValueError, "fp8, int8"),
        (lambda: tuner.swiglu_quantize(X, X, scale=X[:, 0]), ValueError, "must have one value"),
        (lambda: tuner.swiglu_quantize(X, X, "fp8", 16, lift="6:8"), ValueError, "give either"),
        (lambda: tuner.rms_norm_quantize(X, X), ValueError, r"weight has shape \(2, 8\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
