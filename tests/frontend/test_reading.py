"""What a declaration means, and which are refused."""

import math

import pytest
import torch
from tvm import te
from tvm.script import tirx as T

import tuner
from tests.schedules.kernel import Kernel
from tuner.candidates import Candidate
from tuner.ops import get_operator
from tuner.schedules import templates_of
from tuner.schedules.device import find_device


def declared(function, shape="m k"):
    return tuner.operator(shape=shape, dtypes="fp32", name="mine")(function)


def of_x(element, shape=lambda m, k: (m, k)):
    def declare(m, k, dtype):
        x = te.placeholder((m, k), dtype, "x")
        return te.create_prim_func([x, te.compute(shape(m, k), lambda i, j: element(x, i, j), "y")])

    return declare


def scripted(body, width=lambda k: k):
    """A function in TVMScript, of x [m, k] and y."""

    def declare(m, k, dtype):
        @T.prim_func(s_tir=True)
        def main(x_: T.handle, y_: T.handle):
            x = T.match_buffer(x_, (m, k), dtype)
            y = T.match_buffer(y_, (m, width(k)), dtype)
            body(x, y, m, k)

        return main

    return declare


@pytest.fixture
def everywhere(pool, target):
    """Check a declaration's result for x on a miss, and from a kernel of each template."""

    def check(declare, x, expected):
        x, expected, device = x.to(target), expected.to(target), find_device(target)
        torch.testing.assert_close(declared(declare)(x), expected, equal_nan=True)
        workload = get_operator("mine").workload(x.shape, "fp32")
        templates = [t for t in templates_of("mine", ["tvm"]) if t.applies(workload, device)]
        assert templates
        for template in templates:
            candidate, y = (
                Candidate(template, template.configs(workload, device)[-1]),
                torch.empty_like(expected),
            )
            Kernel(candidate, workload, device, pool.build(candidate, workload, device).result())(
                x, y
            )
            torch.testing.assert_close(
                y.double(), expected.double(), rtol=1e-5, atol=1e-5, equal_nan=True
            )

    return check


@T.inline
def blocks(x, y, m, k):
    total = T.sblock_alloc_buffer((m,), "float32")
    for i, r in T.grid(m, k):
        with T.sblock("total"):
            vi, vr = T.axis.remap("SR", [i, r])
            with T.init():
                total[vi] = T.float32(2)
            total[vi] += x[vi, vr]
    for j, i in T.grid(k, m):
        with T.sblock("y"):
            vj, vi = T.axis.remap("SS", [j, i])
            y[vi, vj] = x[vi, vj] - total[vi]


@T.inline
def interleaving(x, y, m, k):
    for i, j in T.grid(m, k):
        y[i, 2 * j] = x[i, j]
        if x[i, j] > 0:
            y[i, 2 * j + 1] = T.float32(1)
        else:
            y[i, 2 * j + 1] = -x[i, j]


@T.inline
def halves(x, y, m, k):
    for i in range(m):
        for j in range(k):
            y[i, j] = x[i, j]
            y[i, 2 * k - 1 - j] = x[i, j] * 2
        for r in range(1, k):
            y[i, 0] = T.max(y[i, 0], x[i, r])


def test_tvmscript_with_blocks_or_plain_loops(everywhere):
    x = torch.randn(5, 48)
    everywhere(scripted(blocks), x, x - x.sum(1, True) - 2)
    both = torch.stack([x, torch.where(x > 0, 1, -x)], 2).flatten(1)
    everywhere(scripted(interleaving, lambda k: 2 * k), x, both)
    both = torch.cat([x.amax(1, True), x[:, 1:], 2 * x.flip(1)], 1)
    everywhere(scripted(halves, lambda k: 2 * k), x, both)


SPECIAL = torch.tensor(
    [0, -0.0, 0.5, 1.5, -2.5, 1e-3, 90, -200, 1e30, math.inf, -math.inf, math.nan] * 4
).view(1, -1)


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda v: te.max(v, 0.0) + te.min(1.0, v), lambda x: x.relu() + x.clamp(max=1)),
        (lambda v: te.tanh(v) * 1e3 + te.sigmoid(v), lambda x: x.tanh() * 1e3 + x.sigmoid()),
        (te.erf, torch.erf),
        (lambda v: te.round(v) + te.isnan(v).astype("float32"), torch.round),
        (
            lambda v: te.if_then_else(te.isnan(v), 7.0, te.floor(v)),
            lambda x: x.floor().nan_to_num(7, math.inf, -math.inf),
        ),
        (lambda v: te.min(te.max(v, -2.5), 1.5), lambda x: x.clamp(-2.5, 1.5)),
        (lambda v: v.astype("int8"), lambda x: x.nan_to_num(0).clamp(-128, 127).char()),
        (lambda v: v.astype("float16").astype("float32"), lambda x: x.half().float()),
        (lambda v: v.astype("float8_e4m3fn"), lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn)),
    ],
)
def test_special_values(everywhere, element, expected):
    everywhere(of_x(lambda x, i, j: element(x[i, j])), SPECIAL, expected(SPECIAL))


