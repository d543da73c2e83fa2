"""The vendors' templates, and our fp8 accuracy beside cuBLASLt's."""

import itertools

import pytest
import torch

import tuner
from tests.helpers import GEMM, H100, assert_linear, cli_json, execute, operands
from tuner.candidates import Candidate
from tuner.measure import tasks
from tuner.measure.operands import Operands
from tuner.measure.results import Built
from tuner.ops import get_operator
from tuner.ops.core.parsing import parse_pairs
from tuner.ops.gemm.options import spec_of
from tuner.schedules import TEMPLATES, plain_template
from tuner.schedules.device import find_device
from tuner.schedules.knobs import Config
from tuner.schedules.vendor.pytorch import gemm as torch_gemm

CUBLASLT, CUSPARSELT = TEMPLATES["vendor.cublaslt"], TEMPLATES["vendor.cusparselt"]
ONEDNN, CPU = Candidate(TEMPLATES["vendor.onednn_gemm"], Config()), find_device("cpu")
needs_vnni = pytest.mark.skipif(not CPU.has("avx512_vnni"), reason="needs AVX-512 VNNI")
FUSED = [
    ("bf16", "bias=1 activation=relu"),
    ("fp16", "activation=gelu_tanh"),
    ("bf16", "out_dtype=fp32"),
    ("bf16", "bias=1 residual=1"),
    ("fp32", "bias=1"),
    ("fp32", "allow_tf32=1"),
    ("fp8", "bias=1"),
    ("fp8", "x_scale=tensor w_scale=tensor out_dtype=fp32"),
    ("fp8", "x_scale=tensor w_scale=tensor fast_accum=1"),
    ("fp8", "x_scale=block"),
    ("int8", "out_dtype=int32"),
]


def verify(candidates, workload, device):
    tasks.prepare(workload, device, seed=0)
    for candidate in candidates:
        tasks.verify(Built(candidate, None))


@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        *(("gemm", *pair) for pair in FUSED),
        ("gemm", "int8", "x_scale=tensor activation=gelu"),
        ("gemm", "fp4", "bias=1"),
        ("gemm", "fp8", "activation=swiglu residual=1"),
        ("gemm", "fp16 2:4", "bias=1 activation=swiglu"),
        ("gemm", "bf16 2:4", "bias=1"),
        ("gemm", "fp8 4:6", "lifted=1"),
        ("gemm", "fp8 6:8", "x_scale=block"),
        ("quantize_rows", "fp16", "out_dtype=fp4 lift=2_inf"),
        ("quantize_rows", "bf16", "group_size=64 out_dtype=fp4"),
        ("quantize_rows", "fp32", "scale=row"),
    ],
)
def test_torch_computes_every_workload(target, op, dtype, options):
    operator, torch_config = get_operator(op), Candidate(plain_template(op), Config())
    shape = (64, 256, 512)[: len(operator.size_names)]
    dtype, *sparsity = dtype.split()
    workload = operator.workload(shape, dtype, parse_pairs([options], "option"), *sparsity)
    for sized in (workload, *operator.test_shapes(workload)):
        verify([torch_config], sized, find_device(target))


@needs_vnni
@pytest.mark.parametrize("options", ["out_dtype=int32", "bias=1 x_scale=tensor activation=gelu"])
def test_onednn_is_right_at_awkward_sizes(options):
    for shape in itertools.product((1, 37), (1, 2, 130), (1, 2, 523)):
        workload = GEMM.workload(shape, "int8", parse_pairs([options], "option"))
        assert ONEDNN.accepts(workload, CPU) == (shape[2] > 1)
        verify([ONEDNN] * (shape[2] > 1), workload, CPU)


@needs_vnni
def test_onednn_serves_exact_sums(run_json, monkeypatch):
    flags = ("--shape", "2x32x4096", "--dtype", "int8", "--option", "out_dtype=int32")
    (row,) = run_json("search", "--target", "cpu", "-op", "gemm", *flags, "--backend", "onednn")
    assert row["backend"] == "onednn"
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    x, w = (torch.randint(2, (rows, 4096)).mul(255).sub(128).char() for rows in (4, 32))
    for given in (x, x.view(2, 2, -1), x[::2], x[0, :, None].T):
        expected = given.long() @ w.long().T
        assert torch.equal(tuner.gemm(given, w, out_dtype=torch.int32).long(), expected)


