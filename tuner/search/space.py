"""A workload's search space on a device: its candidates, and their features."""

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
from tuner.search.model import features
from tuner.search.model.ranker import as_matrix

_PIECE = 32  # rows: about a millisecond of work


def candidates_of(
    templates: Sequence[Template[Any]], workload: Workload, device: Device
) -> list[Candidate]:
    """List every config worth a trial. Of our templates, only the first in precedence count."""
    found: list[Candidate] = []
    for precedence in sorted({template.precedence(device) for template in templates}):
        if not any(candidate.generated for candidate in found):
            some = (template for template in templates if template.precedence(device) == precedence)
            found += (Candidate(t, config) for t in some for config in t.configs(workload, device))
    return found


@dataclass(frozen=True)
class Columns:
    """Holds named features, with NaN where a row lacks one."""

    names: list[str]
    values: np.ndarray

    def extended(self, rows: Sequence[Mapping[str, float]]) -> Columns:
        names = list(dict.fromkeys(itertools.chain(self.names, *rows)))
        widening = (0, 0), (0, len(names) - len(self.names))
        widened = np.pad(self.values, widening, constant_values=np.nan)
        return Columns(names, np.vstack([widened, as_matrix(rows, names)]))


@dataclass(frozen=True)
class Table:
    """Holds a row of features for each generated candidate."""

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


class SearchSpace:
    """Lists candidates and computes features on demand, since a GPU's GEMM has very many."""

    def __init__(
        self, templates: Sequence[Template[Any]], workload: Workload, device: Device
    ) -> None:
        self.templates, self.workload, self._device = templates, workload, device
        self._table = Table.of([], workload, device)

    @cached_property
    def candidates(self) -> list[Candidate]:
        return candidates_of(self.templates, self.workload, self._device)

    @property
    def table(self) -> Table:
        self.advance(len(self._ours))
        return self._table

    def advance(self, rows: int = _PIECE) -> bool:
        """Work out a little more of the table, and say whether there is more to do."""
        done = len(self._table.rows)
        self._table = self._table.including(self._ours[done : done + rows])
        return done + rows < len(self._ours)

    @cached_property
    def _ours(self) -> list[Candidate]:
        return [candidate for candidate in dict.fromkeys(self.candidates) if candidate.generated]
