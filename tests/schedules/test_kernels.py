"""Every generated template, run on awkward sizes. One binary serves them all."""

import random

import pytest
import torch

import tuner
from tests.helpers import GEMM, assert_linear, operands, same_bits, values_of
from tests.schedules.kernel import Kernel
from tests.schedules.late_copy import written_late
from tests.schedules.samples import for_samples, sizes_for
from tuner.candidates import Candidate
from tuner.measure.operands import Operands, compare
from tuner.ops import get_operator
from tuner.ops.core.dtypes import DTYPES, LOW_PRECISION
from tuner.ops.core.operator import Tolerance
from tuner.ops.core.parsing import parse_pairs
from tuner.ops.gemm.options import spec_of
from tuner.ops.weights.ggml.formats import FORMATS
from tuner.ops.weights.sparse.weight import sparsify
from tuner.schedules import templates_of
from tuner.schedules.device import find_device

PANELS = "cpu.panel", "cpu.amx"
SHAPES = {
    "gemm": [
        (1, 1, 1), (1, 8, 32), (37, 1001, 523), (129, 7, 2), (3, 264, 96), (37, 1002, 522),
        (5, 136, 1056), (257, 520, 1120), (512, 512, 512), (2100, 4136, 288),
        (3, 16, 64), (261, 560, 1120), (2100, 4144, 288),  # for SwiGLU, whose result has N / 2
    ],
    "quantize_rows": [
        (1, 1), (1, 8), (37, 523), (129, 2), (70, 328), (35, 522), (1030, 512), (9, 4095),
    ],
    "quant_gemv": [
        (1, 1, 32), (1, 1, 256), (3, 17, 96), (37, 1001, 768), (5, 130, 1056), (16, 264, 9472),
        (70_000, 2, 256),
    ],
    "dequantize": [(1, 32), (1, 256), (17, 96), (1001, 768), (130, 1056), (3, 9472)],
    "attention": [
        (1, 4, 1, 1, 1, 128), (2, 4, 1, 4, 2, 128), (3, 8, 2, 1, 1500, 128),
        (1, 4, 1, 150, 401, 128), (70, 8, 2, 70, 50, 128),
    ],
    "paged_attention": [
        (1, 1, 4, 1, 1, 1, 128), (3, 3, 8, 2, 200, 1500, 128), (300, 300, 4, 1, 9, 50, 128),
        (32, 32, 4, 1, 90, 333, 128),
        (1, 150, 4, 1, 30, 401, 128), (9, 170, 8, 2, 70, 300, 128), (5, 2, 4, 1, 3, 40, 128),
    ],
    "append_kv": [(1, 1, 1, 128), (37, 3, 1, 128), (700, 2, 99, 128)],
    "rope_append_kv": [(1, 1, 1, 128, 1, 1), (37, 3, 1, 128, 5, 33), (700, 2, 99, 128, 8, 64)],
    "topk_gating": [
        (1, 2, 1), (70, 7, 7), (37, 100, 32), (70_000, 8, 2), (9, 1024, 32),
        (70, 64, 4), (33, 256, 8),
    ],
    "grouped_gemm": [
        (1, 1, 1, 1), (37, 5, 101, 53), (3, 40, 16, 64), (300, 2, 200, 72), (70_000, 3, 2, 8),
        (1, 1, 8, 8), (2100, 9, 264, 136), (1, 1, 16, 16), (37, 5, 272, 656), (300, 2, 80, 144),
    ],
    "moe": [
        (1, 1, 1, 1, 1), (1, 32, 8, 128, 96), (37, 5, 3, 101, 53), (9, 2, 5, 7, 200),
        (300, 3, 2, 200, 72), (70_000, 4, 1, 8, 2), (1, 1, 1, 8, 8), (700, 40, 2, 264, 136),
        (1, 1, 1, 16, 64), (3, 32, 9, 656, 192), (37, 5, 3, 101, 64), (300, 3, 2, 272, 128),
        (34_000, 5, 2, 16, 64),
    ],
    "cosine_topk": [
        (1, 1, 1, 1), (1, 8, 8, 8), (37, 523, 67, 32), (70, 1000, 136, 128), (9, 300, 1032, 10),
        (200, 50_000, 8, 5), (70_000, 3, 8, 2),
    ],
    "rope": [
        (1, 1, 1, 2, 1), (37, 5, 3, 67, 33), (70, 8, 2, 128, 48), (3, 4, 4, 80, 12),
        (9, 2, 1, 64, 32), (70_000, 1, 1, 16, 8),
    ],
    "qkv_gemm": [
        (1, 64, 64, 8), (3, 320, 64, 96), (16, 576, 192, 1056), (257, 512, 128, 1120),
        (2100, 4160, 64, 288),
    ],
    "fused_heads": [(1, 1, 1, 1, 64), (3, 37, 5, 3, 64), (16, 1, 32, 8, 64), (1, 70_000, 1, 1, 64)],
    "cached_heads": [
        (1, 1, 1, 1, 64, 1), (3, 37, 5, 3, 64, 37), (16, 1, 32, 8, 64, 101),
        (1, 700, 2, 1, 64, 999),
    ],
    # For any other operator, by the number of its sizes.
    2: [
        (1, 1), (1, 8), (37, 523), (70_000, 8), (35, 504), (9, 4096), (3, 12280), (2, 262144),
        (11, 15), (9, 17), (70, 4095), (3, 50257), (1, 4), (37, 100), (130, 12),
    ],
    1: [(1,), (8,), (523,), (4104,), (1_000_008,), (1_000_007,)],
}  # fmt: skip
SHAPES["gemm"] += [(1, 2, 256), (19, 70, 768), (3, 34, 96)]  # whole blocks of ggml's
SHAPES["gemm"] += [(1, 16, 256), (261, 560, 1280), (2100, 1136, 768)]  # that TMA can store too
SHAPES["qkv_gemm"] += [(19, 320, 64, 768), (1, 64, 64, 256), (257, 512, 128, 1280)]
SHAPES["gated_gemm"] = SHAPES["gemm"]
SHAPES["fused_gemm"] = [shape for shape in SHAPES["gemm"] if shape[0] < 1000]  # the same loops
SHAPES["fused_gemm"] += [(1, 64, 8), (19, 192, 1056), (261, 576, 424)]  # whole blocks
SHAPES["fused_gemm"] += [(19, 192, 768), (261, 576, 1280)]


