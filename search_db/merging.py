"""The winner that follows from a workload's records, whatever their order and their clocks.

A race supersedes the races that its search knew of. Of races that never met, nothing says which is
the truer, so their standings are merged by time.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tuner.search_db.faults import blames_machine
from tuner.search_db.records import Batch, Confirmation, Standing, Status, Trial, Winner
from tuner.search_db.rows import encode

# A kernel that has passed may fail to compile, or time out, only because of where it was.
_DISQUALIFYING = (Status.WRONG_RESULT, Status.RUN_ERROR, Status.CRASH)
_METHODS = ("tir-tuner", "timing")  # versions that leave a kernel the same


def disqualifies(trial: Trial) -> bool:
    """Return whether a trial shows that its kernel must not serve."""
    return trial.status in _DISQUALIFYING and not blames_machine(trial.error)


def known_uids(batch: Batch) -> set[str]:
    """Collect the uids of the races and of all that they supersede, even if since pruned."""
    return {uid for race in batch.confirmations for uid in (race.uid, *(race.supersedes or ()))}


def current_races(batch: Batch) -> list[Confirmation]:
    """List the races that no other supersedes."""
    races = sorted(batch.confirmations, key=lambda race: race.uid)
    named = {uid for race in races for uid in race.supersedes or ()}
    silent = [race for race in races if race.supersedes is None]
    named |= {old.uid for old in silent if any(_continues(new, old) for new in silent)}
    return [race for race in races if race.uid not in named] or races  # a circle says nothing


def deciding_race(batch: Batch) -> Confirmation | None:
    """Return the stored race that holds all that is known, or else merge several into one."""
    races, failures = current_races(batch), list(filter(disqualifies, batch.trials))
    standings = interleaved(
        [s for s in race.standings if not any(_strikes(f, s.trial) for f in failures)]
        for race in races
    )
    if not standings:
        return None
    whole = (race for race in races if race.standings == standings)
    return next(whole, Confirmation(standings, {}, created_at=max(r.created_at for r in races)))


def winner_of(batch: Batch) -> Winner | None:
    if (race := deciding_race(batch)) is None:
        return None
    return Winner(batch.device, batch.workload, race.standings, race.created_at, race.settled)


def winner_alone(batch: Batch) -> Batch:
    """Keep only what decides the winner: current races, their trials, and failures of those."""
    races = current_races(batch)
    ranked = {s.trial.uid: s.trial for race in races for s in race.standings}
    strikes = [
        failure
        for failure in filter(disqualifies, batch.trials)
        if any(_strikes(failure, trial) for trial in ranked.values())
    ]
    return replace(batch, trials=[*ranked.values(), *strikes], confirmations=races)


def interleaved(rankings: Iterable[Sequence[Standing]]) -> list[Standing]:
    """Merge rankings by time, keeping each one's own order. A kernel is listed once."""
    firsts: dict[tuple[str, str], Standing] = {}
    for standing in heapq.merge(*rankings, key=lambda standing: standing.latency_us):
        firsts.setdefault(_kernel(standing.trial), standing)
    return list(firsts.values())


def _kernel(trial: Trial) -> tuple[str, str]:
    return trial.template, encode(trial.config)


def _strikes(failure: Trial, trial: Trial) -> bool:
    """Return whether a failure and a trial are of the same build of the same kernel."""
    then, now = failure.provenance, trial.provenance
    is_same_code = then.source == now.source or (then.code is not None and then.code == now.code)
    return (
        _kernel(failure) == _kernel(trial)
        and is_same_code
        and all(
            now.versions.get(name, version) == version
            for name, version in then.versions.items()
            if name not in _METHODS
        )
    )


def _continues(new: Confirmation, old: Confirmation) -> bool:
    """Return whether a race from before `supersedes` timed an older race's winner again.

    It then ranks that very trial, or its renewal, and its search dated it after the old race.
    """
    if new.created_at <= old.created_at:
        return False
    winner = old.standings[0].trial
    return any(
        trial.uid == winner.uid
        or (_kernel(trial) == _kernel(winner) and trial.provenance != winner.provenance)
        for trial in (standing.trial for standing in new.standings)
    )
