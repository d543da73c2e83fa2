"""Every CUDA template compiles to machine code, which needs no GPU."""

import random
import re

import pytest
import tvm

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
    "hopper.quant_gemv": ("mma.sync.aligned", "cp.async"),
    "ampere.gemm": ("cp.async.cg", "ldmatrix", "mma.sync.aligned"),
    "ampere.lowbit_gemm": ("cp.async.cg", "ldmatrix", "mma.sync.aligned"),
    "ampere.sparse_gemm": ("cp.async.cg", "ldmatrix", "mma.sp"),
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


def is_for_a100(candidate, workload):
    return not candidate.template.name.startswith("hopper") and candidate.accepts(workload, A100)


@pytest.mark.parametrize(("candidate", "workload"), samples("cuda"), ids=str)
@pytest.mark.slow
def test_samples_compile_cleanly(candidate, workload, launched):
    device = A100 if is_for_a100(candidate, workload) else H100
    assert candidate.accepts(workload, device)
    cubin = compile_for(candidate, workload, device)
    assert max(launched, default=0) <= device.shared_bytes
    assert cubin.spilled_bytes == 0
    assert "Performance Loss" not in cubin.log  # wgmma serialised, or setmaxnreg ignored
    assert "wait is injected" not in cubin.log


@pytest.mark.parametrize("dtype", ["bf16", "fp32", "fp8", "int8", "fp4"])
@pytest.mark.slow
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


def card(arch):
    return Device("cuda", arch, arch, 100, ARCHS[arch].shared_bytes)


def portable_samples(arch):
    """For each template that applies there, its first sample of each type of operands."""
    device, found = card(arch), {}
    for candidate, workload in samples("cuda"):
        knobs = candidate.config.to_json()
        knobs |= {"early_start": False} if "early_start" in knobs and not device.has("pdl") else {}
        knobs |= {"cluster": 1} if "cluster" in knobs and not device.has("cluster") else {}
        own = Candidate(candidate.template, candidate.template.config_type(**knobs))
        if own.accepts(workload, device):
            kind = own.template, workload.dtype, *map(workload.options.get, ("w_dtype", "kv_dtype"))
            found.setdefault(kind, (own, workload))
    return [*found.values()]


OTHER_ARCHS = [arch for arch in ARCHS if arch != "sm_90"]
# These samples fill Hopper's registers, and take a few more there.
SPILLING = {
    "sm_80": {"cuda.rows.rms_norm_quantize"},
    "sm_120": {
        "cuda.rows.rms_norm_quantize",
        "hopper.quantize_rows",
        "hopper.quant_gemv",
        "hopper.layer_norm",
    },
}


@pytest.mark.parametrize("arch", OTHER_ARCHS)
def test_every_template_that_applies_to_an_architecture_has_a_sample_for_it(arch):
    applying = {c.template for c, w in samples("cuda") if c.template.applies(w, card(arch))}
    assert {candidate.template for candidate, _ in portable_samples(arch)} == applying
    names = {template.name.removeprefix("hopper.") for template in applying}
    assert names >= {"softmax", "add", "quantize_rows", "topk_gating", "gemv", "moe_gemv"}
    assert "gemm" not in names and names >= {"ampere.gemm", "ampere.sparse_gemm"}


@pytest.fixture
def launched(monkeypatch):
    """Gathers the dynamic shared memory of each launch that is compiled."""
    sizes, compile_module = [], tvm.compile

    @tvm.instrument.pass_instrument
    class Launches:
        def run_before_pass(self, module, info):
            if info.name == "tirx.MakePackedAPI":
                pattern = r'(\d+)\)?, launch_params=\[[^]]*"tirx.use_dyn_shared_memory"'
                sizes.extend(map(int, re.findall(pattern, module["main"].script())))

    def watched(*arguments, **options):
        tvm.transform.PassContext.current().override_instruments([Launches()])
        return compile_module(*arguments, **options)

    monkeypatch.setattr(tvm, "compile", watched)
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("arch", OTHER_ARCHS)
def test_samples_fit_the_other_architectures(arch, launched):
    """The oldest takes every type. The others take turns, with one type of each template."""
    by_template, spilled = {}, {}
    for sample in portable_samples(arch):
        if not (arch == "sm_80" and sample in samples("cuda") and is_for_a100(*sample)):  # as above
            by_template.setdefault(sample[0].template, []).append(sample)
    for template, own in by_template.items():
        for sample in own if arch == "sm_80" else [own[-OTHER_ARCHS.index(arch) % len(own)]]:
            launched.clear()
            if size := compile_for(*sample, card(arch)).spilled_bytes:
                spilled[template.name] = size
            assert max(launched, default=0) <= ARCHS[arch].shared_bytes, sample
    assert spilled.keys() <= SPILLING.get(arch, set())
    assert max(spilled.values(), default=0) < 600


def test_cosine_top_k_knows_its_shared_memory(launched):
    template = TEMPLATES["hopper.cosine_streaming"]
    workload = get_operator("cosine_topk").workload((512, 100_000, 128, 128), "bf16")
    widest = max(template.configs(workload, A100), key=lambda config: config.shared_bytes)
    compile_for(Candidate(template, widest), workload, A100)
    assert launched == [widest.shared_bytes]
    assert "shared memory" in template.flaw(widest, workload, card("sm_86"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
def test_no_config_asks_an_older_card_for_what_it_lacks(arch):
    for sample, workload in portable_samples(arch):
        for config in sample.template.configs(workload, card(arch)):
            assert not getattr(config, "early_start", False), sample
            assert getattr(config, "cluster", 1) == 1, sample
