"""The worst kernel to follow: it lets its successor start at once, and writes 2 ms later."""

from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from tuner.schedules.toolchain import nvrtc

SOURCE = """
extern "C" __global__ void late_copy(char* to, const char* from, long long bytes) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() - start < 4000000;) {}
  for (long long i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}
"""


@cache
def _function():
    from cuda.bindings import driver

    _, module = driver.cuModuleLoadData(nvrtc.compile_cubin(SOURCE, "sm_90").code)
    return driver.cuModuleGetFunction(module, b"late_copy")[1]


@contextmanager
def written_late(tensor):
    """A dense tensor holds zeros as the block starts, and gets its values back from that kernel."""
    from cuda.bindings import driver

    own = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    function, saved = _function(), own.clone()
    values = np.array([own.data_ptr(), saved.data_ptr(), own.numel()], np.int64)
    addresses = values.ctypes.data + 8 * np.arange(3)
    own.zero_()
    stream = torch.cuda.current_stream().cuda_stream
    (status,) = driver.cuLaunchKernel(
        function, 1, 1, 1, 256, 1, 1, 0, stream, addresses.ctypes.data, 0
    )
    assert status == driver.CUresult.CUDA_SUCCESS
    yield
    torch.cuda.synchronize()
