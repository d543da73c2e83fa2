"""The driver's handle on the measuring worker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self, TypeVar

from tuner.measure import tasks
from tuner.measure.results import RETAKING_S, Built, Timing, TooBigError, WrongResultError
from tuner.ops import Workload, get_operator
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import MachineError
from tuner.search_db import Status
from tuner.search_db.faults import blames_machine
from tuner.workers.process import Worker, WorkerCrashError, WorkerTimeoutError

R = TypeVar("R")

_STATUSES: dict[type[Exception], Status] = {
    WrongResultError: Status.WRONG_RESULT,
    WorkerCrashError: Status.CRASH,
    WorkerTimeoutError: Status.TIMEOUT,
}
_SLOWEST_FLOPS = {"cuda": 1e11, "cpu": 2e8}  # a kernel slower than this counts as hung
# For glibc. Otherwise a CPU kernel that allocates its result would be timed with its page faults,
# against others that are given theirs.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class TrialError(RuntimeError):
    """A candidate failed, through its own fault."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Measurer:
    """Runs candidates in a worker process, and replaces it after any failure.

    A `TrialError` is the candidate's fault, and a `MachineError` is not.
    `quiet` is entered around the timing of CPU kernels, to keep other work off the cores.
    """

    def __init__(
        self,
        device: Device,
        *,
        index: int = 0,
        seed: int = 0,
        patience_s: float = 20,
        quiet: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._device, self._index, self._seed, self._patience_s = device, index, seed, patience_s
        self._quiet = quiet if device.target == "cpu" else nullcontext
        self._worker = Worker(_KEEP_FREED_MEMORY if device.target == "cpu" else None)
        self._prepared: Workload | None = None
        self._chore: Callable[[], bool] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.stop()

    @contextmanager
    def meanwhile(self, chore: Callable[[], bool]) -> Iterator[None]:
        """Fill the waits for a GPU with a chore that does a little, and says if it found work.

        On a CPU it is never called, since it would take a core from the kernels.
        """
        self._chore = None if self._device.target == "cpu" else chore
        try:
            yield
        finally:
            self._chore = None

    def prepare(self, workload: Workload) -> None:
        """Make a workload's operands and reference, or raise `TooBigError`."""
        if self._worker.running and self._prepared == workload:
            return
        self._prepared = None
        try:
            if not self._worker.running:
                self._worker.call(tasks.start, self._device, self._index)
            self._worker.call(
                tasks.prepare, workload, self._device, self._seed, meanwhile=self._chore
            )
        except TooBigError:
            raise
        except RuntimeError as error:
            self._worker.stop()
            kind = MachineError if blames_machine(str(error)) else RuntimeError
            raise kind(f"could not prepare the operands: {error}") from error
        self._prepared = workload

    def release(self) -> None:
        """Give the operands' memory back, and keep the worker."""
        self._prepared = None
        with suppress(RuntimeError):  # a worker that has died holds none
            if self._worker.running:
                self._worker.call(tasks.release)

    def verify(self, built: Built, workload: Workload) -> None:
        """Raise `TrialError` unless a kernel computes this workload correctly."""
        self.prepare(workload)
        self._run(workload, 1, tasks.verify, built)

    def time(self, built: Built, workload: Workload, best_us: float | None) -> Timing:
        """Time a verified kernel; briefly, if it is far slower than `best_us`."""
        self.prepare(workload)
        with self._quiet():
            return self._run(workload, 8, tasks.time_alone, built, best_us)

    def race(
        self, rivals: Sequence[Built], workload: Workload, seconds: float, enough: float = 0
    ) -> list[Timing]:
        """Time verified kernels against each other, interleaved, for about `seconds`.

        It ends early if the first rounds leave less noise than `enough`.
        """
        self.prepare(workload)
        with self._quiet():
            return self._run(
                workload, 8 * len(rivals), tasks.time_together, rivals, seconds, enough
            )

    def _run(self, workload: Workload, calls: int, task: Callable[..., R], *args: Any) -> R:
        flops = get_operator(workload.op).flops(workload)
        timeout = self._patience_s + calls * flops / _SLOWEST_FLOPS[self._device.target]
        attempt: Callable[..., R] = partial(tasks.attempt, task)
        if task is not tasks.verify and self._device.target == "cpu":
            timeout += RETAKING_S
        try:
            return self._worker.call(attempt, *args, timeout=timeout, meanwhile=self._chore)
        except MachineError:
            raise
        except RuntimeError as error:
            # Whatever went wrong may have damaged the operands or the CUDA context.
            self._worker.stop()
            if blames_machine(str(error)):
                raise MachineError(f"this machine could not run a kernel: {error}") from error
            raise TrialError(_STATUSES.get(type(error), Status.RUN_ERROR), str(error)) from error