def test_cublaslt_has_no_configs_for_a_gpu_that_is_not_here():
    workload = GEMM.workload((64, 256, 512), "bf16")
    assert CUBLASLT.configs(workload, find_device("cpu")) == []
    assert CUBLASLT.configs(workload, type(H100)("cuda", "another", "sm_90", 1)) == []


@pytest.mark.parametrize("value", [-1, 2**32, True, "1"])
def test_stored_algorithms_are_checked(value):
    stored = CUBLASLT.config_type(*[1] * 9).to_json()
    assert CUBLASLT.config_type.from_json(stored).tile == 1
    with pytest.raises(ValueError, match="knob tile is"):
        CUBLASLT.config_type.from_json(stored | {"tile": value})


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "options"), FUSED)
def test_every_cublaslt_algorithm_is_right(dtype, options):
    device = find_device("cuda")
    workload = GEMM.workload((64, 512, 4096), dtype, parse_pairs([options], "option"))
    candidates = [Candidate(CUBLASLT, config) for config in CUBLASLT.configs(workload, device)]
    assert candidates
    for sized in (workload, *GEMM.test_shapes(workload)):
        verify([c for c in candidates if c.serves(sized, workload, device)], sized, device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sparsity", "options"),
    [
        ("bf16", "2:4", ""),
        ("fp16", "6:8", "bias=1 activation=gelu"),
        ("fp8", "2:4", "x_scale=none w_scale=none"),
        ("fp8", "4:6", "bias=1 fast_accum=1"),
        ("int8", "2:4", "out_dtype=int32"),
        ("int8", "6:8", "x_scale=none w_scale=none"),
        ("fp4", "2_inf", "lifted=1"),
    ],
)
def test_every_cusparselt_algorithm_is_right(dtype, sparsity, options):
    device = find_device("cuda")
    workload = GEMM.workload((64, 512, 4096), dtype, parse_pairs([options], "option"), sparsity)
    candidates = [Candidate(CUSPARSELT, config) for config in CUSPARSELT.configs(workload, device)]
    assert (
        len({c.config.algorithm for c in candidates})
        > 1
        < len({c.config.splits for c in candidates})
    )
    for sized in (workload, *GEMM.test_shapes(workload)):
        verify([c for c in candidates if c.serves(sized, workload, device)], sized, device)


@pytest.mark.gpu
def test_cusparselts_fp8_is_timed_but_serves_only_fast_accum(monkeypatch):
    asked = ("-op", "gemm", "--shape", "64x512x512", "--dtype", "fp8", "--sparsity", "2:4")
    (row,) = cli_json("search", *asked, "--backend", "cusparselt,torch", "--trials", 3)
    assert row["backend"] == "torch"
    monkeypatch.setenv("TUNER_BACKENDS", "cusparselt")
    with pytest.warns(tuner.MissWarning):
        tuner.load("gemm", (64, 512, 512), "fp8", sparsity="2:4")


@pytest.mark.gpu
def test_cublaslt_is_searched_listed_and_dispatched(monkeypatch):
    (row,) = cli_json("search", "-op", "gemm", "--shape", "16x512x8192", "--backend", "cublaslt")
    assert (row["backend"], row["generated_us"], row["trials"] > 1) == ("cublaslt", None, True)
    assert [trial["scratch_bytes"] >= 0 for trial in cli_json("db", "show")] == [True] * 3
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    x, w = operands(20, 512, 8192, torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    assert_linear(tuner.gemm(x, w), x, w)
    with torch.cuda.graph(graph):
        y = tuner.gemm(x, w)
    x.normal_()
    graph.replay()
    assert_linear(y, x, w)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [8, 1024])
