"""Compile a config with TVM. Only compile workers and tests import this module."""

import tempfile
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.target import Target
from tvm.tirx import PrimFunc
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

from tuner.schedules.device import Device
from tuner.schedules.template import GeneratedTemplate
from tuner.schedules.toolchain import linker, nvrtc, stack, tracing
from tuner.schedules.toolchain.errors import ToolchainError

# The features that code generation may use, where LLVM's name differs from Linux's.
_LLVM_FEATURES = {
    "sse4_2": "sse4.2", "avx_vnni": "avxvnni", "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16", "avx512_fp16": "avx512fp16",
    "amx_bf16": "amx-bf16", "amx_int8": "amx-int8",
}  # fmt: skip
# No kernel has TVM's fp8 types, and before sm_89 these passes fail on a computed address.
_DISABLED = ["tirx.FP8ComputeLegalize", "tirx.FP8StorageLegalize"]


@tvm_ffi.register_global_func("tvm_callback_cuda_compile", override=True)
def _compile_cuda(source: str) -> bytes:
    return nvrtc.compile_cubin(source, str(Target.current().attrs["arch"])).code


tracing.speed_up()
PIPELINE_MAP["stack"] = stack.pipeline


def cpu_target(device: Device) -> Target:
    """Target exactly the device's features, so that a kernel runs on every such CPU."""
    machine, *features = device.arch.split("+")
    host = Target.from_device("cpu")
    if machine != "x86_64":
        return host
    attributes = [f"+{_LLVM_FEATURES.get(feature, feature)}" for feature in features]
    triple = host.attrs["mtriple"]
    return Target({"kind": "llvm", "mtriple": triple, "mcpu": "x86-64", "mattr": attributes})


def lower(template: GeneratedTemplate[Any], tir: PrimFunc, device: Device) -> Any:
    """Compile to a TVM module. Without a CUDA driver, its device part holds only source."""
    if device.target == "cuda":
        target = Target({"kind": "cuda", "arch": template.cuda_arch(device)})
    else:
        target = cpu_target(device)
    module, config = tvm.IRModule({"main": tir}), dict(template.pass_config)
    # The CUDA callback reads the architecture from the current target.
    with target, tvm.transform.PassContext(config=config, disabled_pass=_DISABLED):
        return tvm.compile(module, target=target, tir_pipeline=template.pipeline).mod


def build_library(template: GeneratedTemplate[Any], tir: PrimFunc, device: Device) -> bytes:
    """A shared library that `loader.load_kernel` runs without TVM."""
    if device.target == "cuda" and not tvm_ffi.get_global_func("ffi.Module.create.cuda", True):
        raise ToolchainError("TVM's CUDA runtime did not load; run `tuner doctor`")
    return linked(lower(template, tir, device))


def linked(module: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tuner-") as folder:
        library = Path(folder, "kernel.so")
        module.export_library(library, fcompile=linker.link, workspace_dir=folder)
        return library.read_bytes()
