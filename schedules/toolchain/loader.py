"""Load a built kernel with TVM's runtime libraries alone, without importing its compiler."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from functools import cache
from pathlib import Path

from tuner.schedules.template import KernelFunction
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.schedules.toolchain.nvrtc import CUDA_FIX


def _load_global(library: str | Path, fix: str) -> None:
    try:
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise ToolchainError(f"cannot load {Path(library).name} ({error}); {fix}") from error


@cache
def load_runtime(target: str) -> None:
    """Make the symbols that a target's kernels leave undefined visible to them."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        raise ToolchainError("apache-tvm is not installed; reinstall tir-tuner")
    import tvm_ffi  # noqa: F401 (loads libtvm_ffi, which the runtime links)

    folder = Path(spec.origin).parent / "lib"
    _load_global(folder / "libtvm_runtime.so", "reinstall apache-tvm")
    if target == "cpu":
        # torch has loaded its own copy under this name, so the team of threads is shared.
        _load_global("libgomp.so.1", "install GNU OpenMP (apt-get install libgomp1)")
        return
    from_pip = (Path(entry, "nvidia/cu13/lib/libcudart.so.13") for entry in sys.path)
    _load_global(next(filter(Path.is_file, from_pip), "libcudart.so.13"), CUDA_FIX)
    _load_global(folder / "libtvm_runtime_cuda.so", "an NVIDIA driver for CUDA 13 is needed")


@cache
def load_kernel(path: Path, target: str) -> KernelFunction:
    """The function in a kernel file. It takes torch tensors, and runs on torch's stream."""
    load_runtime(target)
    import tvm_ffi

    function: KernelFunction = tvm_ffi.load_module(str(path))["main"]
    if target == "cpu":
        ctypes.CDLL(str(path)).tuner_use_openmp()
    return function
