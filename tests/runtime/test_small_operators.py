"""The public norms, activations, vector operators and selections, generated and by torch."""

import pytest
import torch
from torch.nn import functional

import tuner
from tuner.ops import get_operator

M, K = 24, 136
TUNED = [
    *((name, (M * K,), {}) for name in ("silu", "add", "axpy", "dot")),
    ("gelu", (M * K,), {"approximate": "tanh"}),
    *((name, (M, K), {}) for name in ("swiglu", "softmax", "rms_norm")),
    ("rms_norm", (M, K), {"residual": True}),
    ("layer_norm", (M, K), {"bias": False}),
    ("gating", (M, K, 4), {"renormalize": True}),
    ("cosine_topk", (M, M, K, 4), {}),
]


def workloads_on(target):
    return [get_operator(op).workload(shape, "fp32", o) for op, shape, o in TUNED]


@pytest.fixture(params=["tvm", "torch"])
def draw(request, databases, target, monkeypatch):
    """Makes tensors; a call then runs on that backend, or raises."""
    for name, value in (
        ("DB", databases(target)),
        ("ON_MISS", "error"),
        ("BACKENDS", request.param),
    ):
        monkeypatch.setenv(f"TUNER_{name}", str(value))
    return lambda *shape: torch.randn(*shape, device=target)


