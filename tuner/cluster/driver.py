"""Give jobs to the hosts' agents, and store what they report. A thread looks after each host."""

from __future__ import annotations

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from loguru import logger

from tuner.cluster import agent
from tuner.cluster.hosts import Host, HostLostError
from tuner.cluster.jobs import Jobs
from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.search.model.transfer_cache import transfer_batches
from tuner.search.outcomes import Outcome, Progress
from tuner.search.settings import Settings
from tuner.search_db import Database, KernelStore
from tuner.search_db.records import Batch, Mark

_REPORT_S = 0.5
_STARTS = 3  # of a host


def search(
    workloads: Sequence[Workload],
    hosts: Sequence[Host],
    path: Path,
    settings: Settings,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    started: float | None = None,
) -> dict[Device, list[Outcome]]:
    """Tune as `sweep.search` does, on every kind of device that the hosts have."""
    with Database(path, write=True) as database:
        database.check_writable()
    end = (started or time.monotonic()) + (settings.time_budget_s or math.inf)
    driver = _Driver(Jobs(workloads, len(hosts), end), path, settings, end, on_progress)
    driver.store.check_writable()
    threads = [threading.Thread(target=driver.serve, args=(host,), daemon=True) for host in hosts]
    try:
        with driver.store.in_use():
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    finally:
        driver.jobs.stop()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(4 * _REPORT_S)
    if driver.fatal or not driver.jobs.outcomes():
        raise (driver.fatal or driver.unfit)[0]
    return driver.jobs.outcomes()


class _Driver:
    def __init__(
        self,
        jobs: Jobs,
        path: Path,
        settings: Settings,
        end: float,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self.jobs, self.store = jobs, KernelStore(path)
        self.fatal: list[Exception] = []  # this machine's own errors, such as a full disk
        self.unfit: list[Exception] = []  # why hosts could not work
        self._path, self._settings, self._end, self._on_progress = path, settings, end, on_progress
        self._showing = threading.Lock()

    def serve(self, host: Host) -> None:
        try:
            for _ in range(_STARTS):
                try:
                    return self._serve_once(host)
                except HostLostError as error:
                    logger.warning("{} is lost ({}); its work will be done again", host.name, error)
                    self.unfit.append(ToolchainError(f"{host.name} is lost: {error}"))
                    if host.is_gone:
                        return None
                except _UnfitError as error:
                    logger.warning("{} cannot be used: {}", host.name, error)
                    return self.unfit.append(ToolchainError(f"{host.name}: {error}"))
                finally:
                    host.close()
        except Exception as error:
            self.fatal.append(error)
            self.jobs.stop()

    def _serve_once(self, host: Host) -> None:
        with _on_the_host():
            device, theirs = host.call(agent.start, host.seat, self._settings, self.store.folders)
        try:
            if theirs != agent.fingerprint():
                raise _UnfitError("its tir-tuner differs from this one; install the same")
            with Database(self._path, write=True) as database:
                link = _Link(host, device, database, self.store)
                while (taken := self.jobs.take(device))[0]:
                    self._run(link, *taken)
        finally:
            with contextlib.suppress(HostLostError):
                host.call(agent.stop)

    def _run(self, link: _Link, job: list[Workload], seconds: float | None) -> None:
        try:
            link.begin(job, seconds)
            while not self.jobs.stopped:
                report = link.drain()
                if report.outcomes is not None:
                    return self.jobs.finish(link.device, report.outcomes)
                if report.progress:
                    self._show(report.progress)
        except (HostLostError, _UnfitError) as error:
            self.jobs.lose(link.device, job, str(error))
            raise

    def _show(self, progress: Progress) -> None:
        left = None if self._end == math.inf else max(self._end - time.monotonic(), 0)
        with self._showing:
            done = self.jobs.done
            self._on_progress(replace(progress, done=done, worked=done, seconds_left=left))


class _UnfitError(Exception):
    """A host has no compiler, say, or no room on its disk."""


@contextlib.contextmanager
def _on_the_host() -> Iterator[None]:
    try:
        yield
    except HostLostError:
        raise
    except Exception as error:
        raise _UnfitError(str(error)) from error


class _Link:
    """Keeps an agent's database and kernels in step with the driver's."""

    def __init__(self, host: Host, device: Device, database: Database, store: KernelStore) -> None:
        self.device, self._host, self._database, self._store = device, host, database, store
        self._marks: dict[str, Mark] = {}  # by operator
        self._kernels: set[str | None] = {None}  # that the agent has

    def begin(self, job: Sequence[Workload], seconds: float | None) -> None:
        database, own = self._database, self.device.to_json()
        batches: list[Batch] = [database.batch(own, workload.to_json()) for workload in job]
        for op in {workload.op for workload in job}:
            since, self._marks[op] = self._marks.get(op, Mark()), database.mark()
            keys = database.changed(since, op=op, target=self.device.target)
            batches += transfer_batches(database, keys, self.device)
        finalists = (
            standing.trial.kernel
            for batch in batches
            for race in batch.confirmations * (batch.device["arch"] == own["arch"])
            for standing in race.standings
        )
        names = set(finalists) - self._kernels
        self._kernels |= names
        kernels = {name: library for name in names if (library := self._store.read(name))}
        with _on_the_host():
            self._host.call(agent.begin, job, seconds, batches, kernels)

    def drain(self) -> agent.Report:
        """Fetch a report, and store its kernels before the records that name them."""
        with _on_the_host():
            report = self._host.call(agent.report, _REPORT_S)
        for name, library in report.kernels.items():
            if re.fullmatch("[0-9a-f]{32}", name) and not self._store.find(name):
                self._store.add(name, library)
        self._kernels.update(report.kernels)
        if report.batches:
            self._database.merge(report.batches)
        for level, line in report.lines:
            logger.log(level, "{}: {}", self._host.name, line)
        return report
