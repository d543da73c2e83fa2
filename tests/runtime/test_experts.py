"""Grouped products, experts and routing, against plain loops and transformers' own routers."""

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.models.deepseek_v3 import modeling_deepseek_v3

import tuner
from tuner.measure.operands import Operands
from tuner.measure.results import WrongResultError
from tuner.ops import get_operator
from tuner.ops.core.parsing import parse_pairs
from tuner.schedules.device import find_device

close = torch.testing.assert_close


def looped(x, gate_up, down, weights, ids):
    y = torch.zeros_like(x)
    for token, slots in enumerate(ids.tolist()):
        for slot, expert in enumerate(slots):
            if 0 <= expert < len(down):
                gate, up = (gate_up[expert] @ x[token]).chunk(2)
                y[token] += weights[token, slot] * (down[expert] @ (functional.silu(gate) * up))
    return y


def test_every_routing(draw):
    x, gate_up, down, weights = draw(60, 40), draw(5, 36, 40) / 6, draw(5, 40, 18) / 4, draw(60, 2)
    routings = ([3, 3], [0, 4], [-1, 2], [5, 2**40], [1 - 2**32, 1])
    for ids in (*([own] * 60 for own in routings), routings * 12):
        given = x, gate_up, down, weights, torch.tensor(ids, device=x.device)
        close(tuner.moe(*given), looped(*given), rtol=1e-4, atol=1e-4)
    assert torch.equal(tuner.moe(*given), tuner.moe(*given))


