"""`tuner profile`: one launch of a kernel under Nsight Compute."""

import csv
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Sequence

from tuner.measure import tasks
from tuner.measure.results import Built
from tuner.ops import Workload
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.reports.tables.listings import WORKLOAD_COLUMNS, WORKLOAD_FIELDS
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.schedules.toolchain.scratch import scratch_folder

_PEAK = "pct_of_peak_sustained"
# For each field: the metric, what its base unit is multiplied by, a title and a format.
_METRICS = {
    "duration_us": ("gpu__time_duration.sum", 1e-3, "us", "{:.1f}"),
    "grid": ("launch__grid_size", 1, "grid", "{:.0f}"),
    "block": ("launch__block_size", 1, "block", "{:.0f}"),
    "waves": ("launch__waves_per_multiprocessor", 1, "waves", "{:.2f}"),
    "registers": ("launch__registers_per_thread", 1, "registers", "{:.0f}"),
    "occupancy": (f"sm__warps_active.avg.{_PEAK}_active", 0.01, "occupancy", "{:.0%}"),
    "l1_hit_rate": ("l1tex__t_sector_hit_rate.pct", 0.01, "L1 hits", "{:.0%}"),
    "l2_hit_rate": ("lts__t_sector_hit_rate.pct", 0.01, "L2 hits", "{:.0%}"),
    "dram_gb_per_s": ("dram__bytes.sum.per_second", 1e-9, "DRAM GB/s", "{:.0f}"),
    "dram_throughput": (f"dram__throughput.avg.{_PEAK}_elapsed", 0.01, "DRAM", "{:.0%}"),
    "l2_throughput": (f"lts__throughput.avg.{_PEAK}_elapsed", 0.01, "L2", "{:.0%}"),
    "sm_throughput": (f"sm__throughput.avg.{_PEAK}_elapsed", 0.01, "SM", "{:.0%}"),
}
PROFILED = Listing(
    (*WORKLOAD_FIELDS, "device", "template", "config", "kernel", *_METRICS),
    (*WORKLOAD_COLUMNS,
     *(Column(title, name, number) for name, (_, _, title, number) in _METRICS.items()),
     Column("launch", lambda row: f"{row['template']} {row['kernel']:.60}")),
)  # fmt: skip

_TIMEOUT_S = 600
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import launch; launch()"


def find_ncu() -> str:
    """Find Nsight Compute on the path, or else in a CUDA toolkit."""
    toolkits = os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"
    folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    if found := shutil.which("ncu", path=os.pathsep.join(folders)):
        return found
    raise ToolchainError(
        "ncu was not found; install NVIDIA Nsight Compute and put it on PATH."
        " `tuner explain` needs no profiler"
    )


def profile(ncu: str, built: Built, workload: Workload, device: Device) -> list[Row]:
    """Profile a kernel, with a row for each launch. Clocks are left alone; caches start empty."""
    with scratch_folder() as folder:
        log = folder / "ncu.csv"
        command = [
            ncu, "--csv", "--log-file", str(log), "--print-units", "base",
            "--clock-control", "none", "--profile-from-start", "off",
            "--metrics", ",".join(m[0] for m in _METRICS.values()),
            sys.executable, "-c", _CHILD, *map(os.path.abspath, sys.path),
        ]  # fmt: skip
        try:
            done = subprocess.run(
                command,
                input=pickle.dumps((built, workload, device)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, "LC_ALL": "C"},  # or numbers follow the locale
                timeout=_TIMEOUT_S,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise ToolchainError(f"ncu gave no result within {_TIMEOUT_S} s") from None
        output = (log.read_bytes() if log.exists() else b"") + b"\n" + done.stdout
    lines = output.decode(errors="replace").splitlines()
    if any("ERR_NVGPUCTRPERM" in line for line in lines):
        raise ToolchainError(
            "this user may not read the GPU's counters (ERR_NVGPUCTRPERM); run as root, with"
            " --cap-add=SYS_ADMIN in a container, or load the driver with"
            " NVreg_RestrictProfilingToAdminUsers=0"
        )
    launches = _launches([line for line in lines if line.startswith('"')])
    if done.returncode or not launches:
        last = done.stdout.decode(errors="replace").splitlines()[-1:]
        said = " ".join(dict.fromkeys([*(line for line in lines if "==ERROR==" in line), *last]))
        raise ToolchainError(f"ncu profiled nothing (status {done.returncode}): {said}")
    candidate = built.candidate
    about = {"template": candidate.template.name, "config": candidate.config.to_json()}
    return [workload.to_json() | {"device": str(device)} | about | row for row in launches]


def launch() -> None:
    """Run the kernel in the profiled process, whose parent sends it the job."""
    built, workload, device = pickle.load(sys.stdin.buffer)
    tasks.start(device, 0)
    tasks.prepare(workload, device, 0)
    tasks.profile(built)


def _launches(lines: Sequence[str]) -> list[Row]:
    """ncu gives a line for each metric of each launch."""
    fields = {metric: (name, factor) for name, (metric, factor, *_) in _METRICS.items()}
    rows: dict[str, Row] = {}
    for line in csv.DictReader(lines):
        if line.get("Metric Name") in fields:
            row = rows.setdefault(line["ID"], dict.fromkeys(_METRICS))
            (name, factor) = fields[line["Metric Name"]]
            text = line["Metric Value"].replace(",", "")
            row["kernel"] = line["Kernel Name"]
            if text[:1].isdecimal():  # or else "n/a"
                row[name] = round((int(text) if text.isdecimal() else float(text)) * factor, 4)
    return list(rows.values())
