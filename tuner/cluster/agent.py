"""What runs on a host: an ordinary search, into a database of its own that the driver drains."""

import atexit
import math
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from loguru import logger

from tuner.cluster.hosts import Seat
from tuner.ops import Workload
from tuner.plugins import load_plugins
from tuner.schedules import TEMPLATES
from tuner.schedules.device import Device, cpu_device, cuda_device, find_device
from tuner.schedules.identity import source_hash
from tuner.schedules.toolchain.scratch import scratch_folder
from tuner.search.outcomes import Outcome, Progress
from tuner.search.session import open_session
from tuner.search.settings import Settings
from tuner.search.sweep import search_in
from tuner.search_db import Database, KernelStore
from tuner.search_db.records import Batch
from tuner.workers.compiler import default_jobs


@dataclass(frozen=True)
class Report:
    """Holds what has happened on a host since its last report."""

    batches: list[Batch]
    kernels: dict[str, bytes]
    lines: list[tuple[str, str]]  # of the log, with their levels
    progress: Progress | None
    outcomes: list[Outcome] | None  # once the job has ended


def fingerprint() -> list[str]:
    """Hash the templates. Trials from a host whose hashes differ would arrive stale.

    A declared operator travels with its workloads, so its templates cannot differ.
    """
    return sorted(source_hash(t) for t in TEMPLATES.values() if not t.fingerprint)


class _Agent:
    def __init__(self, device: Device, settings: Settings, shared: Sequence[Path]) -> None:
        self.held = ExitStack()
        self.path = self.held.enter_context(scratch_folder()) / "agent.db"
        self.store = KernelStore(self.path)
        self.store.folders = [self.store.folders[-1], *shared]
        with Database(self.path, write=True) as database:
            self.mark = database.mark()
        self.jobs: queue.SimpleQueue[tuple[Sequence[Workload], float]] = queue.SimpleQueue()
        self.ends: queue.SimpleQueue[list[Outcome] | Exception] = queue.SimpleQueue()
        self.lines: list[tuple[str, str]] = []
        self.sent: set[str] = set()  # kernels that the driver has
        self.progress: Progress | None = None
        # It must outlive the processes that it starts.
        threading.Thread(target=self._work, args=(device, settings), daemon=True).start()

    def _work(self, device: Device, settings: Settings) -> None:
        try:
            with open_session(self.path, device, settings, True, self.store) as session:
                while True:
                    workloads, end = self.jobs.get()
                    self.ends.put(search_in(session, workloads, end, self._note))
        except Exception as error:
            self.ends.put(error)

    def _note(self, progress: Progress) -> None:
        self.progress = progress


_agent: _Agent


def start(seat: Seat, settings: Settings, shared: Sequence[Path]) -> tuple[Device, list[str]]:
    """Start the agent, and return its device and fingerprint. It may read `shared` kernels."""
    global _agent
    load_plugins()
    device = find_device(seat.target)
    if seat.target == "cuda":
        device = cuda_device(seat.index)
    elif seat.threads:
        device = cpu_device(min(device.units, seat.threads))
    jobs = settings.jobs or max(min(default_jobs(), seat.threads or 1024) // seat.sharers, 1)
    _agent = _Agent(device, replace(settings, gpu_index=seat.index, jobs=jobs), shared)
    atexit.register(_agent.held.close)
    logger.remove()
    logger.add(
        lambda line: _agent.lines.append((line.record["level"].name, line.record["message"])),
        level="INFO",
    )
    return device, fingerprint()


def begin(
    workloads: Sequence[Workload],
    seconds: float | None,
    batches: Sequence[Batch],
    kernels: Mapping[str, bytes],
) -> None:
    """Start a job, with what the driver has learnt elsewhere."""
    end = time.monotonic() + (math.inf if seconds is None else seconds)
    with Database(_agent.path, write=True) as database:
        database.merge(batches)
        _agent.mark = database.mark()
    for name, library in kernels.items():
        _agent.store.add(name, library)
    _agent.sent.update(kernels)
    _agent.progress = None
    _agent.jobs.put((workloads, end))


def report(patience_s: float) -> Report:
    """Report as soon as the job ends, or else after `patience_s`."""
    try:
        outcomes = _agent.ends.get(timeout=patience_s)
    except queue.Empty:
        outcomes = None
    if isinstance(outcomes, Exception):
        raise outcomes
    with Database(_agent.path) as database:
        since, _agent.mark = _agent.mark, database.mark()
        batches = [database.batch(*key) for key in database.changed(since)]
    names = {trial.kernel for batch in batches for trial in batch.trials if trial.kernel}
    kernels = {
        name: library for name in names - _agent.sent if (library := _agent.store.read(name))
    }
    _agent.sent.update(kernels)
    lines = [_agent.lines.pop(0) for _ in range(len(_agent.lines))]
    return Report(batches, kernels, lines, _agent.progress, outcomes)


def stop() -> None:
    """Remove the agent's files, since its process is about to be killed."""
    _agent.held.close()
