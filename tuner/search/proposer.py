"""The candidates of one workload, in the order in which they are tried."""

import math
from collections.abc import Iterable, Iterator

from tuner.candidates import Candidate
from tuner.search.model.ranker import Ranker
from tuner.search.model.transfer import TransferData
from tuner.search.space import Table


class Proposer:
    """Proposes the seeds first, then one config of each template, and then the ranker's choices."""

    def __init__(
        self,
        table: Table,
        transfer: TransferData,
        trusts_model: bool,
        seed: int,
        seeds: Iterable[Candidate] = (),
        built: Iterable[Candidate] = (),
    ) -> None:
        workload, templates = table.workload, {candidate.template for candidate in table.rows}
        seeds = [c for c in (*seeds, *transfer.seeds(workload)) if c.template in templates]
        table = table.including(seeds)
        self._candidates, self._index = list(table.rows), table.rows
        self._taken: set[Candidate] = set()
        self.latencies: list[float] = []  # in the trials' order; a failure is infinite
        self.trusts_model = trusts_model

        parts, prior = (table.knobs.values, table.derived.values), transfer.predicted(table)
        free = [self._index[candidate] for candidate in built if candidate in self._index]
        self.ranker = Ranker(*parts, prior, self._neighbours, seed, free, trusts_model)
        self._order = self._proposals(seeds)

    def propose(self) -> Candidate | None:
        """Return the next candidate, or None once all have been proposed."""
        candidate = next(self._order, None)
        if candidate is not None:
            self._taken.add(candidate)
        return candidate

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        self._taken.add(candidate)
        if candidate in self._index:
            self.ranker.observe(self._index[candidate], latency_us)
            self.latencies.append(latency_us or math.inf)

    @property
    def saving_us(self) -> float:
        """Predict the microseconds that more trials may take off the best time."""
        best = min(self.latencies, default=math.inf)
        return best * max(self.ranker.gain(optimism=1), 1e-3) if best < math.inf else 0

    def _proposals(self, seeds: list[Candidate]) -> Iterator[Candidate]:
        for candidate in seeds:
            if candidate not in self._taken:
                self.ranker.take(self._index[candidate])
                yield candidate
        for template in dict.fromkeys(c.template for c in self._candidates):
            if not any(candidate.template is template for candidate in self._taken):
                own = [index for c, index in self._index.items() if c.template is template]
                yield self._candidates[self.ranker.propose(own)]
        while self.ranker.remaining:
            yield self._candidates[self.ranker.propose()]

    def _neighbours(self, index: int) -> list[int]:
        centre = self._candidates[index]
        near = (Candidate(centre.template, config) for config in centre.config.neighbours())
        return [self._index[candidate] for candidate in near if candidate in self._index]
