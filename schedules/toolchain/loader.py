"""Load a built kernel as a function. That takes torch and a GPU's driver, but no part of TVM."""

import os
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

from tuner.schedules.template import KernelFunction
from tuner.schedules.toolchain.cubins import device_code
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.schedules.toolchain.launcher import launcher

View = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}  # DLPack's
_FIXES = {
    "cpu": "install GNU OpenMP (apt-get install libgomp1)",
    "cuda": "an NVIDIA driver for CUDA 13 is needed",
}


class ByAddress(partial[None]):
    """A library's kernel that reads nothing of its tensors but their addresses."""


@cache
def load_runtime(target: str) -> Any:
    """The launcher, ready for this target."""
    from torch import Tensor

    try:
        launcher().start(Tensor.__dlpack_c_exchange_api__, _DEVICE_TYPES[target])
    except OSError as error:
        raise ToolchainError(f"kernels cannot be launched ({error}); {_FIXES[target]}") from error
    return launcher()


@cache
def load_kernel(path: Path, target: str) -> KernelFunction:
    """The function in a kernel file. It takes torch tensors, and runs on torch's stream."""
    runtime = load_runtime(target)
    handle, carried = runtime.open_file(os.fsencode(path.absolute()))
    entry = runtime.link_file(handle, *device_code(carried))
    kernel: KernelFunction = runtime.function(array("q", [entry, _DEVICE_TYPES[target]]).tobytes())
    return kernel


def reshaping(kernel: KernelFunction, views: Sequence[View | None]) -> KernelFunction | None:
    """The kernel, seeing each argument through its view at no cost; None if it cannot."""
    if isinstance(kernel, ByAddress):
        return kernel
    if not (loaded := _state(kernel)):
        return None
    state = array("q", loaded)
    for view in views:
        state.extend([-1] if view is None else [len(view[0]), *view[0], *view[1]])
    reshaped: KernelFunction = launcher().function(state.tobytes())
    return reshaped


def allocating(
    kernel: KernelFunction, places: Sequence[int], allocators: Sequence[Callable[[], object]]
) -> Callable[[Sequence[Any], Any], Any] | None:
    """A whole call of a loaded kernel, without Python; None for any other.

    It takes a call's arguments, of which those at `places` are the inputs. The allocators give
    what follows them, and the first gives the result.
    """
    loaded = _state(kernel)
    return launcher().allocating(loaded, bytes(places), *allocators) if loaded else None


def _state(kernel: KernelFunction) -> bytes | None:
    state = kernel.__self__ if isinstance(kernel, BuiltinFunctionType) else None
    return state if isinstance(state, bytes) else None
