"""Plain functions through the backend: what is fused, what must not be, and the results."""

import random

import pytest
import torch
from torch.nn import functional as F

import tuner
from tests.graph.helpers import assert_same, calls, fused, options_of

pytestmark = pytest.mark.usefixtures("uncompiled", "every_join")


def tensors(*shapes):
    return [torch.randn(shape) * (0.2 if len(shape) == 2 else 1) for shape in shapes]


def rms(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * gain


def test_an_intermediate_that_is_read_elsewhere_is_still_made():
    def mlp(x, gain, gate, up):
        normed = rms(x, gain)
        gated = F.silu(F.linear(normed, gate))
        return gated * F.linear(normed, up), gated, normed

    assert_same(mlp, *tensors((2, 3, 16), (16,), (24, 16), (24, 16)))
    assert calls() == {"fused_rows": 1, "fused_gemm": 2}
    assert not any("gain" in own for own in options_of("fused_gemm"))


@pytest.mark.parametrize(
    "shape", [(4, 4, 4), (4,), (4, 1), (4, 4), (4, 1, 4), (4, 4, 1), (1, 4, 1), (), (2, 4, 4, 4)]
)
def test_operands_of_any_broadcast(shape):
    """Every size is the same, so only its place says which way an operand runs."""

    def function(x, w, other):
        y = torch.tanh(F.linear(x, w) * other)
        return (y - other).softmax(-1)

    assert_same(function, *tensors((4, 4, 4), (4, 4), shape))
    assert calls().keys() & {"gemm", "fused_gemm"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(x, w) * x.sum(0, keepdim=True),
        lambda x, w: torch.add(F.linear(x, w), x, alpha=3),
        lambda x, w: torch.addmm(x[0], x, w.t(), beta=0.5),
        lambda x, w: F.linear(x, w) - x.var(-1, keepdim=True),
        lambda x, w: F.linear(x, w).t().softmax(-1),
        lambda x, w: (F.linear(x, w).view(4, 16) * 2).softmax(-1),
        lambda x, w: F.linear(x, w).div(0.3, rounding_mode="floor"),
        lambda x, w: F.linear(x, w).clamp(min=float("-inf")).half().float() * 1,
        lambda x, w: (F.linear(x, w) > 0) * 2.0,
        lambda x, w: F.linear(x[:, ::2], w[:, 4:]) + x.t(),
        lambda x, w: F.linear(x, w) * F.linear(x + 1, w),
        lambda x, w: F.linear(x, w) * F.linear(x, w) * F.linear(x, x),
        lambda x, w: (x @ w).relu(),
        lambda x, w: F.linear(x[0], w).exp(),
        lambda x, w: F.linear(x[:0], w).exp(),
        lambda x, w: F.linear(x, w[:1]).exp(),
        lambda x, w: F.linear(x.double(), w.double()).softmax(-1),
        lambda x, w: [*F.linear(x, w).chunk(2, -1)],
        lambda x, w: [F.linear(x, own).as_strided((2, 2), (9, 1)) for own in (w, w + 1, w * 2)],
    ],
)
def test_what_resembles_a_fusible_region(function):
    assert_same(function, *tensors((8, 8), (8, 8)))


@pytest.mark.parametrize(
    ("keep", "rows", "dynamic"),
    [
        (lambda y, h: y[:, -1:], [2, 2], False),
        (lambda y, h: y[:, -1:], [2, 2], True),
        (lambda y, h: y[:, 1::2], [4, 4], False),
        (lambda y, h: y.select(-2, 0), [2, 2], True),
        (lambda y, h: y[1], [5, 5], False),
        (lambda y, h: y[:, -1] + h.sum(1), [10, 2], False),
        (lambda y, h: y[:, -1] + y[:, 0], [10, 10], False),
        (lambda y, h: (y - y.mean(1, keepdim=True))[:, -1], [10, 10], False),
    ],
)
def test_only_the_rows_that_are_kept_are_multiplied(keep, rows, dynamic):
    gain, first, second = map(torch.nn.Parameter, tensors((8,), (8, 8), (16, 8)))

    def function(x, by_row):
        h = x + F.linear(x * by_row, first, gain)
        gate, up = F.linear(F.layer_norm(h, [8], gain), second).chunk(2, -1)
        return keep(h + F.silu(gate) * up, h) * 2

    assert_same(function, *tensors((2, 5, 8), (2, 5, 1)), dynamic=dynamic)
    assert [w.shape["m"] for _, w in tuner.fusions()[-1].calls if "gemm" in w.op] == rows


