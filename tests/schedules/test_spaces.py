import math
from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

from tests.helpers import A100, GEMM, H100, script
from tuner.candidates import Candidate
from tuner.ops import OPERATORS, get_operator
from tuner.ops.core.dtypes import LOW_PRECISION
from tuner.schedules import TEMPLATES, parse_backends, templates_of
from tuner.schedules.cpu.gemm.blocked.config import GemmConfig
from tuner.schedules.device import Device
from tuner.schedules.generic.costs import work_of
from tuner.schedules.toolchain import build
from tuner.search.space import candidates_of

AVX2 = Device("cpu", "older x86", "x86_64+sse4_2+avx+avx2+fma+f16c", 4)
SSE = Device("cpu", "old x86", "x86_64+sse4_2", 4)
VNNI = replace(AVX2, arch=f"{AVX2.arch}+avx512f+avx512bw+avx512vl+avx512_vnni+avx512_bf16")
ARM = Device("cpu", "Neoverse", "aarch64+asimd", 64)
ADA = Device("cuda", "NVIDIA L4", "sm_89", 58, 99 << 10)
HOPPER = TEMPLATES["hopper.gemm"]
ROWS = {
    "hopper.narrow_gemm": range(513), "hopper.swapped_gemm": range(65, 1025),
    "hopper.gemv": range(17), "cpu.gemv": range(17),
}  # fmt: skip
sizes = st.integers(1, 40) | st.integers(1, 5000).map(lambda n: n * 8) | st.integers(1, 10**6)


@given(
    sizes, sizes, sizes, st.sampled_from(GEMM.dtypes), st.sampled_from([H100, A100, ADA, AVX2, ARM])
)
def test_every_template_that_applies_has_configs_with_finite_features(m, n, k, dtype, device):
    workload = GEMM.workload((m, n, min(2 * k, 2**16) if dtype in LOW_PRECISION else k), dtype)
    templates = [t for t in templates_of("gemm", ["tvm"]) if t.applies(workload, device)]
    assert templates
    for template in templates:
        configs = template.configs(workload, device)
        assert configs or m not in ROWS[template.name]
        for config in configs[:: max(len(configs) // 20, 1)]:
            features = template.features(config, workload, device)
            assert all(map(math.isfinite, features.values()))
            assert features["estimate_us"] > 0


@pytest.mark.parametrize(
    ("shape", "dtype", "device", "applies"),
    [
        ((1, 8, 8), "fp16", H100, True),
        ((64, 64, 68), "bf16", H100, False),
        ((64, 68, 64), "bf16", H100, False),
        ((64, 72, 80), "fp8", H100, True),
        ((64, 72, 72), "int8", H100, False),
        ((64, 72, 80), "fp4", H100, False),
        ((64, 64, 64), "fp32", H100, False),
        ((64, 64, 64), "bf16", A100, False),
        ((2**31, 64, 64), "bf16", H100, False),
    ],
)
def test_what_tma_takes(shape, dtype, device, applies):
    assert HOPPER.applies(GEMM.workload(shape, dtype), device) == applies


@pytest.mark.parametrize(
    ("k", "device", "names"),
    [
        (64, H100, {"hopper.gemm", "hopper.narrow_gemm", "hopper.gemv"}),
        (65, H100, {"cuda.gemm_wmma"}),
        (64, A100, {"hopper.gemv", "ampere.gemm"}),
        (65, A100, {"cuda.gemm_wmma"}),
    ],
)
def test_portable_templates_are_a_last_resort(k, device, names):
    found = candidates_of(templates_of("gemm", ["tvm"]), GEMM.workload((8, 64, k), "fp16"), device)
    assert {candidate.template.name for candidate in found} == names


@pytest.mark.parametrize("device", [H100, A100, AVX2, ARM], ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 8, 1), (1200, 1024, 128, 10), (10**4, 10**6, 128, 128)])
def test_both_cosine_algorithms_compete_in_bounded_memory(shape, device):
    workload = get_operator("cosine_topk").workload(shape, "fp32")
    found = candidates_of(templates_of("cosine_topk", ["tvm"]), workload, device)
    assert {candidate.template.stores_scores for candidate in found} == {False, True}
    assert max(candidate.scratch_bytes(workload, device) for candidate in found) < 2**31
    assert all(c.template.features(c.config, workload, device)["estimate_us"] > 0 for c in found)


@pytest.mark.parametrize("name", [name for name, op in OPERATORS.items() if "cuda" in op.defaults])
def test_templates_that_compete_all_have_an_estimate_or_none_has(name):
    """One without is predicted to take a microsecond, and would draw the first trials."""
    defaults = OPERATORS[name].defaults["cuda"]
    workload = OPERATORS[name].workload(defaults.shapes[-1], defaults.dtype)
    found = {c.template: c for c in candidates_of(templates_of(name, ["tvm"]), workload, H100)}
    features = [template.features(c.config, workload, H100) for template, c in found.items()]
    assert len({"estimate_us" in own for own in features}) == 1


