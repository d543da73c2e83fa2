"""Transfer learning: what an operator's other workloads, on any device, say about a new one."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.schedules.device import Device
from tuner.schedules.vendor.baseline import Baseline
from tuner.search.model.cost_model import CostModel
from tuner.search.space import Table

Key = tuple[Device, Workload]

_FARTHEST, _NEAR = math.log(16.1), math.log(4.1)  # in any one size
_LOOKED_AT, _SEEDS = 24, 3
_WITNESSES = 3  # tuned workloads, one of them near, from which on the cost model is trusted
_VENDOR_WITNESSES, _VENDOR_KEPT, _VENDOR_WITHIN = 3, 4, 1.3


class TransferData:
    def __init__(self, device: Device) -> None:
        self.model, self._device = CostModel(), device
        self._leaders: dict[Key, list[Candidate]] = {}
        self._places = np.empty(0)  # of each of those, in a row
        self._codes: dict[object, int] = {}
        self._vendors: dict[Workload, dict[Candidate, float]] = defaultdict(dict)

    def add_trials(
        self, device: Device, workload: Workload, trials: Sequence[tuple[Candidate, float | None]]
    ) -> None:
        self.model.add(device, workload, (trial for trial in trials if trial[0].generated))
        if device == self._device:
            # A baseline never serves, so a vendor's config need not keep up with it.
            self._vendors[workload] |= {
                c: us or math.inf
                for c, us in trials
                if not c.generated and not isinstance(c.template, Baseline)
            }

    def add_winner(self, device: Device, workload: Workload, ranking: Sequence[Candidate]) -> None:
        if (device, workload) not in self._leaders:
            self._places = np.append(self._places, self._place(device, workload))
        self._leaders[device, workload] = [c for c in ranking if c.generated]

    def seeds(self, workload: Workload) -> list[Candidate]:
        """List the best generated kernels of the nearest workloads, where they suit this one."""
        return list(dict.fromkeys(best for _, best in self.neighbours(workload)))[:_SEEDS]

    def neighbours(self, workload: Workload) -> Iterator[tuple[Key, Candidate]]:
        """Yield the nearest workloads, each with its best generated kernel that suits this one."""
        device = self._device
        for key in itertools.islice(self._nearest(workload, _FARTHEST), _LOOKED_AT):
            taken = (c for c in self._leaders[key] if c.accepts(workload, device))
            best = next(taken, None)
            if best and not best.template.waste(best.config, workload, device):
                yield key, best

    def predicted(self, table: Table) -> np.ndarray:
        """Each row's log latency, up to a constant."""
        names = [*table.knobs.names, *table.derived.names]
        values = np.column_stack([table.knobs.values, table.derived.values])
        correction = self.model.correction(table.workload, table.device, names, values)
        return np.asarray(table.estimates + correction)

    def is_familiar(self, workload: Workload, coming: Iterable[Workload] = ()) -> bool:
        """Whether enough similar workloads have a generated kernel here, counting those to come."""
        alike = self._alike(workload, _FARTHEST)
        tuned = (other for other in alike if self._leaders[self._device, other])
        distances = [_distance(workload, other) for other in (*tuned, *coming)]
        return sum(own <= _FARTHEST for own in distances) >= _WITNESSES and min(distances) <= _NEAR

    def worthwhile(
        self, workload: Workload, vendors: Sequence[Candidate]
    ) -> tuple[list[Candidate], list[Candidate]]:
        """Return the vendors' configs that did well nearby, best first, and those never tried."""
        # A config that was tried alone beat nothing, yet would vouch for itself at any size.
        nearby = (self._vendors.get(other, {}) for other in self._alike(workload))
        witnesses = [own for own in nearby if len(own) > 1]

        def slowdowns_of(candidate: Candidate) -> list[float]:
            """List its times over the best vendor's at the nearest workloads, least first."""
            ratios = (own[candidate] / min(own.values()) for own in witnesses if candidate in own)
            return sorted(itertools.islice(ratios, _VENDOR_WITNESSES))

        slowdowns = {candidate: slowdowns_of(candidate) for candidate in vendors}
        known = sorted((c for c in vendors if slowdowns[c]), key=slowdowns.__getitem__)
        close = [c for c in known[1:_VENDOR_KEPT] if slowdowns[c][0] < _VENDOR_WITHIN]
        return [*known[:1], *close], [c for c in vendors if not slowdowns[c]]

    def _alike(self, workload: Workload, within: float = _NEAR) -> Iterator[Workload]:
        """Yield this device's tuned workloads of the same kind and similar size, nearest first."""
        for device, other in self._nearest(workload, within):
            if device == self._device and _kind(other) == _kind(workload):
                yield other

    def _nearest(self, workload: Workload, within: float) -> Iterator[Key]:
        """Yield tuned workloads, nearest first. This device's and this dtype's are preferred."""
        if not self._leaders:
            return iter(())
        keys = list(self._leaders)
        offsets = np.abs(self._places.reshape(len(keys), -1) - self._place(self._device, workload))
        device, kind, sparsity, settings = offsets[:, :4].T > 0
        apart = offsets[:, 4:]
        distances = apart.sum(axis=1)
        near = np.flatnonzero(apart.max(axis=1) <= within)
        near = near[np.argsort(distances[near], kind="stable")[:400]]
        distances = distances + (2 * kind + 0.2 * sparsity) + 0.01 * settings
        ordered = (keys[at] for at in near[np.lexsort((distances[near], device[near]))])
        return (key for key in ordered if key != (self._device, workload))

    def _place(self, device: Device, workload: Workload) -> list[float]:
        """Give a workload coordinates: a code for each discrete trait, then the sizes as logs."""
        traits = device, _kind(workload), workload.sparsity, workload.settings
        codes = [self._codes.setdefault(trait, len(self._codes)) for trait in traits]
        return [*codes, *(math.log(size) for _, size in workload.sizes)]


def _distance(one: Workload, other: Workload) -> float:
    """The log of the largest ratio of their sizes, or infinity if they are not of one kind."""
    if (one.op, _kind(one)) != (other.op, _kind(other)):
        return math.inf
    pairs = zip(one.sizes, other.sizes, strict=True)
    return max((abs(math.log(a / b)) for (_, a), (_, b) in pairs), default=0)


@lru_cache(1 << 13)
def _kind(workload: Workload) -> tuple[object, ...]:
    """Workloads of one kind run the same instructions."""
    narrow = DTYPES[workload.dtype].bits != 16 and workload.dtype
    return narrow, workload.sparsity == DENSE, workload.options.get("w_dtype")