def test_a_slice_that_is_returned_is_taken_early_too():
    assert_same(lambda x, w: F.linear(x, w).tanh()[:, -1], *tensors((2, 5, 8), (8, 8)))
    assert [w.shape["m"] for _, w in tuner.fusions()[-1].calls] == [2]


def test_three_results_that_leave_the_graph_are_apart():
    def project(x, *weights):
        return [F.linear(x, w) for w in weights]

    x, *weights = tensors((1, 8), (8, 8), (16, 8), (8, 8))
    got = fused(project)(x, *weights)
    assert [own.untyped_storage().nbytes() for own in got] == [32, 64, 32]
    torch.testing.assert_close(got, project(x, *weights))


@pytest.mark.parametrize("rows", [(5,), (1, 5)])
def test_a_norm_and_three_products_are_one_call(rows):
    def function(x, gain, *weights):
        normed = rms(x, gain)
        q, k, v = (F.linear(normed, w) for w in weights)
        return torch.cat([v, q, k], -1)

    assert_same(function, *tensors((*rows, 8), (8,), (4, 8), (4, 8), (12, 8)))
    assert options_of("qkv_gemm") == [{"eps": 1e-5, "gain": True}]
    assert calls() == {"qkv_gemm": 1}


@pytest.mark.parametrize("seed", range(18))
def test_random_programs(seed):
    draw = random.Random(seed)
    unary = (F.silu, F.gelu, torch.tanh, F.relu, lambda x: x.softmax(-1), lambda x: x * 0.3 - 1)
    binary = (torch.add, torch.sub, torch.mul, torch.maximum)
    plan = [(draw.random(), *(draw.randrange(99) for _ in range(3))) for _ in range(14)]
    kept = draw.sample(range(1, 14), 2)

    def program(x, gain, by_row, *weights):
        values = [x]
        for kind, a, b, c in plan:
            first, second = values[-1 - a % min(len(values), 3)], values[b % len(values)]
            if kind < 0.35:
                values.append(F.linear(first, weights[b % 3], gain if c % 2 else None))
            elif kind < 0.5:
                values.append(rms(first, gain) if c % 2 else F.layer_norm(first, [16], gain, gain))
            elif kind < 0.7:
                values.append(unary[c % len(unary)](first))
            else:
                values.append(binary[c % 4](first, (second, second, gain, by_row)[a % 4]))
        return [values[at][seed // 12 :].clone() for at in (*kept, -1)]

    rows = (2, 3)[seed % 2 :]
    assert_same(program, *tensors((*rows, 16), (16,), (*rows, 1), *[(16, 16)] * 3))


PLACES = torch.arange(9)
MASKS = {
    "causal": (lambda i, j, pad: j <= i + 4, {"causal": True}),
    "strict": (lambda i, j, pad: i + 5 > j, {"causal": True}),
    "short": (lambda i, j, pad: j < i, {"causal": True}),
    "window": (lambda i, j, pad: (j <= i + 4) & (j >= i + 2), {"causal": True, "window": 3}),
    "holes": (lambda i, j, pad: (j - 4 <= i) & pad, {"causal": True, "key_mask": True}),
    "padding": (lambda i, j, pad: pad, {"key_mask": True, "kv_lens": True, "kv_starts": True}),
    "tril": (
        lambda i, j, pad: torch.ones(5, 9).tril(4).triu(2).bool(),
        {"causal": True, "window": 3},
    ),
    "all": (lambda i, j, pad: i + j >= 0, {}),
    "chance": (lambda i, j, pad: torch.rand(5, 9) < 2, None),
    "beyond": (lambda i, j, pad: j <= i + 6, None),
    "future": (lambda i, j, pad: j >= i, None),
    "either": (lambda i, j, pad: (j <= i) | pad, None),
    "strided": (lambda i, j, pad: j <= 2 * i, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_are_bounds_only_if_they_mean_the_same(name):
    condition, options = MASKS[name]

    def attend(q, k, v, pad):
        mask = condition(torch.arange(5)[:, None], torch.arange(9), pad)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.4, enable_gqa=True)

    pad = torch.rand(3, 1, 1, 9) < 0.6
    pad[0] = False
    assert_same(attend, *tensors((3, 4, 5, 8), (3, 2, 9, 8), (3, 2, 9, 8)), pad)
    assert options_of("attention") == [options] * (options is not None)
    assert bool(tuner.fusions()[-1].notes) == (options is None)


@pytest.mark.parametrize(
    "repeat", [lambda t: t.repeat(1, 2, 1, 1), lambda t: t.repeat_interleave(2, 1)]
)
def test_heads_that_are_repeated_in_either_order(repeat):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True).view(-1)

    assert_same(attend, *tensors((2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)))


def cached(q, k, v, k_cache, v_cache, places):
    k_cache[:, :, places], v_cache[:, :, places] = k * 2, v
    return F.scaled_dot_product_attention(q.tanh(), k_cache, v_cache, enable_gqa=True)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_cache_is_written_at_any_places_and_no_others(is_tuned, target):
    shapes = (2, 4, 2, 16), *[(2, 2, 2, 16)] * 2, *[(2, 2, 7, 16)] * 2
    given, fast = [t.to(target) for t in tensors(*shapes)], fused(cached)
    copies, places = [t.clone() for t in given], torch.tensor([-1, 3], device=target)
    with tuner.autotune(1, ["tvm"]) if is_tuned else torch.no_grad():
        got = fast(*given, places)
    torch.testing.assert_close([got, *given], [cached(*copies, places), *copies])
    assert calls() == {"cached_heads": 1, "attention": 1}
    if target == "cpu":  # a GPU's kernel traps, as torch's does, which ends the process's use of it
        with pytest.raises(IndexError, match="index 7 is out of bounds"):
            fast(*given, torch.tensor([0, 7]))


def test_the_newest_key_of_a_full_window_is_fused_for_one_sequence():
    def attend(q, k, v, cache):
        keys = cache.roll(-1, 2)
        keys[:, :, torch.tensor([-1])] = k * 2
        return F.scaled_dot_product_attention(q.tanh(), keys, v)

    assert_same(attend, *tensors(*[(1, 2, 1, 8)] * 2, *[(1, 2, 5, 8)] * 2))
    assert calls() == {"fused_heads": 1, "attention": 1}


def test_torchs_own_norm_and_attention_of_dynamic_sizes():
    norm = torch.nn.RMSNorm(8)

    def function(q):
        return F.scaled_dot_product_attention(q, norm(q), q, is_causal=True)

    assert_same(function, *tensors((2, 3, 5, 8)), dynamic=True)
    assert calls() == {"fused_rows": 1, "attention": 1}


def test_a_changed_epsilon_is_seen():
    norm = torch.nn.Module()
    norm.forward = lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.eps) * gain
    gain = torch.nn.Parameter(torch.randn(8))
    fast = fused(norm, dynamic=True)
    for rows, norm.eps in ((3, 1e-3), (5, 2.5)):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(fast(x), norm(x))
        assert options_of("fused_rows")[0]["formula"].endswith(f"+{norm.eps})*c0")
