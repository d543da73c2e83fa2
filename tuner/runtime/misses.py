"""Calls that no record serves: warned of once, and counted off the calling thread."""

import atexit
import os
import shlex
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from loguru import logger

from tuner.ops import Workload, get_operator
from tuner.ops.core.workload import format_pairs, format_shape
from tuner.ops.declared.op import DeclaredOperator
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.schedules.device import Device
from tuner.search_db import Database, DatabaseError, LockedError
from tuner.search_db.bundles import bundle_format
from tuner.search_db.location import misses_path

_FLUSH_AFTER_S = 5
_LOCK_WAIT_S = 10  # which may hold up the process's exit


class MissError(RuntimeError):
    """A call had no tuned kernel, and TUNER_ON_MISS is `error`."""


class MissWarning(UserWarning):
    """A call had no tuned kernel, and ran a borrowed config or on torch."""


def miss_policy() -> str:
    """TUNER_ON_MISS: `warn`, `error` or `ignore`."""
    text = os.environ.get("TUNER_ON_MISS", "")
    policy = text.strip().lower() or "warn"
    if policy not in ("warn", "error", "ignore"):
        raise ValueError(f"TUNER_ON_MISS is {text!r}; it must be warn, error or ignore")
    return policy


class _Ledger:
    def __init__(self) -> None:
        self._warned: set[object] = set()
        self.reset()

    def reset(self) -> None:
        """A forked child has neither its parent's timer nor any claim to its counts."""
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._counts: defaultdict[Path, Counter[tuple[Device, Workload]]] = defaultdict(Counter)

    def first_time(self, key: object) -> bool:
        with self._lock:
            new = key not in self._warned
            self._warned.add(key)
        return new

    def count(self, path: Path, key: tuple[Device, Workload], calls: int = 1) -> None:
        with self._lock:
            if not self._counts:
                timer = threading.Timer(_FLUSH_AFTER_S, self.flush)
                timer.daemon = True
                with suppress(RuntimeError):  # no thread starts once the process is exiting
                    timer.start()
            self._counts[path][key] += calls

    def flush(self) -> None:
        """Write the counts. Serving goes on if they cannot be written."""
        with self._writing:  # at exit, wait for the timer's write
            with self._lock:
                counts, self._counts = self._counts, defaultdict(Counter)
            for path, calls in counts.items():
                try:
                    with Database(path, write=True, wait_s=_LOCK_WAIT_S, serving=True) as database:
                        database.add_misses(
                            (device.to_json(), workload.to_json(), count)
                            for (device, workload), count in calls.items()
                        )
                except LockedError:
                    for key, count in calls.items():  # for the next write
                        self.count(path, key, count)
                except (DatabaseError, OSError) as error:
                    if self.first_time(path):
                        logger.warning("misses are not counted; set TUNER_MISSES ({})", error)


_LEDGER = _Ledger()
flush_misses = _LEDGER.flush
atexit.register(flush_misses)
os.register_at_fork(after_in_child=_LEDGER.reset)


def search_command(workload: Workload, device: Device) -> str:
    command = f"tuner search --target {device.target} -op {workload.op}"
    command += f" --shape {format_shape(workload.shape)} --dtype {workload.dtype}"
    if workload.sparsity != DENSE:
        command += f" --sparsity {workload.sparsity}"
    if workload.options:
        command += f" --option {shlex.quote(format_pairs(workload.options, ','))}"
    return command + f" --threads {device.units}" * (device.target == "cpu")


def search_misses_command(database: Path) -> str:
    """A bundle is not searched in, so its misses are tuned into the user's own database."""
    counts, is_bundle = misses_path(database), bundle_format(database) is not None
    prefix = f"TUNER_MISSES={shlex.quote(str(counts))} " * (is_bundle or counts != database)
    return f"{prefix}tuner search --misses" + f" --db {shlex.quote(str(database))}" * (
        not is_bundle
    )


def count_miss(workload: Workload, device: Device, database: Path) -> None:
    """Count a workload that was wanted, though no call has run untuned for it."""
    _LEDGER.count(misses_path(database), (device, workload))


def miss_reporter(
    workload: Workload, device: Device, database: Path, cause: str | None, borrows: bool = False
) -> Callable[[], None]:
    """What to call at each miss of this workload: it counts, and warns or raises."""
    path, key = misses_path(database), (device, workload)
    command = search_command(workload, device)
    allowed = os.environ.get("TUNER_BACKENDS")
    message = f"no tuned kernel for {workload} on {device} in {database}"
    message += f" with TUNER_BACKENDS={allowed}" if allowed else ""
    message += f" ({cause})" if cause else ""
    is_declared = isinstance(get_operator(workload.op), DeclaredOperator)
    advice = f"run `{command}`" + " with its module in TUNER_PLUGINS" * is_declared
    # One warning covers every batch size of a layer.
    layer = workload.resized(dict.fromkeys(get_operator(workload.op).request_sizes, 0))
    warned, instead = False, "a borrowed config" if borrows else "on torch"

    def report() -> None:
        nonlocal warned
        policy = miss_policy()
        _LEDGER.count(path, key)
        if policy == "error":
            raise MissError(f"{message}; {advice}")
        if policy == "warn" and not warned:
            warned = True
            if _LEDGER.first_time((database, device, layer)):
                text = f"{message}, so it runs {instead}; {advice}"
                warnings.warn(text, MissWarning, stacklevel=6)

    return report
