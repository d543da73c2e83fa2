"""Write the tables that the package ships, from a database with their workloads tuned.

python -m tools.ship_tables --device h100
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tools.running import run
from tuner.cli import flags, terminal
from tuner.database.exchange import winners_of, write_lines
from tuner.freshness import is_stale, recheck
from tuner.schedules import TEMPLATES
from tuner.schedules.identity import source_hash
from tuner.search_db import Database, Provenance, Trial, database_path, shipped
from tuner.search_db.merging import deciding_race, winner_alone, winner_of
from tuner.search_db.records import Batch
from tuner.workloads.filters import Filter

MOST_BYTES = 2_000_000


def main(
    device: Annotated[str, typer.Option(help="Part of its name.")],
    folder: Annotated[Path, typer.Option(help="Where tables go.")] = shipped.FOLDER,
    db: flags.Db = None,
) -> None:
    """Write a table for each matching device. Stale winners are refused."""
    with Database(flags.existing(database_path(db))) as database:
        found = winners_of(database, Filter.parse(device=device).matches)
        batches = [_leaders(batch) for batch in found if winner_of(batch)]
    if not batches:
        raise ValueError(f"there is no winner for a device with {device!r} in its name")
    recheck((batch.device, batch.workload, trial) for batch in batches for trial in batch.trials)
    if stale := sum(any(map(is_stale, batch.trials)) for batch in batches):
        raise ValueError(f"{stale} winners are stale; run `tuner db verify` first")
    for name in dict.fromkeys(batch.device["name"] for batch in batches):
        own = [batch for batch in batches if batch.device["name"] == name]
        path = folder / (shipped.file_name(name) + shipped.SUFFIX)
        write_lines((_rounded(_as_todays(batch)) for batch in own), str(path))
        terminal.note(f"{path}: {len(own)} winners in {path.stat().st_size:,} bytes")
    if sum(path.stat().st_size for path in folder.glob(f"*{shipped.SUFFIX}")) > MOST_BYTES:
        raise ValueError(f"the tables in {folder} are over {MOST_BYTES:,} bytes; ship fewer")


def _leaders(batch: Batch) -> Batch:
    """Cut the deciding race to each template's best. Being a new record, it gets a new id."""
    race, winner = deciding_race(batch), winner_of(batch)
    assert race and winner
    uid = hashlib.sha256(race.uid.encode()).hexdigest()[:32]
    cut = replace(race, standings=winner.leaders, uid=uid, supersedes=[])
    return winner_alone(replace(batch, confirmations=[cut]))


def _as_todays(batch: Batch) -> Batch:
    """Stamp trials with today's source, and drop the code hash, which a listing would trace."""

    def stamped(trial: Trial) -> Trial:
        versions = {name: v for name, v in trial.provenance.versions.items() if name != "code"}
        source = source_hash(TEMPLATES[trial.template])
        return replace(trial, provenance=Provenance(source, trial.provenance.convention, versions))

    return replace(batch, trials=list(map(stamped, batch.trials)))


def _rounded(batch: Batch) -> Batch:
    """Digits far below the noise would be a quarter of the compressed table."""
    trials = [replace(t, latency_us=t.latency_us and round(t.latency_us, 3)) for t in batch.trials]
    (race,) = batch.confirmations
    standings = [
        replace(own, latency_us=round(own.latency_us, 3), noise=round(own.noise, 4))
        for own in race.standings
    ]
    return replace(batch, trials=trials, confirmations=[replace(race, standings=standings)])


if __name__ == "__main__":
    run(main)