def test_fp8_sums_are_as_accurate_as_cublaslts(m, monkeypatch):
    options = {"x_scale": "tensor", "w_scale": "tensor", "out_dtype": "fp32"}
    workload = GEMM.workload((m, 2048, 8192), "fp8", options)
    x, w, x_scale, w_scale, _ = Operands(workload, find_device("cuda"), seed=0).arguments
    (expected,) = GEMM.reference(workload, (x, w, x_scale, w_scale))
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    with tuner.autotune(trials=2, backends=["tvm"]):
        ours = tuner.gemm(x, w, x_scale=x_scale, w_scale=w_scale, out_dtype=torch.float32)
    theirs = torch._scaled_mm(x, w.T, x_scale, w_scale, out_dtype=torch.float32)
    assert (ours - expected).norm() <= 1.05 * (theirs - expected).norm()


def test_libraries_that_plan_each_shape_serve_only_the_one_that_they_won_at():
    tuned = get_operator("attention").workload((1, 32, 8, 1, 4096, 128), "bf16")
    for name, takes_others in (("cudnn", False), ("torch", False), ("flash", True)):
        candidate = Candidate(TEMPLATES[f"vendor.{name}_attention"], Config())
        assert candidate.serves(tuned, tuned, H100)
        assert candidate.serves(tuned.resized({"keys": 4097}), tuned, H100) == takes_others


def test_cudnn_never_decodes_on_blackwell():
    cudnn, card = TEMPLATES["vendor.cudnn_attention"], type(H100)("cuda", "B200", "sm_100", 148)
    decoding = get_operator("attention").workload((1, 32, 4, 1, 4096, 128), "bf16")
    assert not cudnn.applies(decoding, card)
    assert cudnn.applies(decoding.resized({"queries": 4096}), card)


@pytest.mark.gpu
def test_a_loaded_cudnn_winner_leaves_other_lengths_to_the_next_finalist(db, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    q, k = (torch.randn(1, 4, n, 64, device="cuda").bfloat16() for n in (1, 300))
    with tuner.autotune(backends=["cudnn", "flash"]):
        tuner.attention(q, k[:, :, :256], k[:, :, :256])
    cudnn = "SELECT id FROM trials WHERE backend = 'cudnn'"
    execute(db, f"UPDATE standings SET rank = -1 WHERE trial IN ({cudnn})")
    kernel = tuner.load("attention", (1, 4, 4, 1, 256, 64), "bf16")
    assert kernel.backend == "cudnn"
    for call, keys in itertools.product((kernel, tuner.attention), (255, 300)):
        cache = k[:, :, :keys]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out = call(q, cache, cache)
        assert not any("cudnn" in event.name for event in profile.events())
        expected = (q.float() @ cache.float().mT / 8).softmax(-1) @ cache.float()
        torch.testing.assert_close(out.float(), expected, rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_a_miss_decodes_without_cudnn_where_that_errs(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    monkeypatch.setattr("tuner.schedules.vendor.pytorch.attention._cudnn_errs", lambda *_: True)
    q, k = (torch.randn(2, h, n, 64, device="cuda").bfloat16() for h, n in ((4, 1), (2, 77)))
    wide = k.float().repeat_interleave(2, 1)
    expected = (q.float() @ wide.mT / 8).softmax(-1) @ wide
    torch.testing.assert_close(tuner.attention(q, k, k).float(), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("has_grad", [False, True])
def test_torch_fuses_a_layers_scales_unless_a_gradient_is_recorded(monkeypatch, has_grad):
    """A layer's bias always requires one. Unfused, torch is far slower than was timed."""
    monkeypatch.setattr(torch_gemm, "_suits_tensor_cores", lambda *_: True)
    workload = GEMM.workload((16, 32, 64), "fp8", {"bias": True})
    x, w, bias, *scales, _ = Operands(workload, CPU, seed=0).arguments
    given = x, w, torch.nn.Parameter(bias), *scales
    with torch.set_grad_enabled(has_grad):
        assert torch_gemm._fuses_scales(spec_of(workload), *given) != has_grad