def test_one_binary_serves_every_size_but_not_every_type_or_card():
    workload = GEMM.workload((512, 4096, 4096), "bf16")
    candidate = Candidate(HOPPER, HOPPER.configs(workload, H100)[0])
    name = candidate.kernel_name(workload, H100)
    assert candidate.kernel_name(GEMM.workload((1, 8, 16), "bf16"), H100) == name
    others = [
        (replace(workload, dtype="fp16"), H100),
        (GEMM.workload((512, 4096, 4096), "bf16", {"bias": True}), H100),
        (workload, replace(H100, units=114)),
    ]
    assert len({name, *(candidate.kernel_name(*other) for other in others)}) == 4


def assembly_of(template, config, workload, device):
    tir = template.trace(config, workload, device)
    return build.lower(template, tir, device).inspect_source("asm")


def test_an_avx2_cpu_gets_no_wider_vectors():
    config = GemmConfig("n", 6, 2, 4, 2, 128)
    workload = GEMM.workload((64, 64, 64), "fp16")
    assembly = assembly_of(TEMPLATES["cpu.gemm"], config, workload, AVX2)
    assert "vfmadd" in assembly
    assert "ymm" in assembly
    assert "zmm" not in assembly


@pytest.mark.parametrize(
    ("device", "dot", "instruction"),
    [(VNNI, "vnni", "vpdpbusd"), (AVX2, "avx2", "vpmaddubsw"), (SSE, "generic", "xmm")],
)
def test_the_cpus_features_choose_the_integer_dot(device, dot, instruction):
    template = TEMPLATES["cpu.quant_gemv"]
    workload = get_operator("quant_gemv").workload((1, 64, 512), "fp32", {"w_dtype": "q4_0"})
    configs = template.configs(workload, device)
    assert {config.dot for config in configs} == {dot}
    assert instruction in assembly_of(template, configs[0], workload, device)


@pytest.mark.parametrize(("dtype", "instruction"), [("int8", "vpdpbusd"), ("bf16", "vdpbf16ps")])
def test_low_precision_words_are_multiplied_as_they_are(dtype, instruction):
    template, workload = TEMPLATES["cpu.panel_gemm"], GEMM.workload((64, 64, 64), dtype)
    config = template.configs(workload, VNNI)[0]
    assert instruction in assembly_of(template, config, workload, VNNI)
    assert not template.applies(workload, AVX2)


@pytest.mark.parametrize(
    "change",
    [{"rows": 5}, {"rows": True}, {"rows": 1.0}, {"rows": "1"}, {"rows": [1]}, {"extra": 1},
     {"vector_axis": "__import__('os')"}],
)  # fmt: skip
def test_stored_configs_are_checked_against_the_knobs(change):
    config = GemmConfig("n", 1, 2, 4, 2, 128)
    assert GemmConfig.from_json(config.to_json()) == config
    with pytest.raises(ValueError, match=next(iter(change))):
        GemmConfig.from_json(config.to_json() | change)


def test_neighbours_differ_by_one_step():
    near = GemmConfig("n", 1, 2, 64, 1, 32).neighbours()
    assert {tuple(config.to_json().values()) for config in near} == {
        ("m", 1, 2, 64, 1, 32), ("n", 2, 2, 64, 1, 32), ("n", 1, 1, 64, 1, 32),
        ("n", 1, 3, 64, 1, 32), ("n", 1, 2, 32, 1, 32), ("n", 1, 2, 64, 2, 32),
        ("n", 1, 2, 64, 1, 128),
    }  # fmt: skip


def test_spaces_need_neither_torch_nor_tvm():
    done = script(
        """
        import sys
        from tuner.ops import get_operator
        from tuner.schedules import templates_of
        from tuner.schedules.device import Device
        workload = get_operator("gemm").workload("64x64x64", "bf16")
        device = Device("cuda", "H100", "sm_90", 132, 227 << 10)
        assert sum(len(t.configs(workload, device)) for t in templates_of("gemm", ["tvm"])) > 50
        print({"torch", "tvm", "numpy", "xgboost"} & sys.modules.keys())
        """
    )
    assert done.stdout.strip() == "set()"


def test_backends_as_typed():
    assert parse_backends(["TVM, torch", "tvm"], "--backend") == {"tvm", "torch"}
    assert parse_backends("all", "--backend") is parse_backends("", "--backend") is None
    with pytest.raises(ValueError, match="--backend names the unknown backend 'triton'"):
        parse_backends("triton", "--backend")


@pytest.mark.parametrize("name", ["cuda.rows.rms_norm_quantize", "cuda.rows.swiglu_quantize"])
@pytest.mark.parametrize("lift", ["none", "4:6", "6:8"])
def test_a_row_in_registers_covers_its_widest_pass(name, lift):
    """A built-in states its widths itself, so they are checked against its declaration's."""
    template = TEMPLATES[name]
    workload = template.operator.workload((1, 3584), "bf16", {"lift": lift})
    (kernel,) = template.fusion(workload).kernels
    layouts = [template.layout(config, workload) for config in template.configs(workload, H100)]
    least = min(layout.span for layout in layouts if layout.reads == "resident")
    assert least >= work_of(kernel, workload.shape).width >= 3584
