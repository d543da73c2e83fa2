"""Link TVM's object files into a shared library, with the system's C compiler."""

import errno
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from tuner.schedules.toolchain.errors import CompileError, ToolchainError

# TVM's thread pool and torch's spin against each other (alternating calls took 20 times as long),
# and TVM's pins the calling thread. So each CPU kernel carries this launcher, which runs parallel
# loops on torch's own OpenMP team and thereby follows torch.set_num_threads. TVM's loader fills
# the pointer with its own launcher; `loader.load_kernel` then calls tuner_use_openmp.
_OPENMP_LAUNCHER = r"""
typedef struct { void *barrier; int tasks; } Team;
typedef int (*Body)(int task, Team *team, void *data);
typedef struct { Body body; void *data; int status; } Job;

void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);
int omp_get_num_threads(void);
int omp_get_thread_num(void);
int (*__TVMBackendParallelLaunch)(Body, void *, int) __attribute__((weak));

static void work(void *argument) {
  Job *job = argument;
  Team team = {0, omp_get_num_threads()};
  if (job->body(omp_get_thread_num(), &team, job->data))
    __atomic_store_n(&job->status, -1, __ATOMIC_RELAXED);
}

static int launch(Body body, void *data, int tasks) {
  Job job = {body, data, 0};
  GOMP_parallel(work, &job, tasks, 0);
  return job.status;
}

void tuner_use_openmp(void) { __TVMBackendParallelLaunch = launch; }
"""

# A second entry to a CPU kernel, which shows it each tensor under another shape: a view from torch
# costs as much as a small kernel. `layouts` has each argument's rank (or -1), shape and strides.
_RESHAPER = r"""
#include <tvm/ffi/c_api.h>

int __tvm_ffi_main(void *, const TVMFFIAny *, int32_t, TVMFFIAny *);

int __tvm_ffi_reshaped(void *self, const TVMFFIAny *given, int32_t count, TVMFFIAny *result) {
  int64_t *layouts = (int64_t *)given[0].v_int64;
  TVMFFIAny arguments[count];
  DLTensor views[count];
  for (int i = 1; i < count; i++) {
    int rank = *layouts++;
    arguments[i] = given[i];
    if (rank < 0) continue;
    int is_object = given[i].type_index == kTVMFFITensor;
    views[i] = *(DLTensor *)((char *)given[i].v_ptr + is_object * sizeof(TVMFFIObject));
    views[i].ndim = rank;
    views[i].shape = layouts;
    views[i].strides = layouts + rank;
    layouts += 2 * rank;
    arguments[i].type_index = kTVMFFIDLTensorPtr;
    arguments[i].v_ptr = &views[i];
  }
  return __tvm_ffi_main(self, arguments + 1, count - 1, result);
}
"""


def c_compiler() -> list[str]:
    """The command of the C compiler: `CC`, or the first usual name on the path."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    problem = "no C compiler was found"
    if chosen:
        problem = f"CC names {chosen[0]!r}, which was not found"
    raise ToolchainError(f"{problem}; install one (apt-get install gcc), or set CC")


def run_compiler(command: Sequence[str], source: str) -> subprocess.CompletedProcess[str]:
    """Give a C compiler its source on standard input. Its messages come back in English."""
    command, env = [*command, "-lm"], {**os.environ, "LC_ALL": "C"}
    return subprocess.run(command, input=source, capture_output=True, errors="replace", env=env)


def link(library: str, objects: Sequence[str], on_cpu: bool) -> None:
    """Link a kernel. TVM's runtime and OpenMP stay undefined, and resolve when it is loaded."""
    command = [*c_compiler(), "-shared", "-fPIC", "-O2", "-o", library, *objects]
    if on_cpu:
        from tvm_ffi.libinfo import include_paths

        command += [*(f"-I{folder}" for folder in include_paths()), "-x", "c", "-"]
    done = run_compiler(command, _OPENMP_LAUNCHER + _RESHAPER)
    if done.returncode == 0:
        return
    if os.strerror(errno.ENOSPC) in done.stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.path.dirname(library))
    raise CompileError(f"{command[0]} failed: {' '.join(done.stderr.split())[:300]}")
