"""Time the operators of `examples/operators.py` beside torch.compile's best, interleaved.

Each workload is tuned first. Only generated kernels serve, and both sides allocate their results.
"""

import os
import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import tuner
from tools.declared_peers import PEERS, shapes
from tools.running import run
from tuner.cli import flags, terminal
from tuner.measure.operands import Operands
from tuner.measure.timing import Launch, make_timer, time_together
from tuner.ops import Workload, get_operator
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import Device, find_device

_EXAMPLES = Path(__file__).parent.parent / "examples/operators.py"
_COLUMNS = (
    Column("workload", "workload"),
    Column("template", "template"),
    Column("tuning s", "tuning_s", "{:.0f}"),
    Column("ours us", "ours_us", "{:.1f}"),
    Column("GB/s", "gigabytes", "{:.0f}"),
    Column("torch.compile us", "compiled_us", "{:.1f}"),
    Column("speed-up", "speedup", "{:.2f}x"),
)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all ten.")] = None,
    target: Annotated[str | None, typer.Option(help="cuda or cpu.")] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    compiled: Annotated[bool, typer.Option(help="Time torch.compile too.")] = True,
    format: flags.Format = "table",
) -> None:
    """GPUs run bf16, and CPUs fp32."""
    device, ours, rows = find_device(target), runpy.run_path(str(_EXAMPLES)), []
    terminal.log_to_stderr()
    os.environ.update(TUNER_BACKENDS="tvm", TUNER_ON_MISS="error")
    with torch.no_grad(), tuner.autotune(trials, ["tvm"]):
        for op in map(get_operator, names or PEERS):
            for shape in shapes(op.name, device.target):
                workload = op.workload(shape, op.defaults[device.target].dtype)
                rows.append(_raced(workload, device, ours[op.name], compiled))
                terminal.note(f"{workload}: {rows[-1]['ours_us']:.1f} us")
    formats.write(Listing(list(rows[0]), _COLUMNS), rows, format)
    if compiled:
        mean = statistics.geometric_mean(row["speedup"] for row in rows)
        terminal.note(f"geometric mean {mean:.2f}x on {device}")


def _raced(workload: Workload, device: Device, ours: Callable[..., Any], compiled: bool) -> Row:
    op, operands = get_operator(workload.op), Operands(workload, device, seed=0)
    inputs, start = operands.arguments[: len(op.arguments)], time.monotonic()
    ours(*inputs)
    tuning_s, functions = time.monotonic() - start, [ours]
    if compiled:  # the timer captures a CUDA graph of its own
        torch.compiler.reset()
        mode = "max-autotune-no-cudagraphs"
        functions.append(torch.compile(PEERS[op.name], mode=mode, dynamic=False))
        functions[-1](*inputs)

    def launch_of(function: Callable[..., Any]) -> Launch:
        def launch(arguments: Sequence[Any]) -> object:
            return function(*arguments[: len(inputs)])

        return launch

    timers = [make_timer(launch_of(function), operands) for function in functions]
    times = [statistics.median(samples) for samples in time_together(timers, seconds=1)]
    return {
        "workload": str(workload),
        "template": tuner.load(
            op.name, workload.shape, workload.dtype, device=device.target
        ).template,
        "tuning_s": tuning_s,
        "ours_us": times[0],
        "gigabytes": op.traffic(workload) / times[0] / 1e3,
        "compiled_us": times[1] if compiled else None,
        "speedup": times[1] / times[0] if compiled else None,
    }


if __name__ == "__main__":
    run(main)
