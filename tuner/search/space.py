"""The candidates of one workload, in the order in which they are tried."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.schedules.template import Template
from tuner.search.ranker import Ranker
from tuner.search_db import Trial


def candidates_of(
    templates: Sequence[Template[Any]], workload: Workload, device: Device
) -> list[Candidate]:
    """Every config worth a trial."""
    found: list[Candidate] = []
    for last_resort in (False, True):
        if not any(candidate.generated for candidate in found):
            some = (template for template in templates if template.last_resort == last_resort)
            found += (Candidate(t, config) for t in some for config in t.configs(workload, device))
    return found


class Space:
    """The seeds, a config of each template, then the ranker's; and in turn with them, vendors'."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        workload: Workload,
        device: Device,
        tried: Mapping[Candidate, Trial],
        seeds: Iterable[Candidate],
        seed: int,
        most_generated: int,
        built: Iterable[Candidate],
    ) -> None:
        seeds = [candidate for candidate in seeds if candidate.generated]
        self._vendor = [c for c in candidates if not c.generated and c not in tried]
        self._generated = list(dict.fromkeys([*(c for c in candidates if c.generated), *seeds]))
        self._index = {candidate: index for index, candidate in enumerate(self._generated)}
        self._taken = set(tried)
        self._templates = list(dict.fromkeys(c.template for c in self._generated))
        features = [self._features(c, workload, device) for c in self._generated]
        free = [self._index[candidate] for candidate in built if candidate in self._index]
        self._ranker = Ranker(features, self._neighbours, seed, free)
        for candidate, trial in tried.items():
            self.observe(candidate, trial.latency_us)
        self._order = self._proposals(
            itertools.islice(self._generated_proposals(seeds), most_generated)
        )

    def propose(self) -> Candidate | None:
        """The next candidate, or None once all have been proposed."""
        candidate = next(self._order, None)
        if candidate is not None:
            self._taken.add(candidate)
        return candidate

    def observe(self, candidate: Candidate, latency_us: float | None) -> None:
        if candidate in self._index:
            self._ranker.observe(self._index[candidate], latency_us)

    def _proposals(self, generated: Iterator[Candidate]) -> Iterator[Candidate]:
        # However small the budget, both kinds must get their share of it.
        for candidate in self._vendor:
            yield candidate
            yield from itertools.islice(generated, 1)
        yield from generated

    def _generated_proposals(self, seeds: list[Candidate]) -> Iterator[Candidate]:
        for candidate in seeds:
            if candidate not in self._taken:
                self._ranker.take(self._index[candidate])
                yield candidate
        for template in self._templates:
            if not any(candidate.template is template for candidate in self._taken):
                yield self._generated[self._ranker.propose(self._of(template))]
        while self._ranker.remaining:
            yield self._generated[self._ranker.propose()]

    def _of(self, template: Template[Any]) -> list[int]:
        return [index for c, index in self._index.items() if c.template is template]

    def _features(self, c: Candidate, workload: Workload, device: Device) -> dict[str, float]:
        return {
            "template": self._templates.index(c.template),
            **c.config.features(),
            **c.template.features(c.config, workload, device),
        }

    def _neighbours(self, index: int) -> list[int]:
        centre = self._generated[index]
        near = (Candidate(centre.template, config) for config in centre.config.neighbours())
        return [self._index[candidate] for candidate in near if candidate in self._index]
