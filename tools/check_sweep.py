"""Race some of a sweep's winners against those of a longer search that knows nothing of it.

python -m tools.check_sweep REFERENCE.db --db SWEPT.db --workloads 30 --trials 64
"""

import json
import random
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer

from tools.running import run
from tuner.candidates import Candidate, best_standing
from tuner.cli import flags, terminal
from tuner.freshness import is_stale, recheck
from tuner.ops import Workload, stored_workload
from tuner.schedules.device import Device, find_device
from tuner.search.history import History
from tuner.search.session import Session, open_session
from tuner.search.settings import Settings
from tuner.search.sweep import search_in
from tuner.search_db import Database, KernelStore, Winner, database_path

_RACE_S = 0.5
_KINDS = "served", "generated"


def draw(path: Path, device: Device, count: int, seed: int) -> dict[Workload, Winner]:
    """Draw tuned workloads at random, regardless of the order in which they were tuned."""
    with Database(path) as database:
        winners = {stored_workload(w.workload): w for w in database.winners(**device.to_json())}
    if len(winners) < count:
        raise ValueError(f"{path} has {len(winners)} winners for {device}, fewer than {count}")
    drawn = random.Random(seed).sample(sorted(winners, key=str), count)
    recheck((device.to_json(), w.to_json(), s.trial) for w in drawn for s in winners[w].standings)
    for workload in drawn:
        if any(is_stale(standing.trial) for standing in winners[workload].standings):
            raise ValueError(f"the winner of {workload} in {path} is stale; search it again")
    return {workload: winners[workload] for workload in drawn}


def _kernels(winner: Winner) -> dict[str, Candidate]:
    standings = zip(_KINDS, (winner.standings[0], best_standing(winner, True)), strict=True)
    return {name: c for name, s in standings if s and (c := Candidate.of(s.trial))}


def shares(session: Session, workload: Workload, swept: Winner) -> dict[str, float]:
    """Return the sweep's speed over the reference's, for the winner and for our best kernel."""
    reference = History(session.database, workload, session.device).winner
    if reference is None:
        raise ValueError(f"the reference search found no winner for {workload}")
    short, long = _kernels(swept), _kernels(reference)
    timings = session.race([*short.values(), *long.values()], workload, _RACE_S)
    return {
        name: round(timings[long[name]].latency_us / timings[candidate].latency_us, 4)
        for name, candidate in short.items()
        if name in long
    }


def summary(rows: Mapping[str, Mapping[str, float]]) -> dict[str, object]:
    kinds = {name: [row[name] for row in rows.values() if name in row] for name in _KINDS}
    return {
        name: {"mean": round(geometric_mean(own), 4), "lowest": min(own)}
        for name, own in kinds.items()
        if own
    } | {"workloads": rows}


def main(
    reference: Annotated[Path, typer.Argument(help="The longer search's database. It resumes.")],
    workloads: Annotated[int, typer.Option(min=1, help="How many to draw at random.")] = 30,
    trials: Annotated[int, typer.Option(min=1, help="As in tuner search.")] = 64,
    seed: Annotated[int, typer.Option(min=0, help="Of the draw.")] = 0,
    target: flags.Target = None,
    db: flags.Db = None,
) -> None:
    """Print the sweep's share of the longer search's speed, as JSON."""
    path, device = database_path(db), find_device(target)
    if reference.resolve() == path.resolve():
        raise ValueError(f"the reference must be another database than the sweep's, {path}")
    drawn = draw(path, device, workloads, seed)
    terminal.log_to_stderr()
    with open_session(reference, device, Settings(trials), True, KernelStore(path)) as session:
        search_in(session, list(drawn))
        rows = {str(workload): shares(session, workload, own) for workload, own in drawn.items()}
    print(json.dumps(summary(rows), indent=2))


if __name__ == "__main__":
    run(main)
