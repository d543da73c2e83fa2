"""Picking, building and checking configs to borrow, all in processes apart from the caller's."""

import os
import queue
import threading
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, suppress
from pathlib import Path

from loguru import logger

from tuner.candidates import Candidate
from tuner.measure.measurer import Measurer, TrialError
from tuner.measure.results import Built
from tuner.ops import Workload
from tuner.runtime.borrowing.loans import Loan, Loans
from tuner.schedules import plain_template
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config
from tuner.schedules.toolchain.errors import CompileError
from tuner.speedups import call_us
from tuner.workers.compiler import CompilePool, check_toolchain, default_jobs
from tuner.workers.process import Worker

_RACE_S = 0.2
_IDLE_S = 5  # a model's misses come together, and workers take seconds to start
_MOST_JOBS = 3

_Request = tuple[Loans, Workload, int, Future[Loan]]


def _pick(database: Path, workload: Workload, device: Device) -> dict[Candidate, str]:
    """It runs in a worker, so that a server never imports XGBoost."""
    from tuner.search.picks import picks_from

    return picks_from(database, workload, device)


class _Workers(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._picker, self._is_interrupted = Worker({"CUDA_VISIBLE_DEVICES": ""}), False
        self._pools: dict[Path, CompilePool] = {}
        self._measurers: dict[tuple[Device, int], Measurer] = {}
        self.callback(self._picker.stop)

    def lend(self, loans: Loans, workload: Workload, index: int) -> Loan:
        if loan := loans.find(workload):  # another thread's request was ahead of this one
            return loan
        self._is_interrupted = False
        check_toolchain(loans.device)
        loans.check_writable(workload)
        picks = self._picker.call(_pick, loans.database, workload, loans.device)
        self._go_on()
        loan = self._check(picks, loans, workload, index) if picks else Loan(workload)
        self._go_on()
        loans.add(loan)
        return loan

    def interrupt(self) -> None:
        """From any thread. The interpreter's exit would wait for the compilers."""
        self._is_interrupted = True
        while self._pools:
            self._pools.popitem()[1].__exit__()

    def _go_on(self) -> None:
        if self._is_interrupted:
            raise InterruptedError("it was interrupted")

    def _check(
        self, picks: dict[Candidate, str], loans: Loans, workload: Workload, index: int
    ) -> Loan:
        device, folder = loans.device, loans.store.folders[0]
        if (pool := self._pools.get(folder)) is None:
            jobs = min(default_jobs(), _MOST_JOBS)
            pool = self._pools[folder] = self.enter_context(CompilePool(loans.store, jobs))
        builds = {pick: pool.build(pick, workload, device) for pick in picks}
        if (device, index) not in self._measurers:
            self._measurers[device, index] = self.enter_context(Measurer(device, index=index))
        measurer, right = self._measurers[device, index], []
        try:
            measurer.prepare(workload)
            for pick, build in builds.items():
                try:
                    measurer.verify(built := Built(pick, build.result()), workload)
                    right.append(built)
                except (CancelledError, CompileError, TrialError) as error:
                    self._go_on()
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
        self._lock = threading.Lock()
        self._workers: _Workers | None = None
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()

    def lend(self, loans: Loans, workload: Workload, index: int) -> Loan:
        """Make a loan on the GPU with this index or on the CPU, and add it to the `loans`."""
        loan: Future[Loan] = Future()
        with self._lock:
            if (workers := self._workers) is None:
                workers = _Workers()
                threading.Thread(target=self._serve, args=[workers], daemon=True).start()
                self._workers = workers
            self._requests.put((loans, workload, index, loan))
        try:
            return loan.result()
        except KeyboardInterrupt:
            workers.interrupt()
            raise

    def _serve(self, workers: _Workers) -> None:
        with workers:
            while request := self._next():
                loans, workload, index, loan = request
                try:
                    loan.set_result(workers.lend(loans, workload, index))
                except Exception as error:
                    loan.set_exception(error)

    def _next(self) -> _Request | None:
        with suppress(queue.Empty):
            return self._requests.get(timeout=_IDLE_S)
        with self._lock:
            if not self._requests.empty():
                return self._requests.get()
            self._workers = None
            return None


LENDER = Lender()
