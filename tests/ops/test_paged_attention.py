"""What paged attention and the variants mean, against loops that share no code with them."""

import itertools
import math

import pytest
import torch
from hypothesis import given, strategies as st
from tvm.script import tirx as T

import tuner
from tests.ops.test_attention import keys_of, windows
from tuner.ops import get_operator
from tuner.ops.attention.gathered import by_sequences, by_tiles
from tuner.ops.attention.scores import parse_score_mod

PAGED = get_operator("paged_attention")


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(-1, 9)), min_size=1, max_size=4),
    st.integers(0, 3), st.booleans(), windows, st.booleans(),
)  # fmt: skip
def test_both_ways_in_torch_see_the_stated_keys(sequences, padding, causal, window, is_varied):
    counts, lens = zip(*sequences, strict=True)
    starts, batch = [0, *itertools.accumulate(counts)], len(counts)
    tensors = {
        "q": torch.randn(starts[-1] + padding, 4, 3), "k_cache": torch.randn(5, 2, 2, 3),
        "v_cache": torch.randn(5, 2, 2, 6), "block_table": torch.randint(5, (batch, 4)),
        "kv_lens": torch.tensor(lens), "q_starts": torch.tensor(starts), "scale": 0.7,
    }  # fmt: skip
    options, sinks, slopes = {"causal": causal, "window": window}, *torch.randn(2, 4)
    if is_varied:
        options |= {"softcap": 2, "score_mod": "score+table(head,0)*(key-query)"}
        tensors |= {"sinks": sinks, "score_table": slopes}
    q, k, v, table = [*tensors.values()][:4]
    expected = torch.zeros(len(q), 4, 6)
    for b, h in itertools.product(range(batch), range(4)):
        length = min(max(lens[b], 0), 8)
        table[b, -(-length // 2) :] = -7
        for i in range(counts[b]):
            row, total = expected[starts[b] + i, h], math.exp(sinks[h]) * is_varied
            for j in keys_of(i, counts[b], 0, length, causal, window):
                place = table[b, j // 2], j % 2, h // 2
                score = 0.7 * float(k[place] @ q[starts[b] + i, h])
                if is_varied:
                    score = 2 * math.tanh(score / 2) + slopes[h] * (j - (length - counts[b] + i))
                row += math.exp(score) * v[place]
                total += math.exp(score)
            row /= total or 1
    workload = PAGED.describe([*map(tensors.get, PAGED.arguments)], options).workload
    for way in (by_sequences, by_tiles):
        torch.testing.assert_close(way(workload, torch.float32, tensors), expected)


def test_the_batch_that_is_timed_is_unequal_and_fits_its_cache():
    workload = PAGED.workload("16x500x8x2x1000x4096x64", "bf16", {"q_starts": True})
    _, queries, keys = zip(*PAGED.sequences(workload), strict=True)
    assert (sum(queries), queries.count(1)) == (500, 14)
    assert max(keys) > 10 * min(keys) and sum(keys) == pytest.approx(16_000, rel=0.05)
    assert PAGED.traffic(workload) == 2 * 2 * 64 * (500 * 8 + sum(keys) * 2)


def test_tokens_that_fill_the_cache_are_timed_as_whole_prompts():
    workload = PAGED.workload("16x16384x8x2x1024x32768x64", "bf16", {"q_starts": True})
    _, queries, keys = zip(*PAGED.sequences(workload), strict=True)
    assert sum(queries) == 16384 and max(queries) > 10 * min(queries)
    assert keys == pytest.approx(queries, rel=0.01)


def test_a_declared_modifier_is_its_formula():
    @tuner.score_mod
    def alibi(score, head, query, key, slopes):
        return score + slopes[head] * (key - query)

    @tuner.score_mod
    def blocks(score, head, query, key):
        return T.Select(T.Or(key // 4 == query // 4, key < 2), T.tanh(score) / 3, -math.inf)

    assert tuner.score_mod(lambda score, head, query, key: key / 4.0) == "float(key)*0.25"
    assert alibi == "score+table(head,0)*float(key-query)"
    assert blocks == "select((key//4==query//4)|(key<2),tanh(score)/3.0,-1e309)"
    for text in (alibi, blocks, "max(score,-2.5)-float(head*-3%2)"):
        assert parse_score_mod("", text) == text
    assert parse_score_mod("", " score + table(head, 0) * (key - query) ") == alibi


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda score, head, query, key: T.sin(score), r"has 'sin\(score\)'; it may have score,"),
        (lambda score, head, query, key: score + key // head, "take a constant divisor"),
        (lambda score, head, query, key, table: table[1, 2, 3], "a row and a column"),
        (lambda score, head, query, key: score if key == query else 0, "Python's if, and, or"),
        (lambda s, h, q, k: T.Select(k != 0 and q < k, s, 0), "Python's if, and, or"),
        (lambda score, head, query, key: max(score, 0), "T.min and T.max"),
        (lambda score, head, query, key: score + key / 4, "key / 4.0"),
        (lambda score, head, query, key: score + abs(key - query), "use T.abs"),
        (lambda score, head, query, key: key <= query, "it must return a score"),
        (lambda score, head, query, key: None, "it must return a score"),
        (lambda score, head, query, key, table: table[head][key], r"table\[head, column\]"),
        (lambda score, batch, head, query, key: score + (key - query), "parameters must be"),
        (lambda score, batch, head, query, key: score + head, "parameters must be"),
        (lambda score, head, query, key: score + torch.ones(4)[head], "read score_table"),
        (lambda score, head, query, key: torch.tanh(score), "such as T.tanh"),
        (lambda score, head, query, key: score + 2**-head, "no powers"),
        (lambda score: score, "takes 1 positional argument"),
    ],
)
def test_a_modifier_that_cannot_be_taken_says_why(function, message):
    with pytest.raises(ValueError, match=message):
        tuner.score_mod(function)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": "__import__('os')"}, "it may have score, head"),
        ({"score_mod": "score+"}, "is no expression"),
        ({"score_mod": "key<1"}, "cannot take bool"),
        ({"score_mod": "score" + "+key" * 60}, "it may have 100"),
        ({"score_mod": "score+key*4294967296"}, "does not fit in 32 bits"),
        ({"score_mod": "table(score,0)", "score_table": 1}, "table takes integers"),
        ({"score_mod": "table(head,0)"}, "score_table must be given"),
        ({"score_table": 1}, "no score_mod reads it"),
        ({"softcap": -1}, "softcap must be a number"),
        ({"k_scale": "tensor"}, "k_scale is for keys and values in fp8"),
        ({"page": 24}, "a page has 24 slots; it must have a power of two up to 256"),
        ({"v_dim": 2048}, "at most 1024"),
    ],
)
def test_limits_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        PAGED.workload("1x1x1x1x1x8x8", "bf16", options)


def test_options_that_change_nothing_are_dropped():
    options = {"v_dim": 8, "causal": True, "page": 16, "fp32_sinks": True, "softcap": 0}
    assert PAGED.workload("1x1x1x1x1x8x8", "bf16", options).options == {}
