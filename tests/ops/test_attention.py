"""What attention means, against loops that share no code with it."""

import itertools

import pytest
import torch
from hypothesis import given, strategies as st

from tuner.ops import get_operator
from tuner.ops.attention.mask import Mask

ATTENTION = get_operator("attention")
windows = st.none() | st.integers(1, 9)


def keys_of(query, queries, start, length, causal, window):
    seen = [j for j in range(start, length) if not causal or j <= length - queries + query]
    return seen[-window:] if window else seen


@given(
    st.integers(1, 6), st.integers(1, 7), st.booleans(), windows,
    st.lists(st.integers(-2, 9), min_size=4, max_size=4),
)  # fmt: skip
def test_the_reference_sees_the_stated_keys(queries, keys, causal, window, bounds):
    options = {"causal": causal, "window": window, "kv_starts": True, "kv_lens": True}
    workload = ATTENTION.workload((2, 4, 2, queries, keys, 3), "fp32", options)
    q, (k, v) = torch.randn(2, 4, queries, 3).double(), torch.randn(2, 2, 2, keys, 3).double()
    starts, lens = torch.tensor(bounds).view(2, 2)
    expected = torch.zeros_like(q)
    for b, h, i in itertools.product(range(2), range(4), range(queries)):
        start, length = (min(max(int(bound[b]), 0), keys) for bound in (starts, lens))
        k[b, :, :start] = v[b, :, :start] = k[b, :, length:] = v[b, :, length:] = torch.nan
        seen = keys_of(i, queries, start, length, causal, window)
        expected[b, h, i] = (k[b, h // 2, seen] @ q[b, h, i] * 0.7).softmax(0) @ v[b, h // 2, seen]
    (got,) = ATTENTION.reference(workload, (q, k, v, 0.7, starts, lens))
    torch.testing.assert_close(got, expected)


@given(st.integers(1, 20), st.integers(1, 20), st.booleans(), windows)
def test_only_visible_pairs_count_as_work(queries, keys, causal, window):
    options = {"causal": causal, "window": window}
    workload = ATTENTION.workload((1, 1, 1, queries, keys, 8), "bf16", options)
    seen = [keys_of(i, queries, 0, keys, causal, window) for i in range(queries)]
    assert Mask.of(workload).pairs(queries, keys) == sum(map(len, seen))
    read = keys - min(row[0] for row in seen if row)
    assert ATTENTION.traffic(workload) == 2 * 2 * 8 * (queries + read)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("1x6x4x8x8x64", {}, "6 heads, which is no multiple of the 4"),
        ("1x1x1x8x8x2048", {}, "at most 1024"),
        (f"1x1x1x8x{2**30}x64", {}, "at most 536,870,912"),
        *(("1x1x1x8x8x8", {"window": bad}, "window must be") for bad in (0, -1, "x", 1.5, True)),
    ],
)
def test_limits_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        ATTENTION.workload(shape, "bf16", options)


def test_a_window_as_typed():
    windows = ("4096", 4096, None, "None", 2**40)
    found = [ATTENTION.workload("1x1x1x8x8x8", "bf16", {"window": w}).options for w in windows]
    assert found == [{"window": 4096}] * 2 + [{}] * 3
