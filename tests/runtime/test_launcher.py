"""The launcher, which runs kernel files with nothing of TVM's."""

import lzma
import platform
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import GEMM, ROOT, script
from tuner.runtime.catalog import open_catalog
from tuner.schedules.device import find_device
from tuner.schedules.toolchain.cubins import DeviceKernel, device_code
from tuner.schedules.toolchain.launcher import launcher

# Both launchers report a wrong argument, whichever of them was loaded first.
BESIDE_AN_FFI = """
import torch, tuner
from tuner.search_db import KernelStore, database_path
from tuner.schedules.toolchain.loader import load_kernel

def ours():
    path = next(KernelStore(database_path()).folders[0].glob("*.so"))
    load_kernel(path, "cpu")(1.5)

def theirs():
    import tvm_ffi
    tvm_ffi.get_global_func("ffi.ArrayGetItem")(1.5)

for call in ({order}) * 2:
    try:
        call()
    except TypeError as error:
        print(call.__name__, "main(" in str(error))
print(tuner.gemm(torch.ones(64, 256), torch.ones(128, 256)).min().item())
"""


def test_a_kernels_own_checks_become_pythons_errors(tuned_cpu):
    workload = GEMM.workload((64, 128, 256), "fp32")
    kernel = open_catalog(tuned_cpu).choose(workload, find_device("cpu"))
    scratch = [
        torch.empty(size, dtype=torch.int8) for size in [kernel.scratch_bytes] if size is not None
    ]
    x, w, y = torch.ones(64, 256), torch.ones(128, 256), torch.zeros(64, 128)
    with pytest.raises(TypeError, match="float32"):
        kernel.function(x.double(), w, y, *scratch)
    with pytest.raises(ValueError, match="shape"):
        kernel.function(x, w[:, :255].contiguous(), y, *scratch)
    kernel.function(x, w, y, *scratch)
    assert y.eq(256).all()


@pytest.mark.parametrize("order", ["ours, theirs", "theirs, ours"])
def test_it_shares_a_process_with_an_ffi(tuned_cpu, order):
    *lines, result = script(BESIDE_AN_FFI.format(order=order)).stdout.splitlines()
    assert (sorted(lines), result) == (["ours True"] * 2 + ["theirs False"] * 2, "256.0")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its host code is for x86-64")
def test_a_cuda_kernels_launch_is_read_from_its_file(tmp_path):
    """The file is a GEMM with three tensor maps, in clusters, which TVM's runtime once launched."""
    packed = Path(__file__).parent / "fixtures/cuda_kernel.so.xz"
    (path := tmp_path / "kernel.so").write_bytes(lzma.decompress(packed.read_bytes()))
    cubin, kernels = device_code(launcher().open_file(bytes(path))[1])
    assert cubin.startswith(b"\x7fELF") and len(cubin) == 24608
    assert kernels == [DeviceKernel("main_kernel", "wmmmwww", "603ps")]


def test_a_checkout_that_was_never_installed_builds_it_once(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "tuner", tmp_path / "tuner", ignore=unbuilt)
    code = "from tuner.schedules.toolchain.loader import load_runtime; load_runtime('cpu')"
    cache = {"XDG_CACHE_HOME": tmp_path / "cache"}
    failed = script(code, 1, root=tmp_path, env=cache | {"CC": "none"})
    assert "the launcher could not be built (CC names 'none'" in failed.stderr
    script(code, root=tmp_path, env=cache)
    script(code, root=tmp_path, env=cache | {"CC": "none"})
