"""A site: the layers of one kind, and whose kernels run them at each number of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from tuner.integrations.engine.dry_run import workloads_of
from tuner.integrations.engine.timing import Stopwatch
from tuner.integrations.engine.verdicts import Times, Verdicts
from tuner.ops import Workload, get_operator
from tuner.runtime.catalog import open_catalog
from tuner.runtime.dispatch import device_of
from tuner.runtime.misses import count_miss
from tuner.schedules.template import TorchTemplate
from tuner.search_db import database_path

THEIRS = "engine"
_MARGIN = 0.99  # of the engine's time, which ours must be under

Run = Callable[[], Any]


@dataclass
class Case:
    """The same work by the engine, and by each of our ways."""

    theirs: Run
    ours: Mapping[str, Run]
    outlines: Mapping[str, Run] | None = None  # less work that calls the same workloads
    in_graph: bool = True  # as the engine would run it
    comparable: Callable[[Any], Tensor] = lambda result: result


class Site:
    def __init__(
        self,
        label: str,
        sizes: Sequence[int],
        cases: Callable[[int], Iterable[Case]],
        device: torch.device,
        tolerance: float | None,
        rival: object = None,
    ) -> None:
        """Results must agree within `tolerance` of their norm. `rival` names their kernel."""
        self.label, self.sizes, self.times = label, sizes, Times()
        self.chosen: dict[int, str] = {}  # our way, at the sizes where one has won
        self.missed: set[Workload] = set()
        self.way = lru_cache(1 << 14)(self._way)
        self._cases, self._tolerance, self._rival = cases, tolerance, rival
        self._device, self._catalog = device_of(device), open_catalog(database_path())
        self._tuned: dict[int, dict[str, list[Workload]]] = {}
        self._kernels: list[object] = []

    def survey(self) -> bool:
        """Find the ways that are tuned at each size, and say whether there are any."""
        self._tuned.clear()
        self._kernels.clear()
        for size in self.sizes:
            called: dict[str, list[Workload]] = {}
            for case in self._cases(size):
                for way, run in (case.outlines or case.ours).items():
                    called.setdefault(way, []).extend(workloads_of(run))
            for way, workloads in called.items():
                if all(kernels := [*map(self._kernel, workloads)]):
                    self._tuned.setdefault(size, {})[way] = workloads
                    self._kernels.append((size, way, workloads, kernels))
        return bool(self._tuned)

    def decide(self, verdicts: Verdicts, stopwatch: Callable[[], Stopwatch]) -> None:
        if self._tuned:
            contenders = self.label, self._rival, self._kernels
            self.times = verdicts.times(contenders, lambda: self._race(stopwatch()))
        fastest = {size: _fastest(self.times.get(str(size), [])) for size in self._tuned}
        self.chosen = {size: way for size, way in fastest.items() if way in self._tuned[size]}
        self.way.cache_clear()

    def summary(self) -> str:
        """The sizes that are ours, such as `1-16, 2048+`."""
        spans = [
            [*run] for is_ours, run in groupby(self.sizes, self.chosen.__contains__) if is_ours
        ]
        return ", ".join(
            f"{run[0]}+"
            if run[-1] == self.sizes[-1]
            else "-".join(map(str, sorted({run[0], run[-1]})))
            for run in spans
        )

    def _way(self, tokens: int, batch: int | None = None) -> str | None:
        """Between two raced sizes ours must have won at both, and beyond the last, at that."""
        if not self.chosen:
            return None
        above = min(bisect_left(self.sizes, tokens), len(self.sizes) - 1)
        size, below = self.sizes[above], self.sizes[max(above - 1, 0)]
        way = self.chosen.get(size)
        if not way or tokens < self.sizes[0] or (tokens < size and below not in self.chosen):
            return None
        resized = (_resized(own, tokens, batch) for own in self._tuned[size][way])
        return way if all([*map(self._kernel, dict.fromkeys(resized))]) else None

    def _kernel(self, workload: Workload) -> object:
        """What would run it, unless that is torch, which the engine has too. A miss is counted."""
        choice = self._catalog.choose(workload, self._device)
        if choice is None:
            self.missed.add(workload)
            count_miss(workload, self._device, self._catalog.path)
        if choice is None or isinstance(choice.template, TorchTemplate):
            return None
        return choice.template.name, choice.config

    def _race(self, stopwatch: Stopwatch) -> Times:
        times = Times()
        for size, ways in self._tuned.items():
            for case in self._cases(size):
                runs = {way: case.ours[way] for way in ways if self._agrees(case, way, size)}
                runs[THEIRS] = case.theirs
                measured = stopwatch.times_us([*runs.values()], case.in_graph)
                times.setdefault(str(size), []).append(dict(zip(runs, measured, strict=True)))
        return times

    def _agrees(self, case: Case, way: str, size: int) -> bool:
        """It catches a weight that the engine has laid out in a way that we do not know."""
        if self._tolerance is None:
            return True
        ours, theirs = (case.comparable(run()).float() for run in (case.ours[way], case.theirs))
        if ours.shape == theirs.shape and (ours - theirs).norm() <= self._tolerance * theirs.norm():
            return True
        logger.warning("{}: our result for {} tokens is not the engine's", self.label, size)
        return False


def _fastest(cases: Sequence[Mapping[str, float]]) -> str:
    """The fastest of the ways that beat the engine in every case."""
    totals = {
        way: sum(case[way] for case in cases)
        for way in (cases[0] if cases else ())
        if all(case.get(way, float("inf")) < _MARGIN * case.get(THEIRS, 0) for case in cases)
    }
    return min(totals, key=totals.__getitem__, default=THEIRS)


def _resized(workload: Workload, tokens: int, batch: int | None) -> Workload:
    names = get_operator(workload.op).request_sizes
    sizes = {"tokens" if "tokens" in names else names[0]: tokens}
    return workload.resized(sizes | ({"batch": batch} if batch else {}))