def _scaled(w, dtype, rows, columns):
    """Codes with a scale for each so many rows and columns, and the values that they stand for."""
    count, n, k = w.shape
    scale = (1 + torch.rand(count, -(-n // rows), -(-k // columns), device=w.device)) / 300
    spread = scale.repeat_interleave(rows, 1)[:, :n].repeat_interleave(columns, 2)[..., :k]
    codes = (w / spread).clamp(-127, 127).to(dtype)
    return codes, scale, codes.float() * spread


def _packed(pack):
    return lambda w: (packed := pack(w), None, packed.to_dense())


@pytest.mark.parametrize(
    "store",
    [
        _packed(lambda w: tuner.quantize(w, "int4", group_size=32, symmetric=False)),
        _packed(lambda w: tuner.sparsify(w, "2:4", prune=True)),
        lambda w: _scaled(w, torch.float8_e4m3fn, 128, 128),
        lambda w: _scaled(w, torch.int8, 1, 999),
        lambda w: _scaled(w, torch.float8_e4m3fn, 999, 999),
    ],
    ids=["int4", "2:4", "fp8 blocks", "int8 rows", "fp8 tensors"],
)
@pytest.mark.slow
def test_quantised_and_sparse_experts(draw, store):
    x, weights = draw(9, 136).bfloat16(), draw(9, 2)
    ids = torch.tensor([[0, 2], [1, 1], [-1, 2]] * 3, device=x.device)
    both = [store(draw(3, *shape).bfloat16() / 12) for shape in ((384, 136), (136, 192))]
    (gate_up, down), scales, values = zip(*both, strict=True)
    expected = looped(x.float(), *(own.float() for own in values), weights, ids)

    def layer(x):
        return tuner.moe(
            x, gate_up, down, weights, ids, gate_up_scale=scales[0], down_scale=scales[1]
        )

    for call in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True)):
        assert (call(x) - expected).norm() < 0.06 * expected.norm()
    y = tuner.grouped_gemm(x, gate_up, ids.new_tensor([0, 4, 9]), w_scale=scales[0])
    expected = torch.cat(
        [x[:4].float() @ values[0][1].float().T, x[4:].float() @ values[0][2].float().T]
    )
    assert (y - expected).norm() < 0.04 * expected.norm()


def test_a_rank_holds_a_slice_of_packed_experts():
    x, weights, ids = torch.randn(5, 64).half(), torch.rand(5, 2), torch.randint(4, (5, 2))
    both = [tuner.quantize(torch.randn(4, n, 64).half() / 8, "int8") for n in (128, 64)]
    ranks = (tuner.moe(x, *(w[at : at + 2] for w in both), weights, ids - at) for at in (0, 2))
    close(sum(ranks), tuner.moe(x, *both, weights, ids), rtol=0.01, atol=0.01)
    assert both[0][2:].data.data_ptr() == both[0][2].data.data_ptr()


def test_what_is_not_finite_stays_with_its_token(draw):
    x, gate_up, down, weights = draw(3, 16), draw(3, 16, 16), draw(3, 16, 8), draw(3, 2)
    ids = torch.tensor([[0, 1], [0, -1], [1, 0]], device=x.device)
    expected = looped(x, gate_up, down, weights, ids)
    x[0], weights[1, 1], gate_up[2] = torch.nan, torch.nan, torch.nan
    y = tuner.moe(x, gate_up, down, weights, ids)
    assert y[0].isnan().all()
    close(y[1:], expected[1:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_groups_may_be_empty_ragged_or_out_of_order(draw, transposed):
    x, w, bias = draw(70, 33), draw(5, 19, 33), draw(5, 19)
    stored = w.mT.contiguous() if transposed else w
    for offsets, ends in {
        (0, 1, 1, 66, 70): (0, 1, 1, 66, 70),
        (-3, 9, 4, 20, 30): (0, 9, 9, 20, 30),
        (5, 2**40, 0, 0, 0): (5, 70, 70, 70, 70),
    }.items():
        expected, given = x.new_zeros(70, 19), torch.tensor(offsets, device=x.device)
        for group, (start, end) in enumerate(zip((0, *ends), ends, strict=False)):
            expected[start:end] = functional.linear(x[start:end], w[group], bias[group])
        y = tuner.grouped_gemm(x, stored, given, bias, transposed=transposed)
        close(y, expected, rtol=1e-4, atol=1e-4)


def test_routing_is_deepseeks(draw):
    config = transformers.DeepseekV3Config(hidden_size=32, n_routed_experts=64)
    x, router = draw(50, 32), modeling_deepseek_v3.DeepseekV3TopkRouter(config)
    router.weight.data, router.e_score_correction_bias = draw(64, 32) / 4, draw(64) / 5
    logits, *expected = router.requires_grad_(False)(x)
    given = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}
    got = tuner.topk_gating(logits, 8, True, bias=router.e_score_correction_bias, **given)
    close(*(torch.zeros_like(logits).scatter(1, ids.long(), own) for own, ids in (got, expected)))


def test_a_routers_ties_and_rows_that_are_not_finite(draw):
    logits = draw(3, 8).zero_()
    logits[1], logits[2, :6] = torch.nan, -torch.inf
    given = {"scoring": "sigmoid", "bias": logits[0], "groups": 4, "top_groups": 2}
    weights, ids = tuner.topk_gating(logits, 3, True, **given)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [6, 7, 0]]
    close(weights.cpu(), torch.tensor([[1 / 3] * 3, [0] * 3, [0.5, 0.5, 0]]))


X, W, IDS = torch.randn(4, 8), torch.randn(3, 8, 8), torch.zeros(4, 2).long()
CODES, INT4, ENDS = W.char(), tuner.quantize(W.half(), "int4"), IDS[:3, 0]


def test_no_tokens_and_gradients_run_on_torch():
    assert tuner.moe(X[:0], W, W, X[:0, :2], IDS[:0]).shape == (0, 8)
    assert tuner.moe(X, W, W, X[:, :0], IDS[:, :0]).count_nonzero() == 0
    assert tuner.grouped_gemm(X[:0], W, IDS[:3, 0]).shape == (0, 8)
    given = [own.clone().requires_grad_() for own in (X, W, W[..., :4], X[:, :2])]
    ours, theirs = (
        torch.autograd.grad(f(*given, IDS + 1).sum(), given) for f in (tuner.moe, looped)
    )
    close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tuner.moe(X, W[:, :6], W, X[:, :2], IDS), ValueError, r"must be \(3, 16, 8\)"),
        (lambda: tuner.moe(X, W, W[:, :4], X[:, :2], IDS), ValueError, "down is for a hidden size"),
        (lambda: tuner.moe(X, W[0], W, X[:, :2], IDS), ValueError, "a matrix for each expert"),
        (lambda: tuner.moe(X, W, W, IDS, X[:, :2]), TypeError, "weights has dtype torch.int64"),
        (lambda: tuner.moe(X, W, W, X[:, :2], X[:, :2]), TypeError, "ids has dtype"),
        (lambda: tuner.moe(X, W, W, X[:3, :2], IDS), ValueError, "k values for each token"),
        (lambda: tuner.moe(X, W, W.half(), X[:, :2], IDS), TypeError, "must match x"),
        (lambda: tuner.moe(X, W, W, X[:, :2], IDS, limit=7), ValueError, "experts with a gate"),
        (lambda: tuner.moe(X, W, W, X[:, :2], IDS, down_bias=W[:, 0]), ValueError, "or neither"),
        (lambda: tuner.moe(X, CODES, CODES, X[:, :2], IDS), TypeError, "needs gate_up_scale"),
        (lambda: tuner.moe(X, CODES, W, X[:, :2], IDS), TypeError, "must have one format"),
        (
            lambda: tuner.moe(X.half(), INT4, INT4, X[:, :2], IDS),
            ValueError,
            "multiple of 64, not 8",
        ),
        (lambda: tuner.grouped_gemm(X, W, ENDS, w_scale=W[:, 0]), TypeError, "takes no w_scale"),
        (lambda: tuner.grouped_gemm(X, CODES, ENDS, w_scale=X), ValueError, r"\(3,\), \(3, 8\) or"),
        (lambda: tuner.grouped_gemm(X, INT4, ENDS), TypeError, "packed for an x in torch.float16"),
        (lambda: tuner.moe(X, W, W, X[:, :2], IDS, limit=0), ValueError, "must be above zero"),
        (lambda: INT4[[0, 1]], TypeError, "an int or a slice, not list"),
        (lambda: tuner.nn.Experts(W[:, :, :4], W), ValueError, r"must be \[E, 2I, H\] and"),
        (lambda: tuner.grouped_gemm(X.half(), INT4, ENDS, transposed=True), ValueError, "only w"),
        (lambda: tuner.gemm(X.half(), INT4), ValueError, r"must be \[N, K\]"),
        (lambda: tuner.sparsify(W.half(), "6:8", True), ValueError, "may be 2:4, but not 6:8"),
        (lambda: tuner.nn.Experts(W, W[:2]), ValueError, "to match down"),
        (lambda: tuner.grouped_gemm(X, W, IDS[:, 0]), ValueError, r"offsets .* must be \(3,\)"),
        (lambda: tuner.grouped_gemm(X.T, W, IDS[:3, 0]), ValueError, r"\[rows, 8\].*transposed"),
        (lambda: tuner.topk_gating(X, 2, groups=2), ValueError, "both groups and top_groups"),
        (lambda: tuner.topk_gating(X, 2, groups=3, top_groups=1), ValueError, "no 3 equal groups"),
        (lambda: tuner.topk_gating(X, 3, groups=4, top_groups=1), ValueError, "have only 2"),
        (lambda: tuner.topk_gating(X, 2, bias=X), ValueError, r"bias has shape \(4, 8\)"),
        (lambda: tuner.topk_gating(X, 2, scoring="tanh"), ValueError, "softmax, sigmoid"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("options", ["w_dtype=fp8 w_scale=block", "w_dtype=int8 w_scale=row"])
def test_verification_allows_the_noise_of_quantised_inner_values_and_no_more(options):
    op = get_operator("moe")
    workload = op.workload((64, 3, 2, 256, 768), "fp16", parse_pairs([options], ""))
    data, tolerance = Operands(workload, find_device("cpu"), 0), op.tolerance(workload)
    given, y = op.named(workload, data.arguments[:-1]), data.arguments[-1]

    def check(quantizes=True, **changes):
        own = given | {"x": given["x"].float()} | changes
        y.copy_(*op.in_torch(workload, *map(own.get, op.arguments), quantizes=quantizes))
        data.check(tolerance)

    check(False)
    check(x=given["x"] * (1 + torch.randn(64, 256) * 2**-12))  # which decides some ties otherwise
    for quantizes, factor in ((True, 1.1), (False, 1.03)):
        with pytest.raises(WrongResultError):
            check(quantizes, down_scale=given["down_scale"] * factor)