def test_integers_divide_as_declared(everywhere):
    def element(x, i, j):
        return te.truncdiv(j - 9, 4) * 100 + (j - 9) // 4 + te.truncmod(j - 9, 4) * 2**33 + 7 // j

    j = torch.arange(32).view(1, -1)
    wanted = (j - 9).div(4, rounding_mode="trunc") * 100 + (j - 9) // 4 + (j - 9).fmod(4) * 2**33
    everywhere(of_x(element), torch.ones(1, 32), wanted + 7 // j.clamp(min=1))


def test_an_index_from_data_is_clamped(everywhere):
    x = torch.tensor([[-5.0, 1e9, 1, 0, 2] * 8])
    everywhere(
        of_x(lambda x, i, j: x[i, x[i, j].astype("int64")]), x, x[:, x[0].long().clamp(0, 39)]
    )


def test_a_gather_needs_a_row_to_read():
    def gather(m, k, dtype):
        ids, table = te.placeholder((m,), "int64", "ids"), te.placeholder((k, 4), dtype, "table")
        return te.create_prim_func([ids, table, te.compute((m, 4), lambda i, j: table[ids[i], j])])

    op, ids = declared(gather), torch.tensor([0])
    assert op(ids[:0], torch.ones(0, 4)).shape == (0, 4)
    with pytest.raises(ValueError, match="table is read, but its dimension 0 is empty"):
        op(ids, torch.ones(0, 4))


def test_a_transpose_and_the_sum_of_everything(everywhere):
    x = torch.randn(67, 35)
    everywhere(of_x(lambda x, i, j: x[j, i], lambda m, k: (k, m)), x, x.T.contiguous())

    def total(x, i, j):
        r, s = (te.reduce_axis((0, extent)) for extent in x.shape)
        return te.sum(x[r, s] / 64, [r, s])

    everywhere(of_x(total, lambda m, k: (1, 1)), x, x.sum().view(1, 1) / 64)


@T.inline
def all_but_the_last(x, y, m, k):
    for i, j in T.grid(m, k - 1):
        y[i, j] = x[i, j]


@T.inline
def only_where_positive(x, y, m, k):
    for i, j in T.grid(m, k):
        if x[i, j] > 0:
            y[i, j] = x[i, j]


@T.inline
def beyond(x, y, m, k):
    for i, j in T.grid(m, k + 1):
        y[i, j] = x[i, 0]


@T.inline
def in_place(x, y, m, k):
    for i, j in T.grid(m, k):
        y[i, j] += x[i, j]


@T.inline
def scan(x, y, m, k):
    for i in range(m):
        y[i, 0] = x[i, 0]
        for j in range(1, k):
            y[i, j] = y[i, j - 1] + x[i, j]


@T.inline
def scatter(x, y, m, k):
    for i, j in T.grid(m, k):
        y[i, T.cast(x[i, j], "int64")] = x[i, j]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (of_x(lambda x, i, j: x[i, j + 1]), "at m=2 k=5: x is read out of bounds, in dimension 1"),
        (of_x(lambda x, i, j: x[i - 1, j]), "x is read out of bounds, in dimension 0"),
        (of_x(lambda x, i, j: te.if_then_else(j > 1, x[i, j - 3], 0.0)), "x is read out of"),
        (of_x(lambda x, i, j: te.if_then_else(x[i, j] > 0, x[i, j + 1], 0.0)), "x is read out of"),
        (of_x(lambda x, i, j: x[i, j ^ 1]), "x is read out of bounds"),
        (
            of_x(lambda x, i, j: x[i, 0], lambda m, k: (m, k - 9)),
            r"y would have the shape \(2, -4\)",
        ),
        (
            of_x(lambda x, i, j: x[i, 0], lambda m, k: (m, te.var("n"))),
            "shape of y has an unbound size: n",
        ),
        (
            of_x(lambda x, i, j: x[i, j] * math.sqrt(x.shape[1])),
            r"given the symbolic sizes \['m', 'k'\] and fp32, math takes no size",
        ),
        (of_x(lambda x, i, j: x[i, j] ** 2), "multiply, or use T.pow"),
        (of_x(lambda x, i, j: max(x[i, j], 0)), "T.min and T.max"),
        (of_x(lambda x, i, j: te.placeholder((9,), name="w")[0]), "an input that it reads is miss"),
        (lambda m, k, dtype: te.create_prim_func([te.placeholder((m, k))]), "writes no result"),
        (lambda m, k, dtype: {}["eps"], "it raised KeyError: 'eps'"),
        (of_x(lambda x, i, j: te.popcount(j)), "in y, the function popcount is not supported"),
        (of_x(lambda x, i, j: x[i, j] if j % 2 == 0 else 0.0), "Python's if, and, or"),
        (of_x(lambda x, i, j: te.if_then_else(i != j and j > 0, 1.0, 0.0)), "Python's if, and"),
        (scripted(all_but_the_last), "y is not wholly written"),
        (scripted(only_where_positive), "y is not wholly written"),
        (scripted(beyond), "y is written out of bounds"),
        (scripted(in_place), "y is read and then written"),
        (scripted(scan), "y is used across the iterations of a loop"),
        (scripted(scatter), "y is written at"),
        (lambda m, k, dtype: None, "must return a PrimFunc, not NoneType"),
    ],
)
def test_a_refusal_comes_at_first_use_and_names_the_buffer(run, declare, message):
    function = declared(declare)
    with pytest.raises(ValueError, match=message):
        function(torch.ones(2, 5))
    with pytest.raises(ValueError, match=message):
        tuner.load("mine", (2, 5), "fp32", device="cpu")
    assert "mine" in run("search", "--target", "cpu", "-op", "mine", "--shape", "2x5", status=2).err


