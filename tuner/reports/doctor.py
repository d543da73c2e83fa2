"""`tuner doctor`: what this machine has, and the fix for each thing that it lacks."""

import os
import platform
import re
from collections.abc import Callable
from pathlib import Path

from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import find_device, missing_gpu
from tuner.schedules.toolchain import checks, loader, nvrtc
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.schedules.versions import package_version
from tuner.search_db import Database, KernelStore
from tuner.search_db.bundles import bundle_format
from tuner.search_db.schema import MIGRATIONS

DOCTOR = Listing(
    ("check", "status", "detail", "fix"),
    (
        Column("check", "check"),
        Column("status", "status"),
        Column("detail", lambda row: "; fix: ".join(filter(None, (row["detail"], row["fix"])))),
    ),
)

# Other versions of TVM have another API; with a later FFI, tensorize crashes the process.
_PINS = {
    "apache-tvm": (r"0\.27\.", "apache-tvm==0.27.*"),
    "apache-tvm-ffi": (r"0\.1\.14\.post", "apache-tvm-ffi>=0.1.14.post0,<0.1.15"),
}
_BUILDS = ("", "-cpu", "-cu12", "-cu13")  # XGBoost comes under several names


def doctor_rows(database: Path) -> list[Row]:
    """Status is `ok`, `missing`, or `optional` for what this machine can do without."""
    rows = [_check("python", platform.python_version)]
    stores = _check("database", _database, database), _check("kernels", _kernels, database)
    if (tuning := _check("tuning", checks.check_tvm))["status"] != "ok":
        return [*rows, *_serving_rows(), tuning | {"status": "optional"}, *stores]
    rows += [_check(name, _package, name) for name in ("torch", *_PINS, "xgboost")]
    rows += [_check("CPU", _cpu), _check("C compiler", checks.check_c_compiler)]
    gpu = [
        _check("GPU", _gpu),
        _check("NVRTC", lambda: nvrtc.library() and package_version("nvrtc")),
        _check("CUDA headers", lambda: nvrtc.include_folders()[0]),
    ]
    if gpu[0]["status"] == "ok":
        gpu.append(_check("CUDA compiler", lambda: checks.check_nvrtc(find_device("cuda").arch)))
        gpu.append(_check("CUDA driver", _driver))
        library = _check("cuBLASLt, cuSPARSELt", _package, "nvmath-python")
        gpu.append(library if library["status"] == "ok" else library | {"status": "optional"})
    else:
        gpu = [row if row["status"] == "ok" else row | {"status": "optional"} for row in gpu]
    return [*rows, *gpu, *stores]


def _serving_rows() -> list[Row]:
    """Beside an engine, installing TVM would be no fix."""
    rows, gpu = [_check("torch", _package, "torch"), _check("CPU", _cpu)], _check("GPU", _gpu)
    if gpu["status"] != "ok":
        return [*rows, gpu | {"status": "optional"}]
    return [*rows, gpu, _check("CUDA driver", _driver)]


def _driver() -> None:
    loader.load_runtime("cuda")


def _check(name: str, probe: Callable[..., object], *args: object) -> Row:
    try:
        return {"check": name, "status": "ok", "detail": str(probe(*args) or "works"), "fix": None}
    except (ToolchainError, ValueError, OSError, ImportError) as error:
        detail, _, fix = str(error).partition("; ")
        fix = fix or "reinstall tir-tuner"
        return {"check": name, "status": "missing", "detail": detail, "fix": fix}


def _package(name: str) -> str:
    version = next(filter(None, (package_version(name + end) for end in _BUILDS)), None)
    pattern, requirement = _PINS.get(name, ("", name))
    if version is None or not re.match(pattern, version):
        problem = f"{version} is not supported" if version else "not installed"
        raise ToolchainError(f"{problem}; pip install '{requirement}'")
    return version


def _cpu() -> str:
    loader.load_runtime("cpu")
    device = find_device("cpu")
    return f"{device}, {device.arch.replace('+', ' ')}"


def _gpu() -> str:
    if problem := missing_gpu():
        raise ToolchainError(problem)
    device = find_device("cuda")
    if not device.has("mma"):
        raise ToolchainError(f"{device} is {device.arch}; generated kernels need sm_80 or later")
    return f"{device}, {device.arch}, {device.units} SMs"


def _database(path: Path) -> str:
    with Database(path) as database:
        winners = len(database.tuned_shapes({}))
    state = f"schema {max(MIGRATIONS)}, {winners} winners" if path.exists() else "not made yet"
    return f"{path}: {state}{_read_only(path, 'a search needs another --db')}"


def _kernels(database: Path) -> str:
    store = KernelStore(database)
    if bundle_format(database) is not None:
        with Database(database) as bundle:
            names = {own.trial.kernel for winner in bundle.winners() for own in winner.leaders}
        if lost := sum(not store.find(name) for name in filter(None, names)):
            raise ValueError(f"{lost} of the bundle's are missing or damaged; bundle it again")
    folder = store.folders[0]
    count = len(list(folder.glob("*.so")))
    return f"{folder}: {count} built{_read_only(folder, 'compiling needs TUNER_CACHE')}"


def _read_only(path: Path, advice: str) -> str:
    existing = next(place for place in (path, *path.parents) if place.exists())
    return "" if os.access(existing, os.W_OK) else f", read-only ({advice})"
