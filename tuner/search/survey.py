"""What follows from a workload and a device alone: its candidates, and their features."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
class Columns:
    """Named features, with NaN for what a row lacks."""

    names: list[str]
    values: np.ndarray

    def extended(self, rows: Sequence[Mapping[str, float]]) -> Columns:
        names = list(dict.fromkeys(itertools.chain(self.names, *rows)))
        widening = (0, 0), (0, len(names) - len(self.names))
        widened = np.pad(self.values, widening, constant_values=np.nan)
        return Columns(names, np.vstack([widened, as_matrix(rows, names)]))


@dataclass(frozen=True)
class Table:
    """A row for each of some generated candidates."""

    rows: dict[Candidate, int]
    knobs: Columns
    derived: Columns
    estimates: np.ndarray  # as logs
    workload: Workload
    device: Device

    @classmethod
    def of(cls, candidates: Sequence[Candidate], workload: Workload, device: Device) -> Table:
        empty = Columns([], as_matrix([], []))
        return cls({}, empty, empty, np.empty(0), workload, device).including(candidates)

    def including(self, candidates: Sequence[Candidate]) -> Table:
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self.rows]
        derived = [features.derived(candidate, self.workload, self.device) for candidate in new]
        return replace(
            self,
            rows=self.rows | {candidate: row for row, candidate in enumerate(new, len(self.rows))},
            knobs=self.knobs.extended(list(map(features.of_knobs, new))),
            derived=self.derived.extended([own for own, _ in derived]),
            estimates=np.append(self.estimates, [estimate for _, estimate in derived]),
        )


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
