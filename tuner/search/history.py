"""What the database already knows about a workload. Nothing here depends on timestamps."""

from collections import defaultdict
from collections.abc import Sequence

from tuner.candidates import Candidate
from tuner.freshness import is_stale
from tuner.ops import Workload
from tuner.schedules import TEMPLATES
from tuner.schedules.device import Device
from tuner.search_db import Database, Status, Trial, merging
from tuner.search_db.faults import blames_machine
from tuner.search_db.shipped import shipped

_STALE_SEEDS = 4


class History:
    """A snapshot of one workload's trials and winner on one device."""

    def __init__(self, database: Database, workload: Workload, device: Device) -> None:
        self._workload, self._device = workload, device
        batch = database.batch(device.to_json(), workload.to_json())
        self._trials, self.winner = batch.trials, merging.winner_of(batch)
        self.known = merging.known_uids(batch)  # what the next race supersedes
        ranked = {s.trial.uid for race in batch.confirmations for s in race.standings}
        self._weighed = self.known | ranked
        # Failures that say nothing of their configs, which are therefore still to be tried.
        self.void = [trial for trial in self._trials if blames_machine(trial.error)]
        by_candidate: dict[Candidate, list[Trial]] = defaultdict(list)
        for trial in self._trials:
            counts = not is_stale(trial) and not blames_machine(trial.error)
            if counts and (candidate := self._usable(trial)):
                by_candidate[candidate].append(trial)
        incumbents = self.incumbents
        self.fresh = {c: _verdict(own, c in incumbents) for c, own in by_candidate.items()}
        ours = {c: trial for c, trial in self.fresh.items() if c.generated}
        if all(trial.status == Status.COMPILE_ERROR for trial in ours.values()):
            # Where nothing at all compiled, the compiler may have been mended since.
            self.void += map(self.fresh.pop, ours)

    @property
    def incumbents(self) -> list[Candidate]:
        """List the candidates of the last race in its order, stale or not."""
        standings = self.winner.standings if self.winner else []
        return [c for standing in standings if (c := self._usable(standing.trial))]

    @property
    def is_current(self) -> bool:
        """Return whether no tried template has changed since, and no trial must be repeated."""
        tried = {trial.template for trial in self._trials if trial.template in TEMPLATES}
        is_owed = any(trial.uid not in self._weighed for trial in self.void)
        return not is_owed and tried == {candidate.template.name for candidate in self.fresh}

    @property
    def unconfirmed(self) -> bool:
        """Return whether a template's best trial was never raced, or the last race lacks it."""
        fastest: dict[str, Trial] = {}
        for trial in sorted(self.fresh.values(), key=lambda trial: trial.latency_us or 0):
            if trial.latency_us:
                fastest.setdefault(trial.template, trial)
        raced = {candidate.template.name for candidate in self.incumbents}
        return any(name not in raced or t.uid not in self._weighed for name, t in fastest.items())

    def seeds(self) -> list[Candidate]:
        """List what to try first: stored winners, shipped ones and the best stale trials."""
        keys = self._device.to_json(), self._workload.to_json()
        given = (e.winner for e in shipped(self._device.name) if (e.device, e.workload) == keys)
        trials = [standing.trial for winner in given if winner for standing in winner.leaders]
        trials += sorted(
            (trial for trial in self._trials if trial.latency_us and is_stale(trial)),
            key=lambda trial: trial.latency_us or 0,
        )[:_STALE_SEEDS]
        seeds = [*self.incumbents, *filter(None, map(self._usable, trials))]
        return [candidate for candidate in dict.fromkeys(seeds) if candidate.generated]

    def _usable(self, trial: Trial) -> Candidate | None:
        candidate = Candidate.of(trial)
        return candidate if candidate and candidate.accepts(self._workload, self._device) else None


def _verdict(trials: Sequence[Trial], is_incumbent: bool) -> Trial:
    """Pick the trial that counts for a config: one that it failed, or else its fastest.

    Other work only ever slows a trial. A config that has run does compile, and one that serves
    does not hang.
    """
    for trial in trials:
        if merging.disqualifies(trial) or (trial.status == Status.TIMEOUT and not is_incumbent):
            return trial
    return min(trials, key=lambda trial: (trial.latency_us is None, trial.latency_us or 0))
