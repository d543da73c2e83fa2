"""Picking, building and checking configs to borrow, all in processes apart from the caller's."""

import os
import queue
import threading
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path

from loguru import logger

from tuner.candidates import Candidate
from tuner.measure.measurer import Measurer, TrialError
from tuner.measure.results import Built
from tuner.ops import Workload
from tuner.runtime.borrowing.loans import Loan
from tuner.schedules import plain_template
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config
from tuner.schedules.toolchain.errors import CompileError
from tuner.search_db import KernelStore
from tuner.speedups import call_us
from tuner.workers.compiler import CompilePool, check_toolchain, default_jobs
from tuner.workers.process import Worker

_RACE_S = 0.2
_IDLE_S = 5  # a model's misses come together, and workers take seconds to start
_MOST_JOBS = 3

_Request = tuple[Path, Workload, Device, int, KernelStore]


def _pick(database: Path, workload: Workload, device: Device) -> dict[Candidate, str]:
    """It runs in a worker, so that a server never imports XGBoost."""
    from tuner.search.picks import picks_from

    return picks_from(database, workload, device)


class _Workers(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._picker = Worker({"CUDA_VISIBLE_DEVICES": ""})
        self._pools: dict[Path, CompilePool] = {}
        self._measurers: dict[tuple[Device, int], Measurer] = {}
        self.callback(self._picker.stop)

    def lend(
        self, database: Path, workload: Workload, device: Device, index: int, store: KernelStore
    ) -> Loan:
        check_toolchain(device)
        store.check_writable()
        if not (picks := self._picker.call(_pick, database, workload, device)):
            return Loan(workload)
        if (folder := store.folders[0]) not in self._pools:
            jobs = min(default_jobs(), _MOST_JOBS)
            self._pools[folder] = self.enter_context(CompilePool(store, jobs))
        builds = {pick: self._pools[folder].build(pick, workload, device) for pick in picks}
        if (device, index) not in self._measurers:
            self._measurers[device, index] = self.enter_context(Measurer(device, index=index))
        measurer, right = self._measurers[device, index], []
        try:
            measurer.prepare(workload)
            for pick, build in builds.items():
                try:
                    measurer.verify(built := Built(pick, build.result()), workload)
                    right.append(built)
                except (CompileError, TrialError) as error:
                    logger.warning("{}: {} is not borrowed: {}", workload, pick, error)
            if not right:
                return Loan(workload)
            plain = Built(Candidate(plain_template(workload.op), Config()), None)
            *ours, torchs = (
                t.latency_us for t in measurer.race([*right, plain], workload, _RACE_S)
            )
        finally:
            measurer.release()
        best = right[ours.index(min(ours))]
        beats_torch = min(ours) + call_us(device.target) < torchs
        return Loan(workload, best.candidate, best.library, picks[best.candidate], beats_torch)


class Lender:
    """Workers die with the thread that starts them, so it has one of its own while it is busy."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock, self._is_running = threading.Lock(), False
        self._requests: queue.SimpleQueue[tuple[_Request, Future[Loan]]] = queue.SimpleQueue()

    def lend(
        self, database: Path, workload: Workload, device: Device, index: int, store: KernelStore
    ) -> Loan:
        loan: Future[Loan] = Future()
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._serve, name="tuner-lender", daemon=True).start()
                self._is_running = True
            self._requests.put(((database, workload, device, index, store), loan))
        return loan.result()

    def _serve(self) -> None:
        with _Workers() as workers:
            while waiting := self._next():
                request, loan = waiting
                try:
                    loan.set_result(workers.lend(*request))
                except Exception as error:
                    loan.set_exception(error)

    def _next(self) -> tuple[_Request, Future[Loan]] | None:
        with suppress(queue.Empty):
            return self._requests.get(timeout=_IDLE_S)
        with self._lock:
            self._is_running = not self._requests.empty()
            return self._requests.get() if self._is_running else None


LENDER = Lender()
