"""python -m tools.benchmark SUITE...

It resumes: the database keeps the trials, and the CSV file the workloads that are measured.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer

from tools.benchmark import late, report, results
from tools.benchmark.results import LATE, RACE_S, Result
from tools.benchmark.suites import SUITES, Suite
from tools.running import run
from tuner.candidates import Candidate, best_standing
from tuner.cli import flags, terminal
from tuner.ops import Workload
from tuner.ops.core.workload import format_shape
from tuner.reports.bench import bench_row
from tuner.schedules.arch import ARCHS
from tuner.schedules.device import Device, find_device
from tuner.search.session import Session, open_session
from tuner.search.settings import Settings, parse_templates
from tuner.search.sweep import search_in
from tuner.search_db import database_path
from tuner.workloads.filters import Filter

_BATCH = 24  # workloads that are tuned, and then measured, together


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=", ".join(SUITES))] = None,
    shape: flags.Shapes = None,
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Replace results already there.")] = False,
    folder: Annotated[Path, typer.Option(help="For the CSV files.")] = Path("docs/benchmarks"),
    output: Annotated[Path, typer.Option(help="For tables and plots.")] = Path("build/benchmarks"),
    report_only: Annotated[bool, typer.Option("--report-only", help="Measure nothing.")] = False,
    arch: Annotated[str, typer.Option(help="Whose shared memory ampere suites have.")] = "sm_80",
    target: flags.Target = None,
    db: flags.Db = None,
) -> None:
    """Tune suites, time them beside the vendors', and write each one's table and plot.

    --shape keeps only some of a suite's workloads, and may be partial: m=64. --report-only
    needs no GPU: it draws the named suites, or else all, from their CSV files.
    """
    if report_only and not suites:
        suites = sorted(path.stem for path in folder.glob("*.csv") if path.stem in SUITES)
    if not suites:
        raise ValueError(f"name a suite, or give --report-only with CSV files in {folder}")
    if arch not in ARCHS:
        raise ValueError(f"--arch must be one of {', '.join(ARCHS)}, not {arch!r}")
    chosen = {name: _select(name, shape) for name in suites}
    failures = 0 if report_only else _run(chosen, folder, again, trials, arch, target, db)
    ratios = []
    for name in chosen:
        rows = list(results.read(folder / f"{name}.csv").values())
        if report_only and not rows:
            raise ValueError(f"{folder} has no results of {name}")
        report.write(output, name, rows)
        ratios += [result.speedup for result in report.with_a_peer(name, rows)]
    if len(chosen) > 1 and ratios:
        print(f"all: geometric mean {geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")
    if failures:
        raise typer.Exit(1)


def _run(
    chosen: dict[str, list[Workload]], folder: Path, again: bool, trials: int | None,
    arch: str, target: str | None, db: str | None,
) -> int:  # fmt: skip
    """Tune and measure the workloads into their CSV files, and count those that fail."""
    device = find_device(target)
    terminal.log_to_stderr()
    failures, settings = 0, Settings(trials, stop_early=False)
    with open_session(database_path(db), device, settings, write=True) as session:
        for name, workloads in chosen.items():
            path = folder / f"{name}.csv"
            found = _earlier(path, device)
            todo = [w for w in workloads if again or format_shape(w.shape) not in found]
            for start in range(0, len(todo), _BATCH):
                batch = todo[start : start + _BATCH]
                measured = _measure(_restricted(session, SUITES[name], arch), SUITES[name], batch)
                failures += len(batch) - len(measured)
                found |= {result.shape: result for result in measured}
                results.write(path, found)
    return failures


def _select(name: str, shapes: list[str] | None) -> list[Workload]:
    if name not in SUITES:
        raise ValueError(f"unknown suite {name!r}; known: {', '.join(SUITES)}")
    wanted, anywhere = Filter.parse([SUITES[name].op], shapes), {"target": None, "name": ""}
    workloads = [w for w in SUITES[name].workloads() if wanted.matches(anywhere, w.to_json())]
    if not workloads:
        raise ValueError(f"{name} has no workload of that shape")
    return workloads


def _earlier(path: Path, device: Device) -> dict[str, Result]:
    found = results.read(path)
    for other in {result.device for result in found.values()} - {str(device)}:
        raise ValueError(f"{path} holds results from {other}; choose another --folder")
    return found


def _measure(session: Session, suite: Suite, workloads: Sequence[Workload]) -> list[Result]:
    # Those that race in this process import torch.
    if suite.race:
        module, _, function = suite.race.partition(":")
        tune = getattr(import_module(f"tools.benchmark.{module}"), function or "tune")
        races = tune(session, workloads)
    else:
        races = _tune(session, workloads, suite.peer)
    measured = []
    for workload, race in races.items():
        try:
            measured.append(race())
        except RuntimeError as error:
            terminal.note(f"{workload}: failed: {error}")
    return measured


def _restricted(session: Session, suite: Suite, arch: str) -> Session:
    """An `ampere` suite has only those templates, and no more shared memory than `arch`."""
    if not suite.ampere:
        return session
    settings = replace(session.settings, templates=parse_templates(["ampere.*"]))
    room = min(session.device.shared_bytes, ARCHS[arch].shared_bytes)
    return replace(session, settings=settings, device=replace(session.device, shared_bytes=room))


def _tune(
    session: Session, workloads: Sequence[Workload], peer: str | None
) -> dict[Workload, Callable[[], Result]]:
    """Tune workloads, and return a function that times each one that has a winner."""
    search_in(session, workloads)
    winners = {
        workload: winner
        for workload in workloads
        for winner in session.database.winners(**session.device.to_json(), **workload.to_json())
    }
    for workload, winner in winners.items():
        standing = best_standing(winner, generated=True)
        if best := standing and Candidate.of(standing.trial):
            late.start_building(session, best, workload)

    def race(workload: Workload) -> Result:
        row = bench_row(session, winners[workload], {}, {"late_us": LATE}, RACE_S, peer)
        return Result.of(workload, row)

    return {workload: partial(race, workload) for workload in winners}


if __name__ == "__main__":
    run(main)