def resized(workload, *sizes):
    return workload.resized(dict(zip(workload.shape, sizes, strict=True)))


def is_linear(candidate, workload):
    plain = workload.op == "gemm" and workload.sparsity == "dense"
    return plain and workload.dtype not in LOW_PRECISION and {*workload.options} <= {"bias"}


def check(kernel, workload, target):
    """Between guard bands, against the operator's reference."""
    data, kernel = Operands(workload, find_device(target), seed=0), kernel.at(workload)
    kernel(*data.arguments)
    data.check(get_operator(workload.op).tolerance(workload), kernel.scratch)
    return data


def raw(tensor):
    """A view that torch can copy."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


@for_samples()
def test_awkward_sizes(kernel, target, candidate, workload):
    op, device = get_operator(workload.op), find_device(target)
    valid = [
        w
        for shape in SHAPES.get(op.name) or SHAPES[len(op.size_names)]
        if not op.flaw(w := resized(workload, *shape))
    ]
    taken = [sized for sized in valid if candidate.serves(sized, workload, device)]
    is_choosy = candidate.template.name.startswith(("hopper", "ampere", "cuda.rows", *PANELS))
    assert len(taken) >= (3 if is_choosy else len(valid))
    for sized in (*taken, *op.compatible_workloads(taken[-2])):
        check(kernel, sized, target)


@pytest.mark.parametrize(
    ("dtype", "options", "sparsity"),
    [
        *((dtype, "", "dense") for dtype in ("bf16", "fp32", "fp8", "int8", "fp4")),
        ("fp8", "x_scale=block", "dense"),
        ("bf16", "", "2:4"),
        ("int8", "", "6:8"),
        pytest.param("bf16", "w_dtype=int4", "dense", marks=pytest.mark.gpu),
        pytest.param("bf16", "w_dtype=q4_k", "dense", marks=pytest.mark.gpu),
        pytest.param("fp8", "", "2:4", marks=pytest.mark.gpu),
        pytest.param("fp4", "", "4:6", marks=pytest.mark.gpu),
    ],
)
def test_configs_drawn_from_the_space(pool, target, dtype, options, sparsity):
    device, draw = find_device(target), random.Random(f"{dtype} {options}")
    given = parse_pairs([f"bias=1 {options}"], "")
    k = 768 if "q4_k" in options else 544
    workload = GEMM.workload((300, 520, k), dtype, given, sparsity)
    few_rows = resized(workload, 9, 520, k)
    built = [
        (candidate, pool.build(candidate, workload, device))
        for template in templates_of("gemm", ["tvm"])
        for configs in [template.configs(workload, device) or template.configs(few_rows, device)]
        for config in draw.sample(
            configs, min(len(configs), 10 if template.pipeline == "tirx" else 2)
        )
        for candidate in [Candidate(template, config)]
    ]
    assert built
    for candidate, library in built:
        kernel = Kernel(candidate, workload, device, library.result())
        for sized in (workload, resized(workload, 2500, 2696, k))[: 1 + (target == "cuda")]:
            check(kernel, sized, target)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_in_every_gpu_template(pool, format):
    """On a CPU, the samples and the public functions' tests cover the formats between them."""
    device, draw = find_device("cuda"), random.Random(format)
    for op in map(get_operator, ("quant_gemv", "dequantize")):
        workload = op.workload(sizes_for(op, (3, 130, 2304)), "bf16", {"w_dtype": format})
        for template in templates_of(op.name, ["tvm"]):
            configs = template.configs(workload, device)
            for config in draw.sample(configs, min(len(configs), 2)):
                candidate = Candidate(template, config)
                library = pool.build(candidate, workload, device).result()
                check(Kernel(candidate, workload, device, library), workload, "cuda")


