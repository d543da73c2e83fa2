"""Configs that between them take every branch of every generated template."""

from tests.helpers import GEMM
from tuner.candidates import Candidate
from tuner.schedules import TEMPLATES

# (template, dtype, bias, knobs in their declared order)
_SAMPLES = [
    ("cpu.gemm", "fp32", True, ("n", 6, 2, 4, 2, 128)),
    ("cpu.gemm", "fp16", False, ("m", 4, 3, 8, 1, 32)),
    ("cpu.gemm", "bf16", True, ("n", 1, 1, 1, 1, 32)),
    ("cpu.gemm", "bf16", True, ("m", 12, 1, 1, 4, 256)),
    ("cuda.gemm_simt", "fp32", True, (128, 128, 16, 8, 8)),
    ("cuda.gemm_simt", "fp32", False, (16, 32, 128, 1, 4)),
    ("cuda.gemm_wmma", "bf16", True, (128, 128, 32, 64, 32)),
    ("cuda.gemm_wmma", "fp16", False, (16, 16, 128, 16, 16)),
    ("cuda.gemm_wmma", "fp16", True, (32, 64, 16, 16, 16)),
    ("hopper.gemm", "bf16", True, (128, 256, 4, 2, 1, 8, False, True)),
    ("hopper.gemm", "fp16", True, (256, 192, 3, 1, 2, 4, False, False)),
    ("hopper.gemm", "fp16", False, (128, 112, 7, 2, 2, 16, True, True)),
    ("hopper.gemm", "bf16", True, (64, 16, 16, 1, 4, 1, False, True)),
    ("hopper.gemm", "bf16", True, (64, 96, 10, 1, 1, 4, True, False)),
    ("hopper.narrow_gemm", "bf16", True, (8, 64, 16, 1, True)),
    ("hopper.narrow_gemm", "fp16", True, (32, 128, 4, 3, True)),
    ("hopper.narrow_gemm", "bf16", False, (256, 128, 3, 2, False)),
]


def samples(target):
    """Pairs of a candidate and a workload to build it for."""
    return [
        (
            Candidate(TEMPLATES[name], TEMPLATES[name].config_type(*knobs)),
            GEMM.workload((512, 512, 512), dtype, {"bias": bias}),
        )
        for name, dtype, bias, knobs in _SAMPLES
        if target in TEMPLATES[name].targets
    ]
