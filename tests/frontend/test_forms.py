"""Declarations that take a special way through the lowering, against torch."""

import random

import pytest
import torch
from torch.nn import functional
from tvm import te
from tvm.script import tirx as T

import tuner
from tests.frontend.test_reading import of_x
from tests.helpers import H100
from tests.schedules.kernel import Kernel
from tuner.candidates import Candidate
from tuner.ops import get_operator
from tuner.schedules import TEMPLATES, templates_of
from tuner.schedules.device import find_device
from tuner.schedules.toolchain import build, nvrtc


def largest_of_groups(m, k, dtype):
    x, r = te.placeholder((m, k), dtype, "x"), te.reduce_axis((0, 32), "r")

    def size(i, at):
        return te.if_then_else(at < k, te.abs(x[i, at]), 0)

    largest = te.compute((m, (k + 31) // 32), lambda i, g: te.max(size(i, 32 * g + r), r))
    return te.create_prim_func([x, te.compute((m, k), lambda i, j: x[i, j] / largest[i, j // 32])])


def in_groups(x):
    largest = functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32)).abs().amax(2)
    return x / largest.repeat_interleave(32, 1)[:, : x.shape[1]]


def variance(m, k, dtype):
    x = te.placeholder((m, k), dtype, "x")
    r, s = te.reduce_axis((0, k), "r"), te.reduce_axis((0, k), "s")
    total = te.compute((m,), lambda i: te.sum(x[i, r], r))
    off = te.compute((m, k), lambda i, j: x[i, j] - total[i] / k.astype(dtype))
    squares = te.compute((m,), lambda i: te.sum(off[i, s] * off[i, s], s))
    return te.create_prim_func([x, te.compute((m, k), lambda i, j: off[i, j] * squares[i])])


def less_mean(x):
    return x - x.mean(1, keepdim=True)


def halves(x, i, j):
    half = x.shape[1] // 2
    return x[i, te.if_then_else(j < half, j + half, j - half)]


CASES = {
    "repeated": (of_x(lambda x, i, j: x[i, j // 2]), lambda x: x[:, torch.arange(x.shape[1]) // 2]),
    "shared": (of_x(lambda x, i, j: x[i, j // 32]), lambda x: x[:, torch.arange(x.shape[1]) // 32]),
    "swapped": (
        of_x(lambda x, i, j: te.if_then_else((j ^ 1) < x.shape[1], x[i, j ^ 1], 0)),
        lambda x: functional.pad(x, (0, 1))[:, torch.arange(x.shape[1]) ^ 1],
    ),
    "halves": (
        of_x(halves, lambda m, k: (m, k // 2 * 2)),
        lambda x: x[:, : x.shape[1] // 2 * 2].roll(x.shape[1] // 2, 1),
    ),
    "constant": (of_x(lambda x, i, j: te.const(1.5, "float32")), lambda x: torch.full_like(x, 1.5)),
    "thirds": (of_x(lambda x, i, j: x[i, j] / 3), lambda x: x / 3),
    "groups": (largest_of_groups, in_groups),
    "variance": (variance, lambda x: less_mean(x) * less_mean(x).square().sum(1, keepdim=True)),
}


def declared(declare, dtype="fp32"):
    return tuner.operator(shape="m k", dtypes=dtype, name="mine")(declare)


@pytest.mark.parametrize("name", CASES)
def test_aligned_and_ragged_rows(pool, target, name):
    (declare, expected), device = CASES[name], find_device(target)
    declared(declare)
    op, draw = get_operator("mine"), random.Random(name)
    tuned = op.workload((9, 200), "fp32")
    (template, *_) = (t for t in templates_of("mine", ["tvm"]) if t.applies(tuned, device))
    assert template.form == ("rows" if name in ("groups", "variance") else "map")
    configs = draw.sample(everything := template.configs(tuned, device), len(everything))
    forms = {(vars(own).get("reads"), vars(own).get("prefetch")): own for own in configs}
    for config in forms.values():
        candidate = Candidate(template, config)
        library = pool.build(candidate, tuned, device).result()
        for k in (2, 7, 64, 72, 101, 192, 200):
            x = torch.randn(9, k)
            y = torch.full_like(wanted := expected(x.double()).float(), torch.nan, device=target)
            Kernel(candidate, op.workload(x.shape, "fp32"), device, library)(x.to(target), y)
            torch.testing.assert_close(y.cpu(), wanted, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_gets_vectors(name):
    declared(CASES[name][0])
    workload = get_operator("mine").workload((9, 200), "fp32")
    (template, *_) = (t for t in templates_of("mine", ["tvm"]) if t.applies(workload, H100))
    configs = template.configs(workload, H100)
    assert any(getattr(c, "reads", "") == "online" for c in configs) == (name == "variance")
    host = build.lower(template, template.trace(configs[-1], workload, H100), H100)
    source = host.imports[0].inspect_source()
    assert nvrtc.compile_cubin(source, template.cuda_arch(H100)).code
    wide = {"repeated": "ld.global.v2", "shared": "st.global.v4", "constant": "st.global.v4"}
    assert wide.get(name, "ld.global.v4") in source


def scaled_product(m, n, k, dtype):
    x, w = te.placeholder((m, k), dtype, "x"), te.placeholder((n, k), dtype, "w")
    r, scale, shift = te.reduce_axis((0, k), "r"), te.var("scale", "float32"), te.var("shift")
    sums = te.compute((m, n), lambda i, j: te.sum((x[i, r] * w[j, r]).astype("float32"), r))
    y = te.compute((m, n), lambda i, j: (sums[i, j] * scale / k + shift).astype(dtype))
    return te.create_prim_func([x, w, scale, shift, y])


def products_on(device):
    """A config of each GEMM, for an epilogue that reads numbers and a size."""
    tuner.operator(shape="m n k", dtypes="bf16", name="mine")(scaled_product)
    workload = get_operator("mine").workload((12, 144, 64), "bf16")
    spaces = {t: t.configs(workload, device) for t in templates_of("mine") if "gem" in t.name}
    return workload, [Candidate(t, configs[0]) for t, configs in spaces.items() if configs]


def test_hoppers_products_compile_with_numbers_and_sizes_in_their_epilogue():
    workload, candidates = products_on(H100)
    hopper = [own for own in candidates if own.template.name.startswith("hopper")]
    assert len(hopper) == 3
    for template, config in ((own.template, own.config) for own in hopper):
        host = build.lower(template, template.trace(config, workload, H100), H100)
        source = host.imports[0].inspect_source()
        assert nvrtc.compile_cubin(source, template.cuda_arch(H100)).code
        assert "float scale" in source and "double shift" in source


def test_a_products_epilogue_reads_numbers_and_sizes(pool, target):
    tuned, candidates = products_on(device := find_device(target))
    x, w = (torch.randn(rows, 72, device=target).bfloat16() for rows in (9, 40))
    workload = get_operator("mine").workload((9, 40, 72), "bf16")
    assert candidates
    for candidate in candidates:
        library, y = pool.build(candidate, tuned, device).result(), x.new_zeros(9, 40)
        Kernel(candidate, workload, device, library)(x, w, 18.0, 3.0, y)
        torch.testing.assert_close(y, (x.double() @ w.double().T / 4 + 3).bfloat16())


def tuned_call(function, *arguments):
    with pytest.MonkeyPatch.context() as patch, tuner.autotune(1, ["tvm"]):
        patch.setenv("TUNER_ON_MISS", "error")
        return function(*arguments)


def test_a_result_beside_groups_that_do_not_cover_it_is_wholly_written(target):
    def declare(m, k, dtype):
        x, r = te.placeholder((m, k), dtype, "x"), te.reduce_axis((0, 32), "r")
        sums = te.compute((m, k // 32), lambda i, g: te.sum(x[i, 32 * g + r], r), "sums")
        return te.create_prim_func([x, sums, te.compute((m, k), lambda i, j: x[i, j] * 2, "y")])

    x = torch.randn(3, 80, device=target)
    sums, y = tuned_call(declared(declare), x)
    assert "cpu.rows.mine" not in TEMPLATES
    assert torch.equal(y, x * 2)
    torch.testing.assert_close(sums, x[:, :64].unflatten(1, (2, 32)).sum(2))


def test_a_division_by_a_rows_value_is_exact(target):
    divide = declared(of_x(lambda x, i, j: x[i, j] / x[i, 0]))
    x = torch.randn(300, 64, generator=torch.Generator().manual_seed(0)) * 1000
    special = torch.tensor(
        [0, -0.0, torch.inf, -torch.inf, torch.nan, 3e38, -1e-30, 1e-40, 1 - 2**-24]
    )
    x[:9, 0], x[:, 1:6] = special, special[:5]
    got, expected = tuned_call(divide, x.to(target)).cpu(), x / x[:, :1]
    is_normal = ~(expected.abs() < 1e-30) | (expected == 0)
    torch.testing.assert_close(got[is_normal], expected[is_normal], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[expected == 0].signbit(), expected[expected == 0].signbit())


def test_a_result_that_is_read_again_has_been_rounded(target):
    def declare(m, k, dtype):
        x = te.placeholder((m, k), dtype, "x")
        y = te.compute((m, k), lambda i, j: (x[i, j] + 256).astype(dtype), "y")
        codes = te.compute((m, k), lambda i, j: (y[i, j] - 156.0).astype("uint8"), "codes")
        return te.create_prim_func([x, y, codes])

    function = declared(declare, "bf16")
    x = torch.tensor([[1, 3, 200, -200] * 8], dtype=torch.bfloat16, device=target)
    for y, codes in (function(x), tuned_call(function, x)):
        assert y.tolist() == [[256, 260, 456, 56] * 8]
        assert (codes.dtype, codes.tolist()) == (torch.uint8, [[100, 104, 255, 0] * 8])


def with_strides(of_input, of_result=None):
    def declare(m, k, dtype):
        @T.prim_func(s_tir=True)
        def main(x_: T.handle, y_: T.handle):
            x = T.match_buffer(x_, (m, k), dtype, strides=of_input)
            y = T.match_buffer(y_, (m, k), dtype, strides=of_result)
            for i, j in T.grid(m, k):
                y[i, j] = x[i, j] * 2

        return main

    return declare


def test_an_input_with_declared_strides_is_read_in_place(target):
    double = declared(with_strides((te.var("apart", "int64"), 1)))
    wide = torch.randn(9, 203, device=target)
    for x in (wide[:, :64], wide[::4, 64:128], wide[:, 1:65], wide[:, :64].contiguous()):
        assert torch.equal(tuned_call(double, x), x * 2)
    (operand,) = get_operator("mine").inputs(get_operator("mine").workload((9, 64), "fp32"))
    assert TEMPLATES[f"{target}.map.mine"].takes_layout(operand, (203, 1), 0)


@pytest.mark.parametrize(
    ("strides", "message"),
    [
        (((64, 1),), "x has the stride 64"),
        (((1, te.var("apart", "int64")),), "the strides of x must be variables, and then 1"),
        ((None, (te.var("apart", "int64"), 1)), "y is a result"),
    ],
)
def test_other_strides_are_refused(strides, message):
    with pytest.raises(ValueError, match=message):
        declared(with_strides(*strides))(torch.zeros(2, 64))
