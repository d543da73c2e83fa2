"""CUDA source to a cubin, with NVRTC and headers from pip's packages or from a toolkit.

TVM's own wrapper looks only for a toolkit, and forces fast math, which flushes fp32 denormals.
"""

import os
import re
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tuner.schedules.toolchain.errors import CompileError, ToolchainError

CUDA_FIX = 'install the cuda extra (pip install ".[cuda]" in the checkout), or set CUDA_PATH'
_HEADERS = ("cuda_bf16.h", "crt/mma.h", "cuda/std/cstdint")

# Parsing headers is two thirds of a compilation. With the same ones first in every source, a
# process precompiles them once. NVRTC cannot include cuda.h, which declares CUtensorMap.
_PRELUDE = """
#include <cuda/std/cstdint>
#include <cuda/std/type_traits>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>
#pragma nv_hdrstop
struct alignas(64) CUtensorMap { unsigned long long opaque[16]; };
"""


@dataclass(frozen=True)
class Cubin:
    """Machine code, with ptxas's report on it."""

    code: bytes
    log: str

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))


def library() -> Any:
    """The NVRTC bindings, with the library loaded."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(f"NVRTC was not found; {CUDA_FIX}") from error
    return nvrtc


@cache
def include_folders() -> tuple[Path, ...]:
    """The first installation with every header: mixing the headers of two breaks their macros."""
    roots = [
        *(Path(folder) / "nvidia/cu13" for folder in sys.path if folder),
        *(Path(os.environ[name]) for name in ("CUDA_PATH", "CUDA_HOME") if os.environ.get(name)),
        Path("/usr/local/cuda"),
    ]
    for root in roots:
        folders = (root / "include", root / "include/cccl")
        if all(any((folder / header).is_file() for folder in folders) for header in _HEADERS):
            return folders
    raise ToolchainError(f"the CUDA headers were not found; {CUDA_FIX}")


@cache
def _precompiled_headers() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tuner-headers-")


def compile_cubin(source: str, arch: str) -> Cubin:
    """Compile for an architecture such as `sm_90a`. No GPU or driver is needed."""
    nvrtc = library()
    options = [
        f"--gpu-architecture={arch}",
        "--device-as-default-execution-space",
        "--pch",
        f"--pch-dir={_precompiled_headers().name}",
        "--ptxas-options=-v",
        "--ptxas-options=--register-usage-level=10",
        *(f"-I{folder}" for folder in include_folders()),
    ]
    _, program = nvrtc.nvrtcCreateProgram((_PRELUDE + source).encode(), b"kernel.cu", 0, [], [])
    try:
        encoded = list(map(os.fsencode, options))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
        report = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, report)
        log = report.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in log.splitlines() if "error" in line]
            raise CompileError(f"NVRTC: {errors[0] if errors else status.name}")
        code = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return Cubin(bytes(code), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