@for_samples(is_linear)
def test_nan_and_infinity_stay_in_their_rows(kernel, target, candidate, workload):
    dtype = DTYPES[workload.dtype].torch
    x, *rest = operands(70, 72, 200, dtype, target, spec_of(workload).bias)
    x[3, 199], x[69, 0] = torch.nan, torch.inf
    y = torch.zeros(70, 72, dtype=dtype, device=target)
    kernel(x, *rest, y)
    assert y[3].isnan().all()
    assert torch.equal(y[69], rest[0][:, 0] * torch.inf)
    finite = [row for row in range(70) if row not in (3, 69)]
    assert_linear(y[finite], x[finite], *rest)


@for_samples(is_linear)
def test_sums_may_pass_the_largest_half(kernel, target, candidate, workload):
    dtype = DTYPES[workload.dtype].torch
    x = torch.full((2, 1024), 256.0, dtype=dtype, device=target)
    w = torch.ones(8, 1024, dtype=dtype, device=target)
    w[:, 640:] = -1  # the running sum reaches 163,840 and comes back to 65,536 - 32
    w[:, 0] = 0.875
    bias = [torch.zeros(8, dtype=dtype, device=target)] * spec_of(workload).bias
    y = torch.zeros(2, 8, dtype=dtype, device=target)
    kernel(x, w, *bias, y)
    assert torch.equal(y, torch.full_like(y, 65504))


@for_samples(
    lambda _, workload: (
        workload.op == "gemm"
        and workload.dtype in LOW_PRECISION
        and not {"prepacked", "residual"} & {*workload.options}
    )
)
def test_every_code_has_its_value(kernel, target, candidate, workload):
    """Each row of x holds one byte, so each result is one product, or two of fp4."""
    sized = resized(workload, 256, 256, 512)
    x, w, *others, y = Operands(sized, find_device(target), seed=0).arguments
    dense = torch.empty_like(x)
    for codes in (x, dense):
        raw(codes).zero_()[:, 77] = torch.arange(256)
        raw(codes)[values_of(codes).isnan().any(1)] = 0
    raw(w).copy_(sparsify(dense, sized.sparsity).data if spec_of(sized).sparse else raw(dense))
    for scale in others[spec_of(sized).bias :]:
        scale.fill_(2**-5)
    kernel.at(sized)(x, w, *others, y)
    (expected,) = GEMM.reference(sized, (x, w, *others))
    rounding = DTYPES[spec_of(sized).out_dtype].epsilon * 4
    compare("y", y, expected, Tolerance(rounding, min(rounding, 2**-16)))


@for_samples(lambda _, workload: workload.op == "gemm" and spec_of(workload).low_bit)
def test_every_low_bit_code_has_its_value(kernel, target, candidate, workload):
    """x picks each column of w, whose codes are random bytes."""
    sized, format = resized(workload, 384, 256, 384), spec_of(workload).low_bit
    x, w, *others, y = Operands(sized, find_device(target), seed=0).arguments
    x.copy_(torch.eye(384))
    codes = w[:, :, : format.scales_at].random_(-128, 128)
    if format.codes == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    kernel.at(sized)(x, w, *others, y)
    (expected,) = GEMM.reference(sized, (x, w, *others))
    is_exact = not others and spec_of(sized).activation == "none"
    compare("y", y, expected, Tolerance(0, 0) if is_exact else Tolerance(2**-7, 2**-16))


