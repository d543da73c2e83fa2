"""What follows from a workload and a device alone: its candidates, and their features."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.schedules.template import Template
from tuner.search import features
from tuner.search.ranker import as_matrix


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


@dataclass(frozen=True)
class Table:
    """A row for each of some generated candidates."""

    rows: dict[Candidate, int]
    names: list[str]  # of the knobs' columns, and then of the derived ones
    knobs: np.ndarray
    derived: np.ndarray
    estimates: np.ndarray  # as logs
    workload: Workload
    device: Device

    @classmethod
    def of(cls, candidates: Sequence[Candidate], workload: Workload, device: Device) -> Table:
        derived = [features.derived(candidate, workload, device) for candidate in candidates]
        knob_names, knobs = _named(list(map(features.of_knobs, candidates)))
        names, others = _named([own for own, _ in derived])
        rows = {candidate: row for row, candidate in enumerate(candidates)}
        estimates = np.array([estimate for _, estimate in derived])
        return cls(rows, [*knob_names, *names], knobs, others, estimates, workload, device)

    def including(self, candidates: Sequence[Candidate]) -> Table:
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self.rows]
        return Table.of([*self.rows, *new], self.workload, self.device) if new else self


@dataclass(frozen=True)
class Survey:
    """Each part is worked out once. For a GEMM on a GPU, that takes as long as a short race."""

    templates: Sequence[Template[Any]]
    workload: Workload
    device: Device

    @cached_property
    def candidates(self) -> list[Candidate]:
        return candidates_of(self.templates, self.workload, self.device)

    @cached_property
    def table(self) -> Table:
        ours = [candidate for candidate in self.candidates if candidate.generated]
        return Table.of(ours, self.workload, self.device)


def _named(rows: Sequence[Mapping[str, float]]) -> tuple[list[str], np.ndarray]:
    names = list(dict.fromkeys(itertools.chain(*rows)))
    return names, as_matrix(rows, names)
