"""What a database of a million made-up trials costs a listing, a first call and a search.

python -m tools.large_database --winners 2592
"""

import json
import os
import random
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tools.running import python_output, run, start_up_s
from tuner.candidates import Candidate
from tuner.ops import get_operator
from tuner.schedules import templates_of
from tuner.schedules.device import find_device
from tuner.search.session import Session, measuring_versions, open_session
from tuner.search.settings import Settings
from tuner.search_db import Standing
from tuner.search_db.records import Batch, Confirmation, new_id

_GEMM, _FINALISTS = get_operator("gemm"), 4
_FIRST_CALL = """
import time, torch, tuner
gemm, x, w = tuner.gemm, torch.ones(8, 64), torch.ones(64, 64)
start = time.perf_counter()
gemm(x, w)
print(time.perf_counter() - start)
"""
# The largest child is at least as large as the one that measures.
_SEARCH = """
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from tuner.cli.main import main
assert main("search --target cpu -op gemm --shape 100x200x300 --trials 8".split()) == 0
print(sum(getrusage(whose).ru_maxrss for whose in (RUSAGE_SELF, RUSAGE_CHILDREN)))
"""


def made_up(session: Session, winners: int, trials: int) -> Iterator[Batch]:
    """Yield real configs with random times. torch wins every other race, from 8x64x64 on."""
    draw, device = random.Random(0), session.device
    model = _GEMM.workload((512, 4096, 4096), "fp32")
    ours, (theirs,) = (
        [
            session.trial(Candidate(template, config), model, 1.0)
            for template in templates_of("gemm", [backend])
            for config in template.configs(model, device)
        ]
        for backend in ("tvm", "torch")
    )
    for index in range(winners):
        m, n, k = 8 << index % 9, 64 * (1 + index // 9 % 64), 64 * (1 + index // (9 * 64))
        count = trials // winners + (index < trials % winners)
        vendor, *generated = (
            replace(trial, uid=new_id(), latency_us=m * n * k * draw.uniform(2e-5, 2e-4))
            for trial in (theirs, *draw.choices(ours, k=count - 1))
        )
        finalists = generated[:_FINALISTS]
        finalists.insert(_FINALISTS * (index % 2), vendor)
        times = sorted(trial.latency_us or 0 for trial in finalists)
        standings = [Standing(*placed, 0.01) for placed in zip(finalists, times, strict=True)]
        race = Confirmation(standings, measuring_versions())
        workload = _GEMM.workload((m, n, k), "fp32")
        yield Batch(device.to_json(), workload.to_json(), [vendor, *generated], [race])


def fill(path: Path, winners: int, trials: int) -> None:
    with open_session(path, find_device("cpu"), Settings(), write=True) as session:
        session.database.merge(made_up(session, winners, trials))


def costs() -> dict[str, float]:
    """Measure the costs of the database that TUNER_DB names, in fresh processes."""
    listings = {name: ("--format", name) for name in ("table", "csv", "json")}
    listings["one_m"] = ("--shape", "m=64")
    found = {f"{name}_s": start_up_s("db", "best", *flags) for name, flags in listings.items()}
    found["show_s"] = start_up_s("db", "show")
    found["help_s"] = start_up_s("--help")
    first_calls = (float(python_output("-c", _FIRST_CALL)) for _ in range(3))
    found["first_call_ms"] = statistics.median(first_calls) * 1e3
    found["search_gb"] = int(python_output("-c", _SEARCH).split()[-1]) * 1024 / 1e9
    return {name: round(cost, 2) for name, cost in found.items()}


def main(
    winners: Annotated[int, typer.Option(min=1, help="Workloads that share the trials.")] = 2592,
    trials: Annotated[int, typer.Option(min=1)] = 1_000_000,
) -> None:
    """Print the costs as JSON."""
    if trials < winners:
        raise ValueError(f"{winners} winners need at least as many trials, not {trials}")
    with tempfile.TemporaryDirectory(prefix="tuner-") as folder:
        path = Path(folder, "tuner.db")
        fill(path, winners, trials)
        os.environ.update(TUNER_DB=str(path), TUNER_ON_MISS="error")
        print(json.dumps(costs(), indent=2))


if __name__ == "__main__":
    run(main)
