"""`tuner.gemm` on generated kernels: the `tuned` fixture makes any other route raise."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import bfloat16, float16, float32

import tuner
from tests.conftest import TUNED
from tests.helpers import assert_linear, operands, script
from tuner.measure.memory import host_bytes_free
from tuner.ops.core.dtypes import DTYPES

pytestmark = pytest.mark.usefixtures("tuned")
on_gpu = pytest.mark.parametrize("target", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.mark.parametrize(("shape", "dtype", "bias"), TUNED)
def test_tuned_workloads(target, shape, dtype, bias):
    inputs = operands(*shape, DTYPES[dtype].torch, target, bias)
    assert_linear(tuner.gemm(*inputs), *inputs)


@pytest.mark.parametrize("shape", [(32, 128, 256), (127, 128, 256), (50, 256, 128), (33, 72, 504)])
def test_sizes_within_twice_of_a_record(target, shape):
    inputs = operands(*shape, float16, target, bias=True)
    assert_linear(tuner.gemm(*inputs), *inputs)


def test_leading_dimensions(target):
    x, w = operands(64, 128, 256, bfloat16, target)
    for shape in ((4, 16, 256), (2, 1, 32, 256)):
        assert_linear(tuner.gemm(x.view(shape), w), x.view(shape), w)


@pytest.mark.parametrize(
    ("x_shape", "n"), [((0, 256), 128), ((3, 0, 256), 128), ((64, 256), 0), ((64, 0), 128)]
)
def test_empty_sizes_need_no_record(target, x_shape, n):
    x, w = torch.ones(x_shape, device=target), torch.ones(n, x_shape[-1], device=target)
    bias = torch.arange(n, device=target).float()
    assert torch.equal(tuner.gemm(x, w, bias), bias.expand(*x_shape[:-1], n))


LAYOUTS = {
    "first columns": lambda t: torch.cat([t, t, t], -1)[..., : t.shape[-1]],
    "odd row stride": lambda t: torch.cat([t, t[..., :3]], -1)[..., : t.shape[-1]],
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("which", range(3), ids=["x", "w", "bias"])
def test_any_layout_gives_the_contiguous_result(target, layout, which):
    inputs = operands(64, 128, 256, float16, target, bias=True)
    inputs[which] = LAYOUTS[layout](inputs[which])
    expected = tuner.gemm(*(t.clone(memory_format=torch.contiguous_format) for t in inputs))
    y = tuner.gemm(*inputs)
    assert y.is_contiguous()
    assert torch.equal(y, expected)
    assert_linear(y, *inputs)


def test_transposed_leading_dimensions(target):
    x, w = operands(64, 128, 256, bfloat16, target)
    x = x.view(4, 16, 256).transpose(0, 1)
    assert_linear(tuner.gemm(x, w), x, w)


@pytest.mark.parametrize("layout", [None, *(name for name in LAYOUTS if name != "expanded")])
@pytest.mark.parametrize("rows", [(64,), (4, 16)])
def test_out(target, layout, rows):
    x, w = operands(64, 128, 256, bfloat16, target)
    x, out = x.view(*rows, 256), torch.zeros(*rows, 128, dtype=bfloat16, device=target)
    out = LAYOUTS[layout](out) if layout else out
    assert tuner.gemm(x, w, out=out) is out
    assert_linear(out, x, w)


def test_out_may_be_an_input(target):
    x, w = operands(128, 256, 256, bfloat16, target)
    expected = tuner.gemm(x, w, out=torch.empty_like(x))
    assert torch.equal(tuner.gemm(x, w, out=x), expected)


def test_parameters_without_gradients(target):
    layer = torch.nn.Linear(256, 128, dtype=float16, device=target)
    x = operands(64, 128, 256, float16, target)[0]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = tuner.gemm(x, layer.weight, layer.bias)
            assert not y.requires_grad
            assert_linear(y, x, layer.weight, layer.bias)


def test_a_gradient_comes_from_torch(target):
    x, w = operands(64, 128, 256, float32, target)
    with torch.no_grad():
        tuner.gemm(x, w.requires_grad_())
    tuner.gemm(x, w).sum().backward()
    torch.testing.assert_close(w.grad, x.sum(0).expand(128, 256))


def test_threads_get_the_same_bits(target):
    inputs = operands(64, 128, 256, bfloat16, target)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: tuner.gemm(*inputs), range(32)))
    assert_linear(results[0], *inputs)
    assert all(torch.equal(y, results[0]) for y in results)


def test_a_fresh_process_loads_without_compiling(target):
    done = script(
        f"""
        import sys, torch, tuner
        x = torch.ones(64, 256, dtype=torch.bfloat16, device={target!r})
        print(tuner.gemm(x, x.repeat(2, 1)).unique().item())
        print([name for name in ("tvm", "xgboost", "cuda.bindings.nvrtc") if name in sys.modules
               and not (name.startswith("cuda") and torch.version.cuda)])
        print("libtvm_compiler" in open("/proc/self/maps").read())
        """,
        env={"CC": "no-such-compiler"},
    )
    assert done.stdout.split() == ["256.0", "[]", "False"]
    assert done.stderr == ""


@pytest.mark.parametrize(("dtype", "bias"), [("bf16", False), ("fp16", True)])
@pytest.mark.slow
def test_over_2_to_the_31_elements(target, dtype, bias):
    rows = 2**31 // 256 + 70_000
    if target == "cpu" and (bias or host_bytes_free() < 10 << 30):
        pytest.skip("needs 7 GB of memory, and on a CPU once is enough")
    kernel = tuner.load("gemm", (64, 128, 256), dtype, device=target, bias=bias)
    tail, *rest = operands(300, 128, 256, DTYPES[dtype].torch, target, bias)
    x = torch.zeros(rows, 256, dtype=tail.dtype, device=target)
    x[-300:] = tail
    y = kernel(x, *rest)
    assert_linear(y[-300:], tail, *rest)
    assert_linear(y[:300], x[:300], *rest)


@on_gpu
@pytest.mark.parametrize(("shape", "dtype", "bias"), TUNED)
def test_a_graph_sees_new_inputs(target, shape, dtype, bias):
    inputs = operands(*shape, DTYPES[dtype].torch, target, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the kernel's first call, so it is loaded under capture
        y = tuner.gemm(*inputs)
    for _ in range(2):
        inputs[0].normal_()
        graph.replay()
        assert_linear(y, *inputs)


@on_gpu
def test_a_call_follows_the_current_stream(target):
    x, w = operands(64, 128, 256, bfloat16, target)
    expected, results = tuner.gemm(x, w), []
    torch.cuda.synchronize()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            late = torch.zeros_like(x)
            torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read the zeros
            results.append(tuner.gemm(late.copy_(x), w))
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected) for y in results)


@on_gpu
def test_mixed_devices(target):
    x, w = operands(64, 128, 256, bfloat16, target)
    with pytest.raises(ValueError, match="w is on cpu; it must be with x, on cuda:0"):
        tuner.gemm(x, w.cpu())


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current(target):
    inputs = operands(64, 128, 256, bfloat16, "cuda:1")
    assert_linear(tuner.gemm(*inputs), *inputs)
    assert torch.cuda.current_device() == 0
