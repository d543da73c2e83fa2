"""A model's share of a database: the winners that it calls, and where a step's time goes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from tuner.checkpoints.source import is_gguf
from tuner.measure.memory import floor_us
from tuner.ops import Workload, get_operator
from tuner.reports.roofline import Roofline, peaks_of
from tuner.reports.tables.formats import Row
from tuner.runtime.lookup import nearest
from tuner.schedules.device import Device
from tuner.stored import readable
from tuner.workloads.entries import DECODING_M, WAYS, Entry, Request
from tuner.workloads.listing import model_entries, with_options
from tuner.workloads.models.model import Model
from tuner.workloads.models.steps import Step

_SHOWN_TOKENS = {"cuda": (1, 16, 2048), "cpu": (1, 16, 256)}
_SHOWN_KEYS = 1024


@dataclass(frozen=True)
class LayerTime:
    """Holds the microseconds of all of a layer's calls in a step. What is not known is None."""

    layer: str
    op: str
    calls: int
    winner_us: float | None
    rival_us: float | None
    limit_us: float | None
    rivals: frozenset[str] = frozenset()
    is_scaled: bool = False  # from the times of a nearby size


@dataclass(frozen=True)
class StepTime:
    device: str
    caption: tuple[str, ...]
    layers: list[LayerTime]


def _kind(workload: Workload) -> Workload:
    """Return all of a workload that stays the same from call to call."""
    return workload.resized(dict.fromkeys(get_operator(workload.op).request_sizes, 0))


def total(times: Iterable[float | None]) -> float | None:
    """Add times up, if all of them are known."""
    every = list(times)
    return None if None in every else sum(filter(None, every))


class ModelWinners:
    """Sets a model beside the winners of one device."""

    def __init__(self, request: Request, name: str, device: Device, rows: Sequence[Row]) -> None:
        self._request, self._name = replace(request, target=device.target), name
        self._device = device
        self._rows: defaultdict[Workload, dict[Workload, Row]] = defaultdict(dict)  # by kind
        for row in rows:
            if row["device"] == str(device) and (workload := readable(row)):
                self._rows[_kind(workload)][workload] = row
        self._layers: defaultdict[Workload, dict[str, list[Workload]]] = defaultdict(dict)
        for entry in model_entries(self._request, name):
            workload = entry.workload(device.target)
            self._layers[_kind(workload)].setdefault(entry.layer, []).append(workload)

    def rows(self) -> Iterator[Row]:
        """Yield the winners that a layer calls at some number of tokens, with those layers."""
        for kind, layers in self._layers.items():
            for workload, row in self._rows[kind].items():
                own = [layer for layer, listed in layers.items() if _is_among(workload, listed)]
                if own:
                    yield row | {"layers": list(filter(None, own))}

    def coverage(self) -> str:
        """Say how much is tuned of each way to run the model, since a user may want only one."""
        shares = []
        for way in ("patch",) if is_gguf(self._name) else self._request.via or WAYS:
            with suppress(ValueError):  # a note has said why it cannot be compiled
                entries = model_entries(replace(self._request, via=(way,)), self._name)
                listed = {entry.workload(self._device.target) for entry in entries}
                tuned = sum(self._serving(workload) is not None for workload in listed)
                shares.append(f"{tuned} of {len(listed)} workloads are tuned via {way}")
        return f"{self._name} on {self._device}: {', and '.join(shares)}"

    def steps(self, tokens: Sequence[int]) -> Iterator[StepTime]:
        """Time a step of each number of tokens, in each type and sparsity that was asked for."""
        asked = replace(self._request, ops=())
        if is_gguf(self._name):  # the file has matrices, and no steps
            return
        for dtype, sparsity in product(asked.dtypes or [""], asked.sparsities or [""]):
            request = replace(asked, dtypes=dtype.split(), sparsities=sparsity.split())
            model = Model(request, self._name)
            for step in (_step(model, m) for m in tokens or _SHOWN_TOKENS[request.target]):
                if layers := self._times(with_options(request, model.entries(step))):
                    caption = self._name, dtype, sparsity, str(step)
                    yield StepTime(str(self._device), caption, layers)

    def _serving(self, workload: Workload) -> tuple[Workload, Row] | None:
        rows = self._rows[_kind(workload)]
        near = nearest(workload, [tuned.shape for tuned in rows])
        return (near[0], rows[near[0]]) if near else None

    def _times(self, entries: Iterator[Entry]) -> list[LayerTime]:
        """Merge the calls of one layer, but never those that are tuned with those that are not."""
        groups = defaultdict(list)
        for time in map(self._time, entries):
            groups[time.layer, time.op, time.winner_us is None].append(time)
        return [
            LayerTime(
                layer, op, sum(time.calls for time in own),
                total(time.winner_us for time in own), total(time.rival_us for time in own),
                total(time.limit_us for time in own),
                frozenset().union(*(time.rivals for time in own)),
                any(time.is_scaled for time in own),
            )
            for (layer, op, _), own in groups.items()
        ]  # fmt: skip

    def _time(self, entry: Entry) -> LayerTime:
        workload, peaks = entry.workload(self._device.target), peaks_of(self._device)
        limit_us = entry.calls * Roofline.of(workload, peaks).floor_us if peaks else None
        untuned = LayerTime(entry.layer, entry.op.name, entry.calls, None, None, limit_us)
        if (found := self._serving(workload)) is None:
            return untuned
        tuned, row = found
        times = entry.calls * floor_us(workload) / floor_us(tuned)
        return replace(
            untuned,
            winner_us=times * row["latency_us"] + entry.calls * row["call_us"],
            rival_us=row["vendor_us"] and times * row["vendor_us"],
            rivals=frozenset(filter(None, [row["rival"]])),
            is_scaled=tuned != workload,
        )


def _is_among(workload: Workload, listed: Sequence[Workload]) -> bool:
    """A workload of one size is a layer's only if that is a multiple of the layer's width."""
    width = math.gcd(*(each.sizes[0][1] for each in listed))
    return len(workload.sizes) > 1 or workload.sizes[0][1] % width == 0


def _step(model: Model, tokens: int) -> Step:
    if model.decodes and tokens <= max(DECODING_M):
        return Step.decode(tokens, int(min(_SHOWN_KEYS, model.positions)))
    return Step.prefill(tokens, max(math.ceil(tokens / model.positions), 1))
