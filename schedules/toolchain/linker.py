"""Link TVM's object files into a shared library, with the system's C compiler."""

import errno
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence

from tuner.schedules.toolchain.errors import CompileError, ToolchainError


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


def link(library: str, objects: Sequence[str]) -> None:
    """Link a kernel. It binds lazily, since the launcher fills in what it imports from TVM."""
    command = [*c_compiler(), "-shared", "-Wl,-z,lazy", "-o", library, *objects]
    done = run_compiler(command, "")
    if done.returncode == 0:
        return
    if os.strerror(errno.ENOSPC) in done.stderr:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.path.dirname(library))
    raise CompileError(f"{command[0]} failed: {' '.join(done.stderr.split())[:300]}")
