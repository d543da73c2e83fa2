"""What the database already knows about a workload."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tuner.candidates import Candidate, by_distance, is_stale
from tuner.ops import Workload
from tuner.ops.patterns import DENSE
from tuner.schedules.device import Device
from tuner.search_db import Database, Trial

_STALE_SEEDS = 4
_NEIGHBOURS = 24  # that are looked at
_NEIGHBOUR_SEEDS = 3


class History:
    """A snapshot of one workload's trials and winner on one device."""

    def __init__(self, database: Database, workload: Workload, device: Device) -> None:
        self._workload, self._device, self._database = workload, device, database
        self._trials = database.trials(device.to_json(), workload.to_json())
        winners = database.winners(**device.to_json(), **workload.to_json())
        self.winner = winners[0] if winners else None
        # A config's latest trial speaks for it: a finalist that fails a later check is out.
        self.fresh: dict[Candidate, Trial] = {
            candidate: trial
            for trial in self._trials
            if not is_stale(trial) and (candidate := self._usable(trial))
        }

    @property
    def incumbents(self) -> list[Candidate]:
        """The last confirmation's candidates, in its order, stale or not."""
        standings = self.winner.standings if self.winner else []
        return [c for standing in standings if (c := self._usable(standing.trial))]

    @property
    def unconfirmed(self) -> bool:
        """Whether a trial has succeeded since the last confirmation."""
        confirmed_at = self.winner.created_at if self.winner else ""
        return any(t.latency_us and t.created_at > confirmed_at for t in self.fresh.values())

    def seeds(self) -> list[Candidate]:
        """Where a search starts: from stale winners, then from the nearest workloads' winners."""
        stale = sorted(
            (trial for trial in self._trials if trial.latency_us and is_stale(trial)),
            key=lambda trial: trial.latency_us or 0,
        )
        seeds = [*self.incumbents, *filter(None, map(self._usable, stale[:_STALE_SEEDS]))]
        near = itertools.islice(self._neighbours(), _NEIGHBOURS)
        fitting = (c for c in near if not c.template.waste(c.config, self._workload, self._device))
        return list(dict.fromkeys([*seeds, *list(dict.fromkeys(fitting))[:_NEIGHBOUR_SEEDS]]))

    def _neighbours(self) -> Iterator[Candidate]:
        """The nearest workloads' best generated kernels that take this one."""
        workload, device = self._workload, self._device.to_json()
        others = self._database.winners(with_standings=False, op=workload.op, **device)
        # Of two that are as near, the one of this type is more likely to be compiled already.
        others.sort(key=lambda other: other.workload["dtype"] != workload.dtype)
        for other in by_distance(others, workload, within=16):
            if (other.workload["sparsity"] == DENSE) == (workload.sparsity == DENSE):
                winners = self._database.winners(**device, **other.workload)
                usable = (self._usable(s.trial) for winner in winners for s in winner.standings)
                yield from itertools.islice((c for c in usable if c and c.generated), 1)

    def _usable(self, trial: Trial) -> Candidate | None:
        candidate = Candidate.of(trial)
        return candidate if candidate and candidate.accepts(self._workload, self._device) else None
