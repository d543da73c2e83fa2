"""Every generated template, run on awkward sizes. One binary serves them all."""

import random

import pytest
import torch

from tests.helpers import GEMM, assert_linear, operands
from tests.schedules.samples import samples
from tuner.candidates import Candidate
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm import has_bias
from tuner.schedules import templates_of
from tuner.schedules.device import find_device
from tuner.search_db import KernelStore
from tuner.workers.compiler import CompilePool, default_jobs

SHAPES = [
    (1, 1, 1), (1, 8, 8), (37, 1001, 523), (129, 7, 1), (3, 264, 72), (257, 520, 1096),
    (512, 512, 512), (2100, 4136, 136),
]  # fmt: skip
CASES = [
    pytest.param(target, *sample, marks=marks, id=str(sample[0]).replace(" ", ","))
    for target, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
    for sample in samples(target)
]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    store = KernelStore(tmp_path_factory.mktemp("kernels") / "tuner.db")
    with CompilePool(store, default_jobs()) as pool:
        yield pool


def start_building(pool, pairs, device):
    for candidate, workload in pairs:
        if candidate.accepts(workload, device):
            pool.build(candidate, workload, device)


def load(pool, target, candidate, workload):
    device = find_device(target)
    if not candidate.accepts(workload, device):
        pytest.skip(f"not for {device}")
    start_building(pool, samples(target), device)
    return candidate.load(workload, device, pool.build(candidate, workload, device).result())


def check(kernel, workload, shape, target):
    dtype = DTYPES[workload.dtype].torch
    inputs = operands(*shape, dtype, target, has_bias(workload))
    y = torch.full(shape[:2], torch.nan, dtype=dtype, device=target)
    kernel(*inputs, y)
    assert_linear(y, *inputs)


@pytest.mark.parametrize(("target", "candidate", "workload"), CASES)
def test_awkward_sizes(pool, target, candidate, workload):
    kernel, device = load(pool, target, candidate, workload), find_device(target)
    resized = {shape: workload.resized(dict(zip("mnk", shape, strict=True))) for shape in SHAPES}
    taken = [shape for shape in SHAPES if candidate.accepts(resized[shape], device)]
    assert len(taken) >= (3 if candidate.template.name.startswith("hopper") else len(SHAPES))
    for shape in taken:
        check(kernel, workload, shape, target)


@pytest.mark.parametrize(("target", "candidate", "workload"), CASES)
def test_nan_and_infinity_stay_in_their_rows(pool, target, candidate, workload):
    kernel, dtype = load(pool, target, candidate, workload), DTYPES[workload.dtype].torch
    x, *rest = operands(70, 72, 200, dtype, target, has_bias(workload))
    x[3, 199], x[69, 0] = torch.nan, torch.inf
    y = torch.zeros(70, 72, dtype=dtype, device=target)
    kernel(x, *rest, y)
    assert y[3].isnan().all()
    assert torch.equal(y[69], rest[0][:, 0] * torch.inf)
    finite = [row for row in range(70) if row not in (3, 69)]
    assert_linear(y[finite], x[finite], *rest)


@pytest.mark.parametrize(("target", "candidate", "workload"), CASES)
def test_sums_may_pass_the_largest_half(pool, target, candidate, workload):
    kernel, dtype = load(pool, target, candidate, workload), DTYPES[workload.dtype].torch
    x = torch.full((2, 1024), 256.0, dtype=dtype, device=target)
    w = torch.ones(8, 1024, dtype=dtype, device=target)
    w[:, 640:] = -1  # the running sum reaches 163,840 and comes back to 65,536 - 32
    w[:, 0] = 0.875
    bias = [torch.zeros(8, dtype=dtype, device=target)] * has_bias(workload)
    y = torch.zeros(2, 8, dtype=dtype, device=target)
    kernel(x, w, *bias, y)
    assert torch.equal(y, torch.full_like(y, 65504))


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_configs_drawn_from_the_space(pool, target, dtype):
    device, workload = find_device(target), GEMM.workload((300, 520, 264), dtype, {"bias": True})
    draw = random.Random(0)
    candidates = [
        Candidate(template, config)
        for template in templates_of("gemm", ["tvm"])
        if (configs := template.configs(workload, device))
        for config in draw.sample(configs, 24 if target == "cuda" else 4)
    ]
    start_building(pool, [(candidate, workload) for candidate in candidates], device)
    for candidate in candidates:
        kernel = load(pool, target, candidate, workload)
        for shape in ((300, 520, 264), (2500, 2696, 264)):
            check(kernel, workload, shape, target)


@pytest.mark.parametrize(("target", "candidate", "workload"), CASES)
def test_repeats_give_the_same_bits(pool, target, candidate, workload):
    kernel, dtype = load(pool, target, candidate, workload), DTYPES[workload.dtype].torch
    inputs = operands(40, 264, 2048, dtype, target, has_bias(workload))
    results = torch.zeros(8, 40, 264, dtype=dtype, device=target)
    module = torch.get_device_module(target)
    module.synchronize()
    for y, stream in zip(results, [module.Stream(), module.Stream()] * 4, strict=True):
        with module.stream(stream):
            kernel(*inputs, y)
    module.synchronize()
    assert_linear(results[0], *inputs)
    assert (results == results[0]).all()


@pytest.mark.parametrize(
    ("target", "candidate", "workload"), [c for c in CASES if "hopper" in c.id]
)
def test_each_call_waits_for_the_one_that_writes_its_operands(pool, target, candidate, workload):
    """An early start overlaps calls: here each reads, as x, w or bias, what the last wrote."""
    kernel, dtype = load(pool, target, candidate, workload), DTYPES[workload.dtype].torch
    identity, start = (
        torch.eye(512, dtype=dtype, device=target),
        operands(512, 1, 512, dtype, target)[0],
    )
    a, b = torch.empty_like(start), torch.empty_like(start)
    zeros = torch.zeros_like(start)
    bias = [zeros[0]] * has_bias(workload)

    def chain():
        for _ in range(8):
            kernel(a, identity, *bias, b)
            kernel(zeros, zeros, *bias, a)  # overwrites what the last call reads
            kernel(identity, b, *bias, a)  # a = b.T
        if bias:
            kernel(zeros, zeros, a[-1], b)

    chain()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    for run in (chain, graph.replay, graph.replay):
        a.copy_(start.normal_())
        run()
        assert torch.equal(a, start)
        assert torch.equal(b, start[-1].expand_as(b) if bias else start.T)
