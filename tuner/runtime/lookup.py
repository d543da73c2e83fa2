"""Find the records that may serve a workload: a database's winners, and the shipped ones."""

import math
import operator
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from tuner.candidates import Candidate, verified_kernel
from tuner.ops import Workload, get_operator
from tuner.plugins import load_plugins
from tuner.schedules import TEMPLATES, parse_backends, plain_template
from tuner.schedules.device import Device
from tuner.search_db import Database, KernelStore, Standing, Trial, Winner
from tuner.search_db.bundles import bundle_format, check_format
from tuner.search_db.records import REACH
from tuner.search_db.schema import LOCK_WAIT_S
from tuner.search_db.shipped import Entry, shipped
from tuner.stored import lending_table, readable

T = TypeVar("T")


@dataclass(frozen=True)
class Offer:
    """A finalist of the workload `tuned`, whose race `winner` is."""

    tuned: Workload
    winner: Winner
    standing: Standing
    is_shipped: bool


class Lookup:
    """It reads the database again once that has been written."""

    def __init__(self, path: Path) -> None:
        load_plugins()
        self.path, self.is_bundle = path, bundle_format(path) is not None
        self._stamp: object = None
        self._shapes: dict[tuple[Workload, Device], list[dict[str, int]]] = {}
        self._winners: dict[tuple[Workload, Device], Winner | None] = {}
        self._built: dict[str | None, Path | None] = {}
        self._shipped: dict[tuple[Workload, Device], dict[Workload, Entry]] = {}

    def stamp(self) -> object:
        """Changes when the database is written."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def mark(self) -> object:
        """Changes when a search stores something, but not when misses are counted."""
        return self._read(lambda db: [db.mark()])

    def forget(self) -> None:
        self._shapes.clear()
        self._winners.clear()
        self._built.clear()

    def winner(self, workload: Workload, device: Device) -> Winner | None:
        """The database's own record of this very workload."""
        self._refresh()
        if (workload, device) not in self._winners:
            found = self._read(lambda db: db.winners(**workload.to_json(), **device.to_json()))
            self._winners[workload, device] = next(iter(found), None)
        return self._winners[workload, device]

    def has_winners(self, device: Device) -> bool:
        return any(self._read(lambda db: [db.has_winner(**device.to_json())]))

    def knows_architecture(self, op: str, device: Device) -> bool:
        """Whether the operator has a winner on any device of this architecture, shipped or not."""
        like = {"target": device.target, "arch": device.arch}
        is_stored = any(self._read(lambda db: [db.has_winner(op=op, **like)]))
        return is_stored or lending_table(op, device) is not None

    def offers(self, workload: Workload, device: Device) -> Iterator[Offer]:
        """In the order that dispatch tries them, whether or not they take the sizes."""
        backends = allowed_backends()
        for relative in (workload, *get_operator(workload.op).compatible_workloads(workload)):
            for tuned, winner, is_shipped in self._records(relative, device):
                for standing in _worth_offering(winner, tuned, workload, device):
                    template = TEMPLATES.get(standing.trial.template)
                    if template is None or template.is_baseline(workload):
                        continue
                    if backends is None or template.backend in backends:
                        yield Offer(tuned, winner, standing, is_shipped)

    def serving(self, workload: Workload, device: Device) -> Offer | None:
        """The first offer whose config takes the workload; None for a miss."""
        for offer in self.offers(workload, device):
            candidate = Candidate.of(offer.standing.trial)
            if candidate and candidate.serves(workload, offer.tuned, device):
                return offer
            # Its knobs have changed since, but its kernel is built.
            if (
                not candidate
                and offer.tuned == workload
                and self.built(offer.standing.trial, workload)
            ):
                return offer
        return None

    def why_missed(self, workload: Workload, device: Device) -> str | None:
        """A cause of a miss that is more than a workload that nobody has tuned."""
        if device.target != "cpu":
            return None
        kind = {"target": device.target, "name": device.name, "arch": device.arch}
        others = (replace(device, **d) for d in self._read(lambda db: db.devices(**kind)))
        counts = [d.units for d in others if d != device and next(self.offers(workload, d), None)]
        if not counts:
            return None
        return (
            f"it is tuned only for torch.set_num_threads({' or '.join(map(str, sorted(counts)))}),"
            f" and this process has {device.units}"
        )

    def built(self, trial: Trial, workload: Workload) -> Path | None:
        """A file that was found intact is not read again for each new size."""
        name = verified_kernel(trial, workload)
        if not (known := self._built.get(name)) or not known.exists():
            known = self._built[name] = KernelStore(self.path).find(name)
        return known

    def _read(self, query: Callable[[Database], list[T]], wait_s: float = LOCK_WAIT_S) -> list[T]:
        check_format(self.path)
        with Database(self.path, wait_s=wait_s, serving=True) as database:
            return query(database)

    def _refresh(self) -> None:
        if (stamp := self.stamp()) != self._stamp:
            self._stamp = stamp
            self.forget()

    def _records(
        self, workload: Workload, device: Device
    ) -> Iterator[tuple[Workload, Winner, bool]]:
        """Nearest first. Most calls stop at their own record, before any table is read."""
        self._refresh()
        near = self._tuned_shapes(workload, device)
        exact = self.winner(workload, device) if workload.shape in near else None
        if exact and exact.settled:
            yield workload, exact, False
        table = self._table(workload, device)
        shapes = near + [tuned.shape for tuned in table]
        for tuned in nearest(workload, shapes):
            own, given = self.winner(tuned, device), tuned in table and table[tuned].winner
            records = [(tuned, given, True)] if given else []
            if own and not (own is exact and own.settled):
                records.insert(bool(given and own.overlooks(given)), (tuned, own, False))
            yield from records

    def _tuned_shapes(self, workload: Workload, device: Device) -> list[dict[str, int]]:
        # One query answers for all the sizes up to the next power of two.
        octave = workload.resized(
            {name: 1 << size.bit_length() >> 1 for name, size in workload.sizes}
        )
        if (octave, device) not in self._shapes:
            bounds = {
                name: (low / reach, 2.0 * low * reach)
                for (name, low), reach in zip(octave.sizes, _reaches(workload), strict=True)
            }
            match = workload.to_json() | device.to_json()
            del match["shape"]
            self._shapes[octave, device] = self._read(lambda db: db.tuned_shapes(bounds, **match))
        return self._shapes[octave, device]

    def _table(self, workload: Workload, device: Device) -> dict[Workload, Entry]:
        """The shipped workloads that differ only in their sizes. A bundle holds all it serves."""
        kind = workload.resized(dict.fromkeys(workload.shape, 0))
        if (kind, device) not in self._shipped:
            keys = device.to_json(), kind.to_json()
            self._shipped[kind, device] = {
                known: entry
                for entry in ([] if self.is_bundle else shipped(device.name))
                if (entry.device, entry.workload | {"shape": kind.shape}) == keys
                and (known := readable(entry.workload))
            }
        return self._shipped[kind, device]


