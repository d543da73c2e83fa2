"""The AMX template on any CPU: with its instructions emulated, and as machine code."""

import ctypes
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from tvm.script import tirx as T

from tests.helpers import GEMM
from tests.schedules.samples import samples
from tuner.measure.operands import Operands
from tuner.ops import get_operator
from tuner.schedules import TEMPLATES, device
from tuner.schedules.cpu.gemm.amx import kernel, space
from tuner.schedules.device import Device, cpu_device
from tuner.schedules.toolchain import build
from tuner.schedules.toolchain.loader import load_kernel

AMX = TEMPLATES["cpu.amx_gemm"]
XEON = Device("cpu", "Xeon", "x86_64+avx+avx2+fma+avx512f+avx512bw+avx512vl+amx_bf16+amx_int8", 2)
SAMPLES = [(c, w) for c, w in samples("cpu") if c.template.name.startswith(AMX.name)]


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("amx") / "amx.so", Path(__file__).with_name("amx.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


@pytest.mark.parametrize(("candidate", "workload"), SAMPLES, ids=str)
def test_emulated_kernels_match_the_reference(candidate, workload, emulator, monkeypatch, tmp_path):
    monkeypatch.setattr(
        kernel, "instruction", lambda *all: T.evaluate(T.call_extern("int32", *all))
    )
    template, here, op = candidate.template, cpu_device(2), get_operator(workload.op)
    tir = template.trace(candidate.config, workload, here)
    (library := tmp_path / "kernel.so").write_bytes(build.build_library(template, tir, here))
    run = load_kernel(library, "cpu")
    ragged = [] if "prepacked" in workload.options else [(1, 2, 4), (35, 34, 1100)]
    for sizes in [(1, 2, 64), (37, 70, 192), (149, 298, 1216), *ragged]:
        sized = workload.resized(dict(zip(workload.shape, sizes, strict=True)))
        assert candidate.serves(sized, workload, XEON)
        data = Operands(sized, here, seed=0)
        run(*data.arguments)
        data.check(op.tolerance(sized))


@pytest.mark.parametrize(("dtype", "instruction"), [("bf16", "tdpbf16ps"), ("int8", "tdpbssd")])
def test_the_instructions_are_amxs(dtype, instruction):
    workload = GEMM.workload((64, 64, 64), dtype)
    tir = AMX.trace(AMX.configs(workload, XEON)[0], workload, XEON)
    code = build.lower(AMX, tir, XEON).inspect_source("asm")
    assert all(word in code for word in (instruction, "ldtilecfg", "tilerelease"))
    assert not AMX.applies(workload.resized({"k": 47}), XEON)


def test_it_does_not_apply_where_linux_refuses_the_tile_state(monkeypatch, tmp_path):
    (info := tmp_path / "cpuinfo").write_text("model name: Xeon\nflags: avx512f amx_bf16 amx_tile")
    monkeypatch.setattr(device, "Path", lambda name: info)
    workload, found = GEMM.workload((64, 64, 64), "bf16"), {}
    for is_granted in (False, True):
        monkeypatch.setattr(device, "request_tile_state", lambda own=is_granted: own)
        found[is_granted] = cpu_device.__wrapped__(2)
        assert AMX.applies(workload, found[is_granted]) == is_granted
    assert found[False] == found[True] == replace(found[False], refused=())  # the same winners
    monkeypatch.setattr(space, "request_tile_state", lambda: False)
    with pytest.raises(RuntimeError, match="use AMX"):
        AMX.adapted(print, workload)


@pytest.mark.parametrize("shape", [(1, 1, 64), (16, 4096, 4096), (2048, 2048, 2048)])
def test_every_shape_has_configs_with_estimates(shape):
    workload = GEMM.workload(shape, "bf16")
    estimates = [
        AMX.features(c, workload, XEON)["estimate_us"] for c in AMX.configs(workload, XEON)
    ]
    assert estimates and min(estimates) > 0