def test_a_size_that_only_a_result_has_is_unbound():
    def widen(m, k, n, dtype):
        return of_x(lambda x, i, j: x[i, 0], lambda *_: (m, n))(m, k, dtype)

    with pytest.raises(ValueError, match="the size n of y is unbound"):
        declared(widen, "m k n")(torch.ones(2, 5))


def test_bounds_are_decided_for_each_shape_however_large():
    swap = declared(of_x(lambda x, i, j: x[i, j ^ 1]))
    assert swap(torch.arange(4.0)[None]).tolist() == [[1, 0, 3, 2]]
    declared(of_x(lambda x, i, j: te.if_then_else(i + j < x.shape[1], x[i, i + j], 0.0)))
    assert get_operator("mine").workload((3000, 2**22), "fp32").shape["k"] == 2**22


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize("width", [64, 37])
def test_strided_loads(everywhere, step, width):
    """The last of them reads the tensor's last element."""
    x = torch.randn(3, step * width)
    declare = of_x(
        lambda x, i, j: x[i, step * j] - 2 * x[i, step * j + step - 1], lambda m, k: (m, k // step)
    )
    everywhere(declare, x, x[:, ::step] - 2 * x[:, step - 1 :: step])


@T.inline
def with_locals(x, y, m, k):
    """Its second loop is empty if k is even."""
    for i in range(m):
        total = T.float32(0)
        for r in range(k):
            total = total + x[i, r]
        for j in range(k // 2):
            first = x[i, 2 * j]
            y[i, 2 * j] = x[i, 2 * j + 1] - first
            y[i, 2 * j + 1] = first * total
        for j in range(k // 2 * 2, k):
            y[i, j] = x[i, j]


@pytest.mark.parametrize("k", [32, 33])
def test_local_variables_and_an_empty_loop(everywhere, k):
    x = torch.randn(3, k)
    first, second = x[:, :32:2], x[:, 1:32:2]
    pairs = torch.stack([second - first, first * x.sum(1, True)], 2).flatten(1)
    everywhere(scripted(with_locals), x, torch.cat([pairs, x[:, 32:]], 1))


@T.inline
def without_nans(x, y, m, k):
    for i, j in T.grid(m, k):
        y[i, j] = T.Select(x[i, j] == x[i, j], x[i, j], T.float32(7))


def test_nan_does_not_equal_itself(everywhere):
    everywhere(scripted(without_nans), SPECIAL, SPECIAL.nan_to_num(7, math.inf, -math.inf))
