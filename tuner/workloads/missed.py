"""The workloads that calls have missed."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tuner.measure.memory import floor_us
from tuner.ops import Workload, get_operator
from tuner.runtime.lookup import Lookup, nearest
from tuner.schedules.device import Device
from tuner.search_db import Database
from tuner.search_db.location import misses_path
from tuner.search_db.records import Json
from tuner.stored import local_device, readable
from tuner.workloads.filters import Filter


def missed_workloads(
    path: Path, target: str, wanted: Filter, note: Callable[[str], None], here: Device | None
) -> list[Workload]:
    """List misses, costliest first. One that a costlier one's record would serve is left out."""
    lookup = Lookup(path)
    with Database(misses_path(path)) as database:
        misses = [miss for miss in database.misses() if wanted.matches(*miss[:2])]
    costs: Counter[Workload] = Counter()
    others: dict[str, None] = {}
    for device, stored, calls in misses:
        if device["target"] != target or (here and device != here.to_json()):
            others[str(Device(**device))] = None
        elif (workload := readable(stored)) and not _is_served(lookup, device, stored):
            costs[workload] += round(calls * floor_us(workload))
    for other in others:
        how = " or with those --threads" * (target == "cpu" and "thread" in other)
        note(f"the misses of {other} are left for a search on that device{how}")
    totals: Counter[Workload] = Counter()
    chosen: dict[Workload, list[Workload]] = {}  # by all that stays the same from call to call
    for workload, cost in costs.most_common():
        layer = workload.resized(dict.fromkeys(get_operator(workload.op).request_sizes, 0))
        peers = chosen.setdefault(layer, [])
        leader = next((peer for peer in peers if nearest(workload, [peer.shape])), workload)
        peers += [workload] * (leader is workload)
        totals[leader] += cost
    if not (counts := misses_path(path)).exists():
        note(f"{counts} does not exist, so it has no misses; check TUNER_MISSES and --db")
    elif not totals:
        note(f"{counts} has no misses that are left to tune here")
    return [workload for workload, _ in totals.most_common()]


def served_misses(path: Path) -> list[tuple[Json, Json]]:
    """List the misses that a record would now serve."""
    lookup = Lookup(path)
    with Database(misses_path(path)) as database:
        return [(d, w) for d, w, _ in database.misses() if _is_served(lookup, d, w)]


def forget_misses(path: Path, served: list[tuple[Json, Json]]) -> None:
    if served:
        with Database(misses_path(path), write=True) as database:
            database.forget_misses(served)


def _is_served(lookup: Lookup, device: Json, stored: Json) -> bool:
    workload, local = readable(stored), local_device(device)
    if workload is None or local is None:  # only the device itself knows which configs fit it
        return bool(workload and lookup.winner(workload, Device(**device)))
    return lookup.serving(workload, local[0]) is not None
