"""The candidates of one workload, in the order in which they are tried."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from tuner.candidates import Candidate
from tuner.search.model.ranker import Ranker
from tuner.search.model.transfer import Experience
from tuner.search.space import Table

_LEAST_TRIALS, _PATIENCE = 5, 3  # before a search settles; and the last of them without a gain
_WORTHWHILE = 0.01


class Space:
    """Generated candidates: the seeds, a config of each template, and then the ranker's."""

    def __init__(
        self,
        table: Table,
        experience: Experience,
        seed: int,
        seeds: Iterable[Candidate] = (),
        built: Iterable[Candidate] = (),
    ) -> None:
        workload, templates = table.workload, {candidate.template for candidate in table.rows}
        seeds = [c for c in (*seeds, *experience.seeds(workload)) if c.template in templates]
        table = table.including(seeds)
        self._candidates, self._index = list(table.rows), table.rows
        self._taken: set[Candidate] = set()
        self._latencies: list[float] = []
        self.trusted = experience.knows(workload)

        parts = table.knobs.values, table.derived.values
        names = [*table.knobs.names, *table.derived.names]
        prior = table.estimates + experience.model.correction(
            workload, table.device, names, np.column_stack(parts)
        )
        free = [self._index[candidate] for candidate in built if candidate in self._index]
        self._ranker = Ranker(*parts, prior, self._neighbours, seed, free, self.trusted)
        self._order = self._proposals(seeds)

    def propose(self) -> Candidate | None:
        """The next candidate, or None once all have been proposed."""
        candidate = next(self._order, None)
        if candidate is not None:
            self._taken.add(candidate)
        return candidate

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        self._taken.add(candidate)
        if candidate in self._index:
            self._ranker.observe(self._index[candidate], latency_us)
            self._latencies.append(latency_us or math.inf)

    @property
    def settled(self) -> bool:
        """Whether a trusted model expects no gain, and the last trials have borne that out."""
        times = self._latencies
        return (
            self.trusted
            and len(times) >= _LEAST_TRIALS
            and min(times[-_PATIENCE:]) > min(times[:-_PATIENCE]) * (1 - _WORTHWHILE)
            and self._ranker.gain() < _WORTHWHILE
        )

    @property
    def saving_us(self) -> float:
        """What more trials may take off the best time."""
        best = min(self._latencies, default=math.inf)
        return best * max(self._ranker.gain(optimism=1), 1e-3) if best < math.inf else 0

    def _proposals(self, seeds: list[Candidate]) -> Iterator[Candidate]:
        for candidate in seeds:
            if candidate not in self._taken:
                self._ranker.take(self._index[candidate])
                yield candidate
        for template in dict.fromkeys(c.template for c in self._candidates):
            if not any(candidate.template is template for candidate in self._taken):
                own = [index for c, index in self._index.items() if c.template is template]
                yield self._candidates[self._ranker.propose(own)]
        while self._ranker.remaining:
            yield self._candidates[self._ranker.propose()]

    def _neighbours(self, index: int) -> list[int]:
        centre = self._candidates[index]
        near = (Candidate(centre.template, config) for config in centre.config.neighbours())
        return [self._index[candidate] for candidate in near if candidate in self._index]
