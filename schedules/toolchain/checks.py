"""Whether this machine's compilers work, by giving each a program that cannot be at fault."""

from functools import cache
from importlib.util import find_spec

from tuner.schedules.toolchain import linker, nvrtc
from tuner.schedules.toolchain.errors import CompileError, ToolchainError
from tuner.schedules.toolchain.scratch import scratch_folder

_C = "#include <math.h>\n#include <stdint.h>\nint64_t whole(double x) { return floor(x); }\n"
_CUDA = 'extern "C" __global__ void fill(__nv_bfloat16 *x) { *x = __float2bfloat16(1.f); }'
ONLY_SERVES = (
    "TVM is not installed, so this environment can only serve; search and bundle in another, with"
    " the whole of tir-tuner"
)


def has_tvm() -> bool:
    return find_spec("tvm") is not None


def check_tvm() -> None:
    if not has_tvm():
        raise ToolchainError(ONLY_SERVES)


def needs_tuning_half(error: Exception) -> bool:
    """Whether it is the import of a package that the serving half leaves out."""
    package = isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0]
    return package in ("tvm", "tvm_ffi", "xgboost", "cloudpickle") and not has_tvm()


def check_c_compiler() -> str:
    """Return its command, or raise `ToolchainError` if it cannot build a shared library."""
    return _checked(*linker.c_compiler())


def check_nvrtc(arch: str) -> None:
    """Raise `ToolchainError` unless it compiles a kernel with the headers that ours include."""
    try:
        nvrtc.compile_cubin(_CUDA, arch)
    except CompileError as error:
        problem = str(error).replace("; ", ", ")
        raise ToolchainError(
            f"nothing compiles for {arch} ({problem}); {nvrtc.CUDA_FIX}"
        ) from error


@cache
def _checked(*command: str) -> str:
    with scratch_folder() as folder:
        flags = "-shared", "-fPIC", "-o", f"{folder}/check.so", "-x", "c", "-"
        done = linker.run_compiler([*command, *flags], _C)
        is_built = (folder / "check.so").exists()
    if done.returncode or not is_built:
        said = " ".join(done.stderr.replace("; ", ", ").split())[:200]
        said = said or f"status {done.returncode}, and no file"
        raise ToolchainError(
            f"the C compiler `{' '.join(command)}` cannot build a library ({said});"
            " mend it (apt-get install gcc libc6-dev), or set CC to another"
        )
    return " ".join(command)
