"""The launcher: the C in this folder, which runs kernel files with nothing of TVM's.

An install builds it. A checkout that was never installed, or has been edited since, builds it into
the user's cache when it is first needed.
"""

import importlib.util
import os
import sysconfig
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from platformdirs import user_cache_path

from tuner.schedules.toolchain import linker
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.schedules.toolchain.launcher.sources import FLAGS, FOLDER, SOURCES, build_name

_FIX = "install a C compiler and Python's headers (apt-get install gcc python3-dev), or a wheel"


@cache
def launcher() -> Any:
    name = f"{build_name()}.abi3.so"
    path = FOLDER / name
    if not path.exists() and not (path := user_cache_path("tir-tuner") / name).exists():
        _build(path)
    spec = importlib.util.spec_from_file_location("launcher", path)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise ToolchainError(f"the launcher did not load ({error}); reinstall tir-tuner") from error


def _build(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            built, headers = Path(folder, path.name), sysconfig.get_path("include")
            flags = "-shared", "-fPIC", *FLAGS, f"-I{headers}", "-o", str(built)
            done = linker.run_compiler([*linker.c_compiler(), *flags, *map(str, SOURCES)], "")
            if done.returncode:
                raise ToolchainError(" ".join(done.stderr.split())[:200])
            os.replace(built, path)
    except (ToolchainError, OSError) as error:
        cause = str(error).partition("; ")[0]
        raise ToolchainError(f"the launcher could not be built ({cause}); {_FIX}") from error
