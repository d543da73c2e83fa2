"""Drop what can neither serve a call nor spare a search any work."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tuner.candidates import Candidate
from tuner.database.building import kernel_names
from tuner.database.exchange import batches_of
from tuner.freshness import has_other_code, is_known_stale, recheck
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import Device
from tuner.search_db import Database, KernelStore, Trial
from tuner.search_db.merging import winner_alone
from tuner.search_db.records import Json
from tuner.stored import local_device, local_gpus, readable, with_shipped
from tuner.workloads.missed import forget_misses, served_misses

PRUNED = Listing(("what", "count"), (Column("count", "count", "{}"), Column("what", "what")))


def prune(path: Path, dry_run: bool, note: Callable[[str], None]) -> list[Row]:
    """Prune, and count each kind of thing that goes. TUNER_CACHE may be shared, so it stays."""
    # No search can start, and so choose a winner, between reading the records and deleting files.
    with KernelStore(path, cached=False).unused() as files:
        found = _survey(path)
        if files is None:
            note("a search or a build is using the kernel files, so they all stay")
        spare = [file for file in files or () if file.name.removesuffix(".so") not in found.kernels]
        served = served_misses(path)
        if not dry_run:
            forget_misses(path, served)
            with Database(path, write=True) as database:
                database.remove(found.keys, found.trials)
            for file in spare:
                file.unlink(missing_ok=True)
    counts = {
        "stale trials that no winner ranks": len(found.trials),
        "superseded confirmations": found.races,
        "kernel files that no winner uses": len(spare),
        "misses that are now served": len(served),
    }
    return [{"what": what, "count": count} for what, count in counts.items()]


@dataclass
class _Findings:
    keys: list[tuple[Json, Json]] = field(default_factory=list)  # that have something to drop
    trials: list[str] = field(default_factory=list)
    races: int = 0
    kernels: set[str | None] = field(default_factory=set)  # that stay


def _survey(path: Path) -> _Findings:
    found = _Findings()
    with with_shipped(path, *(gpu.name for gpu in local_gpus())) as database:
        everything = partial(batches_of, database, lambda *keys: True)
        recheck((b.device, b.workload, trial) for b in everything() for trial in b.trials)
        for batch in everything():
            kept, is_here = winner_alone(batch), local_device(batch.device) is not None
            needed = {trial.uid for trial in kept.trials}
            stale = [t.uid for t in batch.trials if t.uid not in needed and _is_spent(t, is_here)]
            if stale or len(batch.confirmations) > len(kept.confirmations):
                found.keys.append((batch.device, batch.workload))
            found.trials += stale
            found.races += len(batch.confirmations) - len(kept.confirmations)
            # The stored winner counts too: it serves until `remove` has settled it.
            stored = database.winners(**batch.device, **batch.workload)
            serving = [*kept.trials, *(s.trial for winner in stored for s in winner.standings)]
            found.kernels |= {trial.kernel for trial in serving}
            if workload := readable(batch.workload):
                device = Device(**batch.device)
                found.kernels |= {n for t in serving for n in kernel_names(t, workload, device)}
    return found


def _is_spent(trial: Trial, is_here: bool) -> bool:
    """Return whether a trial is stale wherever it could be used.

    Nothing is known here of a plugin that is not loaded, or of the packages beside another device.
    """
    if not is_known_stale(trial):
        return False
    candidate = Candidate.of(trial)
    return is_here or candidate is None or has_other_code(trial)