def near(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


def layouts(draw):
    """Contiguous, 3-D, strided, transposed, expanded and misaligned."""
    yield from (draw(M, K), draw(2, M // 2, K), draw(M, 2 * K)[:, K:], draw(K, M).T)
    yield from (draw(1, K).expand(M, K), draw(M * K + 1)[1:].view(M, K))


def test_elementwise_operators(draw):
    for x in layouts(draw):
        y = torch.randn_like(x)
        near(tuner.silu(x), functional.silu(x))
        near(tuner.gelu(x, "tanh"), functional.gelu(x, approximate="tanh"))
        near(tuner.swiglu(x, y), functional.silu(x) * y)
        near(tuner.add(x, y), x + y)
        near(tuner.axpy(-2, x, y), y - 2 * x)
        near(tuner.dot(x.flatten(), y.flatten()) / 64, (x * y).sum() / 64)


def test_row_operators(draw):
    weight = draw(K)
    for x in layouts(draw):
        residual = torch.randn_like(x)
        near(tuner.softmax(x), x.softmax(-1))
        near(tuner.layer_norm(x, weight, None, 0.1), functional.layer_norm(x, [K], weight, eps=0.1))
        near(
            tuner.rms_norm(x, weight, 1, weight_offset=1),
            functional.rms_norm(x, [K], weight + 1, 1),
        )
        normed, total = tuner.rms_norm(x, weight, residual=residual)
        assert torch.equal(total, x + residual)
        near(normed, functional.rms_norm(total, [K], weight, 1e-6))


def test_gating(draw):
    for logits in layouts(draw):
        weights, ids = tuner.topk_gating(logits, 4, renormalize=True)
        expected = logits.softmax(-1).topk(4)
        assert torch.equal(ids, expected.indices.int())
        near(weights, expected.values / expected.values.sum(-1, keepdim=True))


def test_cosine_topk(draw):
    vectors = draw(K, M).T
    for queries in layouts(draw):
        distances, ids = tuner.cosine_topk(queries, vectors, 4)
        expected = torch.cosine_similarity(queries[..., None, :], vectors, dim=-1).topk(4)
        assert torch.equal(ids, expected.indices.int())
        near(distances, 1 - expected.values)


def test_out_may_be_an_operand(draw):
    x, y = draw(M, K), draw(M, K)
    expected = 0.5 * x + y
    assert tuner.axpy(0.5, x, y, out=y) is y
    near(y, expected)
    near(tuner.softmax(y, out=y), expected.softmax(-1))
    near(tuner.dot(x.flatten(), x.flatten(), out=draw(())), x.square().sum())


def test_a_call_is_not_taken_for_an_earlier_one_of_its_size(draw):
    x, weight = draw(M, K), draw(K)
    for _ in range(2):
        near(tuner.rms_norm(x, weight), functional.rms_norm(x, [K], weight, 1e-6))
        assert len(tuner.rms_norm(x, weight, residual=draw(M, K))) == 2
        assert tuner.rms_norm(x, weight.clone().requires_grad_()).requires_grad
        with pytest.raises(tuner.MissError):
            tuner.rms_norm(x, None)
        with pytest.raises(TypeError, match=r"weight has dtype torch\.int32"):
            tuner.rms_norm(x, weight.int())
        with pytest.raises(ValueError, match="out has shape"):
            tuner.rms_norm(x, weight, out=draw(K, M))


def test_loaded_kernels_take_numbers_and_other_sizes(draw, target):
    x, weight = draw(M - 5, K), draw(K)
    norm = tuner.load("rms_norm", (M, K), "fp32", device=target)
    near(norm(x, weight), functional.rms_norm(x, [K], weight, 1e-6))
    near(norm(x, weight, eps=2), functional.rms_norm(x, [K], weight, 2))
    with pytest.raises(TypeError, match="a must be a number, not NoneType"):
        tuner.load("axpy", (M * K,), "fp32", device=target)(x=x, y=x)
    gating = tuner.load("gating", (M, K, 4), "fp32", device=target, renormalize=True)
    assert torch.equal(gating(x)[1], x.topk(4).indices.int())
    nearest = tuner.load("cosine_topk", (M, M, K, 4), "fp32", device=target)
    assert nearest(x[7], x)[1][0] == 7


def test_empty_tensors_and_gradients_run_on_torch(draw):
    assert tuner.rms_norm(draw(0, K), draw(K)).shape == tuner.silu(draw(0, K)).shape == (0, K)
    assert tuner.topk_gating(draw(0, K), 4)[1].shape == (0, 4)
    assert tuner.cosine_topk(draw(2, 0, K), draw(M, K), 4)[1].shape == (2, 0, 4)
    assert tuner.dot(draw(0), draw(0)) == 0
    x = draw(M, K).requires_grad_()
    tuner.axpy(3, x, tuner.add(x, x)).sum().backward()
    assert (x.grad == 5).all()
    query = draw(K)
    (ours,) = torch.autograd.grad(tuner.cosine_topk(query, x, 1)[0], x)
    near(ours, *torch.autograd.grad(1 - torch.cosine_similarity(query, x).max(), x))


def test_the_halves_of_one_tensor_are_not_copied(databases, monkeypatch):
    monkeypatch.setenv("TUNER_DB", str(databases("cpu")))
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    gate, up = torch.randn(2, M // 2, 2 * K).chunk(2, -1)
    tuner.swiglu(gate, up)
    with torch.profiler.profile() as profile:
        result = tuner.swiglu(gate, up)
    assert not {"aten::copy_", "aten::silu"} & {event.name for event in profile.events()}
    near(result, functional.silu(gate) * up)


X = torch.zeros(2, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tuner.add(X, X[0]), ValueError, r"y has shape \(8,\); it must be \(2, 8\)"),
        (lambda: tuner.add(X, 1.0), TypeError, "y must be a torch.Tensor, not float"),
        (lambda: tuner.silu(None), TypeError, "x must be a torch.Tensor, not None"),
        (lambda: tuner.silu(X.int()), TypeError, "x has dtype torch.int32; it must be bf16"),
        (lambda: tuner.gelu(X, "erf?"), ValueError, "approximate"),
        (lambda: tuner.axpy(X, X, X), TypeError, "a must be a number, not Tensor"),
        (lambda: tuner.dot(X, X), ValueError, r"it must be \[N\]"),
        (lambda: tuner.rms_norm(X, X[0].half()), TypeError, "weight has dtype torch.float16"),
        (lambda: tuner.rms_norm(X, None, residual=X, out=X), ValueError, "out is for one result"),
        (lambda: tuner.layer_norm(X, None, X), ValueError, r"bias has shape \(2, 8\)"),
        (lambda: tuner.softmax(X[0, 0]), ValueError, r"it must be \[..., K\]"),
        (lambda: tuner.topk_gating(X, 9), ValueError, "k is 9; with 8 experts"),
        (lambda: tuner.topk_gating(X, 2.0), TypeError, "k must be an int"),
        (lambda: tuner.topk_gating(torch.zeros(1025), 2), ValueError, "1 to 1024 experts"),
        (lambda: tuner.cosine_topk(X, X, 3), ValueError, "k is 3; .* at most the 2 vectors"),
        (lambda: tuner.cosine_topk(X, X.repeat(99, 1), 129), ValueError, "from 1 to 128"),
        (lambda: tuner.cosine_topk(X, X.T, 1), ValueError, r"\(8, 2\); it must be \[N, 8\]"),
        (lambda: tuner.cosine_topk(X, X.half(), 1), TypeError, "vectors has dtype torch.float16"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
