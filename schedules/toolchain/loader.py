"""Load a built kernel with TVM's runtime libraries alone, without importing its compiler."""

import ctypes
import importlib.util
import sys
from array import array
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from tuner.schedules.template import KernelFunction
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.schedules.toolchain.nvrtc import CUDA_FIX

View = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides

_RESHAPERS: dict[KernelFunction, KernelFunction] = {}  # by the kernel that each is an entry to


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
        # torch has loaded its own copy under this name, so the thread pool is shared.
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

    module = tvm_ffi.load_module(str(path))
    function: KernelFunction = module["main"]
    if target == "cpu":
        ctypes.CDLL(str(path)).tuner_use_openmp()
    if module.implements_function("reshaped"):
        _RESHAPERS[function] = module["reshaped"]
    return function


def reshaping(kernel: KernelFunction, views: Sequence[View | None]) -> KernelFunction | None:
    """A kernel that sees each argument through its view, at no cost; None if it cannot."""
    if kernel not in _RESHAPERS:
        return None
    layouts = array("q")
    for view in views:
        layouts.extend([-1] if view is None else [len(view[0]), *view[0], *view[1]])
    reshaped = partial(_RESHAPERS[kernel], layouts.buffer_info()[0])
    reshaped.layouts = layouts  # type: ignore[attr-defined]  # keeps their memory alive
    return reshaped
