"""A site: the layers of one kind, and whose kernels run them at each number of tokens."""

import math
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

_MARGIN = 0.99  # of the engine's time, which ours must be under

Run = Callable[[], Any]


@dataclass
class Case:
    """The same work by the engine and by us."""

    theirs: Run
    ours: Run
    outline: Run  # less work than `ours`, which calls the same workloads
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
        self.label, self.sizes = label, sizes
        self.won: set[int] = set()
        self.missed: set[Workload] = set()
        self.is_ours = lru_cache(1 << 14)(self._is_ours)
        self._cases, self._tolerance, self._rival = cases, tolerance, rival
        self._device, self._catalog = device_of(device), open_catalog(database_path())
        self._tuned: dict[int, dict[Workload, object]] = {}  # the kernels of each size

    def survey(self) -> None:
        """Find the sizes that are tuned, and count the others' misses."""
        self._tuned.clear()
        for size in self.sizes:
            called = (own for case in self._cases(size) for own in workloads_of(case.outline))
            kernels = {workload: self._kernel(workload) for workload in called}
            if all(kernels.values()):
                self._tuned[size] = kernels

    def decide(self, verdicts: Verdicts, stopwatch: Callable[[], Stopwatch]) -> None:
        if self._tuned:
            contenders = self.label, self._rival, self._tuned
            times = verdicts.times(contenders, lambda: self._race(stopwatch()))
            self.won = {size for size in self._tuned if _wins(times.get(str(size), []))}
        self.is_ours.cache_clear()

    def summary(self) -> str:
        """The sizes that are ours, such as `1-16, 2048+`."""
        spans = [[*run] for is_won, run in groupby(self.sizes, self.won.__contains__) if is_won]
        return ", ".join(
            f"{first}+" if last == self.sizes[-1] else f"{first}" + f"-{last}" * (last > first)
            for first, last in ((span[0], span[-1]) for span in spans)
        )

    def _is_ours(self, tokens: int, batch: int | None = None) -> bool:
        """Between two raced sizes ours must have won at both, and beyond the last, at that."""
        if not self.won or tokens < self.sizes[0]:
            return False
        above = min(bisect_left(self.sizes, tokens), len(self.sizes) - 1)
        size = self.sizes[above]
        if size not in self.won or (tokens < size and self.sizes[above - 1] not in self.won):
            return False
        resized = dict.fromkeys(_resized(own, tokens, batch) for own in self._tuned[size])
        return all([*map(self._kernel, resized)])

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
        for size in self._tuned:
            for case in self._cases(size):
                runs = {"engine": case.theirs}
                runs |= {"ours": case.ours} if self._agrees(case, size) else {}
                measured = stopwatch.times_us([*runs.values()], case.in_graph)
                times.setdefault(str(size), []).append(dict(zip(runs, measured, strict=True)))
        return times

    def _agrees(self, case: Case, size: int) -> bool:
        """It catches a weight that the engine has laid out in a way that we do not know."""
        if self._tolerance is None:
            return True
        ours, theirs = (case.comparable(run()).float() for run in (case.ours, case.theirs))
        if ours.shape == theirs.shape and (ours - theirs).norm() <= self._tolerance * theirs.norm():
            return True
        logger.warning("{}: our result for {} tokens is not the engine's", self.label, size)
        return False


def _wins(cases: Sequence[Mapping[str, float]]) -> bool:
    leads = [case.get("ours", math.inf) < _MARGIN * case.get("engine", 0) for case in cases]
    return bool(leads) and all(leads)


def _resized(workload: Workload, tokens: int, batch: int | None) -> Workload:
    names = get_operator(workload.op).request_sizes
    sizes = {"tokens" if "tokens" in names else names[0]: tokens}
    return workload.resized(sizes | ({"batch": batch} if batch else {}))
