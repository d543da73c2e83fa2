"""From a database's keys to live workloads and devices."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tuner.ops import Workload, stored_workload
from tuner.schedules.arch import arch_named
from tuner.schedules.device import (
    TARGETS,
    Device,
    cpu_device,
    cuda_device,
    missing_gpu,
    parse_target,
)
from tuner.search_db import Database
from tuner.search_db.records import Json, Mark
from tuner.search_db.shipped import shipped, shipped_devices


def readable(workload: Json) -> Workload | None:
    """None for a workload that this release does not know."""
    try:
        return stored_workload(workload)
    except (TypeError, ValueError):
        return None


def stored_device(stored: Json) -> Device:
    """With its architecture's shared memory, which a database does not store."""
    is_gpu = stored["target"] == "cuda"
    return Device(**stored, shared_bytes=arch_named(stored["arch"]).shared_bytes if is_gpu else 0)


def lending_table(op: str, device: Device) -> str | None:
    """The first card of this architecture whose shipped table has the operator, its own first."""
    cards = device.name, *(arch_named(device.arch).cards if device.target == "cuda" else ())
    for name in cards:
        if any((e.workload["op"], e.device["arch"]) == (op, device.arch) for e in shipped(name)):
            return name
    return None


def local_gpus() -> list[Device]:
    import torch

    return [] if missing_gpu() else [*map(cuda_device, range(torch.cuda.device_count()))]


def local_device(stored: Json) -> tuple[Device, int] | None:
    """This machine's device of that kind, and its index. A CPU can also run on fewer threads."""
    import torch

    threads = min(stored["units"], max(os.cpu_count() or 1, torch.get_num_threads()))
    devices = local_gpus() if stored["target"] == "cuda" else [cpu_device(threads)]
    return next(((d, at) for at, d in enumerate(devices) if d.to_json() == stored), None)


def known_devices(path: Path) -> set[Device]:
    """Those of a database, and those of the shipped tables."""
    with Database(path) as database:
        stored = [device for device, _ in database.changed(Mark())]
    return {Device(**device) for device in (*stored, *shipped_devices())}


def is_named(device: Json, text: str) -> bool:
    """Whether text in lower case is a part of a device's name, or all that listings print."""
    return text in device["name"].lower() or text == str(Device(**device)).lower()


def named_device(path: Path, name: str, target: str | None) -> Device:
    """The one stored or shipped device that has this in its name, whether or not it is here."""
    text, targets = name.strip().lower(), TARGETS if target is None else [parse_target(target)]
    stored = known_devices(path)
    found = [d for d in stored if is_named(d.to_json(), text) and d.target in targets]
    found = [device for device in found if text == str(device).lower()] or found
    if len(found) != 1:
        known = "; ".join(sorted(map(str, found or stored))) or "none"
        raise ValueError(
            f"--device {name!r} must name one device; {path} and the package have: {known}"
        )
    return (
        stored_device(found[0].to_json())
        if (local := local_device(found[0].to_json())) is None
        else local[0]
    )


@contextmanager
def with_shipped(
    path: Path, *device_names: str, wanted: Callable[[Json, Json], bool] = lambda *keys: True
) -> Iterator[Database]:
    """A database to read, with the shipped tables of those devices wherever it has no winner."""
    entries = (entry for name in set(device_names) for entry in shipped(name))
    with Database(path) as database:
        if batches := [own.batch for own in entries if wanted(own.device, own.workload)]:
            database.underlay(batches)
        yield database