def expands_to_bf16(candidate, workload):
    is_plain = workload.op == "gemm" and {*workload.options} <= {"w_dtype", "group_size"}
    return is_plain and workload.dtype == "bf16" and spec_of(workload).expanded


@for_samples(expands_to_bf16)
def test_an_expanded_weight_takes_tiny_and_huge_x(kernel, target, candidate, workload):
    """A kernel that shrinks w, to read its codes as subnormals, must keep the sums' range."""
    (x, w, y), kernel = check(kernel, workload, target).arguments, kernel.at(workload)
    for power in (-40, 100):
        scaled = torch.empty_like(y)
        kernel(x * 2.0**power, w, scaled)
        assert torch.equal(scaled, y * 2.0**power)


@for_samples(lambda *sample: expands_to_bf16(*sample) and spec_of(sample[1]).low_bit)
@pytest.mark.parametrize("power", [-100, 100])
def test_a_low_bit_weight_takes_any_scale(kernel, target, candidate, workload, power):
    sized, format = resized(workload, 256, 256, 256), spec_of(workload).low_bit
    floats = torch.randn(256, 256, dtype=torch.bfloat16, device=target) * 2.0**power
    w = tuner.quantize(floats, format.codes, group_size=format.group_size)
    y = torch.empty_like(floats)
    kernel.at(sized)(torch.eye(256, dtype=y.dtype, device=target), w.data, y)
    assert y.any() and torch.equal(y, w.to_dense().T)


@for_samples(lambda _, workload: workload.op == "quantize_rows" and workload.shape["k"] % 8 == 0)
def test_every_half_is_quantised_as_torch_does(kernel, target, candidate, workload):
    """Neighbours share a row, so scales run from the least to the largest."""
    op, sized = get_operator(workload.op), resized(workload, 256, 256)
    arguments = Operands(sized, find_device(target), seed=0).arguments
    x, count = arguments[0], len(op.inputs(sized))
    patterns = torch.arange(2**16, device=target).short().view(256, 256)
    x.copy_(patterns.view(x.dtype if x.itemsize == 2 else torch.bfloat16).nan_to_num(0, 0, 0))
    kernel(*arguments)
    for got, expected in zip(
        arguments[count:], op.reference(sized, arguments[:count]), strict=True
    ):
        assert torch.equal(values_of(got), expected)


@for_samples(
    lambda _, workload: (
        workload.op.endswith(("attention", "moe")) or workload.op in ("gemm", "quant_gemv")
    )
)
def test_repeats_give_the_same_bits(kernel, target, candidate, workload):
    sized = resized(workload, *sizes_for(get_operator(workload.op), (40, 272, 2048)))
    (*inputs, first), kernel = check(kernel, sized, target).arguments, kernel.at(sized)
    results = [torch.zeros_like(first) for _ in range(8)]
    module = torch.get_device_module(target)
    module.synchronize()
    for y, stream in zip(results, [module.Stream(), module.Stream()] * 4, strict=True):
        with module.stream(stream):
            kernel(*inputs, y)
    module.synchronize()
    assert all(same_bits(y, first) for y in results)


def starts_early(candidate, workload):
    return getattr(candidate.config, "early_start", False)


@for_samples(starts_early)
def test_an_early_start_sees_what_the_last_kernel_wrote(kernel, target, candidate, workload):
    width = min({100, 509, 512} & {*workload.shape.values(), 512})
    sized = resized(workload, *sizes_for(get_operator(workload.op), (24, 272, width)))
    count = len(get_operator(sized.op).inputs(sized))
    arguments, kernel = check(kernel, sized, target).arguments, kernel.at(sized)
    expected = [raw(output).clone() for output in arguments[count:]]
    for tensor in filter(torch.is_tensor, arguments[:count]):
        with written_late(tensor):
            kernel(*arguments)
        assert all(map(same_bits, arguments[count:], expected))


@for_samples(lambda *sample: is_linear(*sample) and sample[0].template.pipeline == "tirx")
def test_each_call_waits_for_the_one_that_writes_its_operands(kernel, target, candidate, workload):
    """An early start overlaps calls: here each reads, as x, w or bias, what the last wrote."""
    dtype = DTYPES[workload.dtype].torch
    identity = torch.eye(512, dtype=dtype, device=target)
    start, a, b, zeros = torch.zeros(4, 512, 512, dtype=dtype, device=target)
    bias = [zeros[0]] * spec_of(workload).bias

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
