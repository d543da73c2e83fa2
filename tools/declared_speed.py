"""Time the operators of `examples/operators.py` beside torch.compile's best, interleaved.

Each workload is tuned first. Only generated kernels serve, and both sides allocate their results.
A product is also timed beside our plain GEMM of the same weights.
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
from tools.declared_peers import BUILT_IN_PEERS, PEERS, shapes
from tools.running import run
from tuner.cli import flags, terminal
from tuner.measure.operands import Operands
from tuner.measure.timing import Launch, make_timer, time_together
from tuner.ops import Workload, get_operator
from tuner.ops.core.workload import format_pairs
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import Device, find_device

_EXAMPLES = Path(__file__).parent.parent / "examples/operators.py"
_BYTES_PER_US = {"cuda": 3e6, "cpu": 2e4}  # at which an epilogue may read its operands
_COLUMNS = (
    Column("workload", "workload"),
    Column("template", "template"),
    Column("tuning s", "tuning_s", "{:.0f}"),
    Column("ours us", "ours_us", "{:.1f}"),
    Column("GB/s", "gigabytes", "{:.0f}"),
    Column("torch.compile us", "compiled_us", "{:.1f}"),
    Column("speed-up", "speedup", "{:.2f}x"),
    Column("plain GEMM us", "plain_us", "{:.1f}"),
    Column("over it and the extra bytes", "overhead", "{:+.1%}"),
)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: the ten examples.")] = None,
    target: Annotated[str | None, typer.Option(help="cuda or cpu.")] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    compiled: Annotated[bool, typer.Option(help="Time torch.compile too.")] = True,
    ragged: Annotated[bool, typer.Option(help="Make each last size odd.")] = False,
    format: flags.Format = "table",
) -> None:
    """GPUs run bf16, and CPUs fp32."""
    device, rows = find_device(target), []
    runpy.run_path(str(_EXAMPLES))
    terminal.log_to_stderr()
    os.environ.update(TUNER_BACKENDS="tvm", TUNER_ON_MISS="error")
    with torch.no_grad(), tuner.autotune(trials, ["tvm"]):
        for op in map(get_operator, names or PEERS):
            for shape in shapes(op.name, device.target, ragged):
                workload = op.workload(shape, op.defaults[device.target].dtype)
                rows.append(_raced(workload, device, compiled))
                times = {
                    name: round(us, 2) for name, us in rows[-1].items() if name[-3:] == "_us" and us
                }
                terminal.note(f"{workload}: {format_pairs(times)}")
    formats.write(Listing(list(rows[0]), _COLUMNS), rows, format)
    if compiled:
        mean = statistics.geometric_mean(row["speedup"] for row in rows)
        terminal.note(f"geometric mean {mean:.2f}x on {device}")


def _raced(workload: Workload, device: Device, compiled: bool) -> Row:
    op, operands = get_operator(workload.op), Operands(workload, device, seed=0)
    inputs, start = operands.arguments[: len(op.inputs(workload))], time.monotonic()
    ours = tuner.load(op.name, workload.shape, workload.dtype, device=device.target)
    tuning_s, names = time.monotonic() - start, [operand.name for operand in op.inputs(workload)]
    functions: dict[str, Callable[..., Any]] = {"ours": ours}
    if names != [*op.arguments]:  # an optional tensor is left out
        functions["ours"] = lambda *given: ours(**dict(zip(names, given, strict=True)))
    if compiled:  # the timer captures a CUDA graph of its own
        torch.compiler.reset()
        peer, mode = (PEERS | BUILT_IN_PEERS)[op.name], "max-autotune-no-cudagraphs"
        functions["compiled"] = torch.compile(peer, mode=mode, dynamic=False)
    weights = [at for at, operand in enumerate(op.inputs(workload)) if operand.weight]
    if weights:
        joined = {id(t[1]): torch.cat([t[at] for at in weights]) for t in operands.rotation}
        functions["plain"] = lambda x, w, *_: tuner.gemm(x, joined[id(w)])

    def launch_of(function: Callable[..., Any]) -> Launch:
        def launch(arguments: Sequence[Any]) -> object:
            return function(*arguments[: len(inputs)])

        launch(inputs)
        return launch

    timers = [make_timer(launch_of(function), operands) for function in functions.values()]
    medians = map(statistics.median, time_together(timers, seconds=1))
    times = dict(zip(functions, medians, strict=True))
    extra = sum(t.nbytes for t in op.inputs(workload)[1 + len(weights) :])
    allowed = times["plain"] + extra / _BYTES_PER_US[device.target] if weights else None
    return {
        "workload": str(workload),
        "template": ours.template,
        "tuning_s": tuning_s,
        "ours_us": times["ours"],
        "gigabytes": op.traffic(workload) / times["ours"] / 1e3,
        "compiled_us": times.get("compiled"),
        "speedup": times["compiled"] / times["ours"] if compiled else None,
        "plain_us": times.get("plain"),
        "overhead": allowed and times["ours"] / allowed - 1,
    }


if __name__ == "__main__":
    run(main)
