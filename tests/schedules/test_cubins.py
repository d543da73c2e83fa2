"""Every CUDA template compiles to machine code, which needs no GPU."""

import random

import pytest

from tests.helpers import A100, GEMM, H100, script
from tests.schedules.samples import samples
from tuner.candidates import Candidate
from tuner.ops import get_operator
from tuner.schedules import TEMPLATES, templates_of
from tuner.schedules.arch import ARCHS
from tuner.schedules.device import Device
from tuner.schedules.toolchain import build, nvrtc
from tuner.schedules.toolchain.errors import CompileError

EXPECTED = {
    "hopper.gemm": ("wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier"),
    "hopper.swapped_gemm": ("wgmma.mma_async", "cp.async.bulk.tensor"),
    "hopper.narrow_gemm": ("wgmma.mma_async", "cp.async.bulk.tensor", "ld.shared"),
    "hopper.sparse_gemm": ("wgmma.mma_async.sp", "cp.async.bulk.shared"),
    "hopper.sparse_narrow_gemm": ("wgmma.mma_async.sp", "cp.async.bulk.shared"),
    "hopper.lowbit_gemm": ("wgmma.mma_async", "cp.async.bulk.tensor", "ld.shared"),
    "hopper.lowbit_narrow_gemm": ("wgmma.mma_async", "cp.async.bulk.tensor", "ld.shared"),
    **{
        f"hopper.attention_{form}": ("wgmma.mma_async", "cp.async.bulk.tensor.4d")
        for form in ("online", "full_row", "split_kv")
    },
    "hopper.gemv": ("mma.sync.aligned", "ld.global.L1::no_allocate"),
    "hopper.quant_gemv": ("mma.sync.aligned", "cp.async.bulk.shared"),
    "cuda.quant_gemv": ("dp4a",),
    "hopper.quantize_rows": ("ld.global.v4",),
    "cuda.quantize_rows": ("threadIdx.x",),
    "cuda.gemm_wmma": ("wmma::mma_sync", "__syncthreads"),
    "cuda.gemm_simt": ("__syncthreads",),
}


def compile_for(candidate, workload, device):
    tir = candidate.template.trace(candidate.config, workload, device)
    host = build.lower(candidate.template, tir, device)
    assert "AllocWorkspace" not in host.inspect_source()  # it would ignore torch's streams
    source = host.imports[0].inspect_source()
    cubin = nvrtc.compile_cubin(source, candidate.template.cuda_arch(device))
    assert cubin.code.startswith(b"\x7fELF")
    words = EXPECTED.get(candidate.template.name, ["threadIdx.x"])
    if "group_size" in workload.options and workload.shape["k"] % 8:  # read lane by lane
        words = ["threadIdx.x"]
    assert all(word in source for word in words)
    return cubin


def test_every_generated_template_has_samples():
    sampled = {candidate.template for t in ("cpu", "cuda") for candidate, _ in samples(t)}
    assert sampled == {t for t in TEMPLATES.values() if t.backend == "tvm"}


@pytest.mark.parametrize(("candidate", "workload"), samples("cuda"), ids=str)
def test_samples_compile_cleanly(candidate, workload):
    device = A100 if candidate.accepts(workload, A100) else H100
    assert candidate.accepts(workload, device)
    cubin = compile_for(candidate, workload, device)
    assert cubin.spilled_bytes == 0
    assert "Performance Loss" not in cubin.log  # wgmma serialised, or setmaxnreg ignored
    assert "wait is injected" not in cubin.log


@pytest.mark.parametrize("dtype", ["bf16", "fp32", "fp8", "int8", "fp4"])
def test_configs_drawn_from_the_space_compile(dtype):
    workload, draw = GEMM.workload((512, 4096, 4096), dtype), random.Random(0)
    for template in templates_of("gemm", ["tvm"]):
        configs = template.configs(workload, H100)
        for config in draw.sample(configs, min(len(configs), 3)):
            compile_for(Candidate(template, config), workload, H100)


def test_mlas_whole_width_fits_in_registers():
    template, op = TEMPLATES["hopper.paged_mla_split_kv"], get_operator("paged_attention")
    workload = op.workload((4, 4, 128, 1, 99, 999, 576), "bf16", {"v_dim": 512})
    config = max(template.configs(workload, H100), key=lambda config: config.tile_keys)
    cubin = compile_for(Candidate(template, config), workload, H100)
    assert (config.tile_keys, cubin.spilled_bytes) == (64, 0)
    assert "Performance Loss" not in cubin.log


def test_an_error_names_its_line():
    with pytest.raises(CompileError, match='identifier "missing" is undefined'):
        nvrtc.compile_cubin("__global__ void f() { missing(); }", "sm_80")


def test_pips_packages_are_enough():
    pytest.importorskip("nvidia")
    done = script(
        """
        from tuner.schedules.toolchain import nvrtc
        nvrtc.compile_cubin("__global__ void f(nv_bfloat16* x) { *x = 1; }", "sm_90a")
        print(*nvrtc.include_folders())
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "libnvrtc" in line})
        """,
        env={"PATH": "", "CUDA_PATH": "", "CUDA_HOME": "", "LD_LIBRARY_PATH": ""},
    )
    assert len(done.stdout.split()) > 2
    assert all("/nvidia/cu13/" in path for path in done.stdout.split())


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_templates_without_wgmma_compile_for_later_architectures(arch):
    device = Device("cuda", "Blackwell", arch, 148, ARCHS[arch].shared_bytes)
    taken = {c.template.name: (c, w) for c, w in samples("cuda") if c.accepts(w, device)}
    assert "hopper.softmax" in taken and "hopper.gemm" not in taken
    for name, sample in taken.items():
        if name.startswith("hopper"):
            compile_for(*sample, device)