def allowed_backends() -> frozenset[str] | None:
    """Those that calls may use; None for all."""
    return parse_backends(os.environ.get("TUNER_BACKENDS"), "TUNER_BACKENDS")


def _worth_offering(
    winner: Winner, tuned: Workload, workload: Workload, device: Device
) -> Iterator[Standing]:
    """What a miss runs on is no tuning, if all that beat it at another size refuse this one."""
    plain = plain_template(workload.op).name
    for rank, standing in enumerate(winner.standings):
        faster = (Candidate.of(own.trial) for own in winner.standings[:rank])
        is_left_over = rank and tuned != workload and standing.trial.template == plain
        if not is_left_over or any(own and own.serves(workload, tuned, device) for own in faster):
            yield standing


def _reaches(workload: Workload) -> list[float]:
    own = get_operator(workload.op).reaches
    return [own.get(name, REACH) for name in workload.shape]


def nearest(workload: Workload, shapes: list[dict[str, int]]) -> list[Workload]:
    """Those that are near enough to serve it, by log distance."""
    near, reaches = {}, _reaches(workload)
    for shape in shapes:
        ratios = [max(size / shape[name], shape[name] / size) for name, size in workload.sizes]
        if all(map(operator.le, ratios, reaches)) and len(shape) == len(ratios):
            # On a tie the larger wins: its tiles cover the smaller problem.
            near[workload.resized(shape)] = math.prod(ratios), -math.prod(shape.values())
    return sorted(near, key=near.__getitem__)
