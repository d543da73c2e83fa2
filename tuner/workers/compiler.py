"""A pool of compiler processes that fills the kernel store."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from tuner.candidates import Candidate
from tuner.imports import import_lightly
from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.schedules.identity import code_hash
from tuner.schedules.template import GeneratedTemplate
from tuner.schedules.toolchain import checks, nvrtc
from tuner.schedules.toolchain.errors import CompileError, MachineError, ToolchainError
from tuner.schedules.toolchain.scratch import scratch_folder
from tuner.search_db import KernelStore
from tuner.search_db.faults import blames_machine
from tuner.search_db.kernels import with_code_hash
from tuner.workers.process import Worker

R = TypeVar("R")

_TIMEOUT_S = 300
# A compiler that can see a GPU opens a context on it, which takes 0.5 GB from the operands.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def default_jobs() -> int:
    """A process for each core, less those that drive and measure; each takes about 0.5 GB."""
    cores = len(os.sched_getaffinity(0))
    return min(cores if cores <= 4 else cores - 2, 32)


def check_toolchain(device: Device) -> None:
    """Raise `ToolchainError` now, rather than fail every trial for the machine's sake."""
    checks.check_tvm()
    checks.check_c_compiler()
    if device.target == "cuda":
        nvrtc.library()
        nvrtc.include_folders()


class CompilePool:
    """Builds each kernel once, however many workloads ask for it."""

    def __init__(self, store: KernelStore | None, jobs: int) -> None:
        """Without a store, it can only `trace`."""
        self.jobs = jobs
        self._store = store
        self._threads = ThreadPoolExecutor(jobs, "tuner-compile")
        self._own = threading.local()
        self._workers: list[Worker] = []
        self._futures: dict[str, Future[Path | None]] = {}
        self._closing = False
        self._held = ExitStack()
        # A killed worker leaves its temporary files behind, so they all go in here.
        self._temporary = self._held.enter_context(scratch_folder())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._signal(signal.SIGKILL)
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()
        self._held.close()

    def build(
        self, candidate: Candidate, workload: Workload, device: Device
    ) -> Future[Path | None]:
        """The kernel's file, or None for a vendor's kernel. A bad config raises `CompileError`."""
        name = candidate.kernel_name(workload, device)
        if (known := self._futures.get(name or "")) and not _deserves_another_try(known):
            return known
        future: Future[Path | None] = Future()
        assert self._store is not None
        found = self._store.find(name)
        if name is None or found:
            future.set_result(found)
            return future
        future = self._threads.submit(self._build, self._store, name, candidate, workload, device)
        self._futures[name] = future
        return future

    def trace(self, candidate: Candidate, workload: Workload, device: Device) -> Future[str]:
        """The hash of a generated kernel's code. Nothing is built."""
        return self._threads.submit(self._call, _code_hash, candidate, workload, device)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hold the compilers still, so that a CPU kernel is timed with every core to itself."""
        try:
            self._signal(signal.SIGSTOP)
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        for worker in list(self._workers):
            worker.signal(number)

    def _build(
        self,
        store: KernelStore,
        name: str,
        candidate: Candidate,
        workload: Workload,
        device: Device,
    ) -> Path:
        check_toolchain(device)
        store.check_writable()
        # Another process may have built it while it waited here.
        return store.find(name) or store.add(
            name, self._call(_compile, candidate, workload, device)
        )

    def _call(
        self, task: Callable[..., R], candidate: Candidate, workload: Workload, device: Device
    ) -> R:
        """Run a task in this thread's worker, and tell a config's faults from the machine's."""
        if not hasattr(self._own, "worker"):
            self._own.worker = Worker(_ENVIRONMENT | {"TMPDIR": str(self._temporary)})
            self._workers.append(self._own.worker)
        worker: Worker = self._own.worker
        if not worker.running:
            worker.call(os.nice, 5)  # measurement comes first
            if self._closing:  # the pool signalled its workers before this one existed
                raise CompileError("the pool has closed")
            try:
                worker.call(_import_compiler)
            except RuntimeError as error:
                raise ToolchainError(f"TVM did not start ({error}); run `tuner doctor`") from error
        try:
            return worker.call(task, candidate, workload, device, timeout=_TIMEOUT_S)
        except ToolchainError:
            raise
        except RuntimeError as error:
            if blames_machine(str(error)):
                raise MachineError(f"this machine could not compile: {error}") from error
            if device.target == "cuda" and "NVRTC" in str(error):
                worker.call(checks.check_nvrtc, device.arch)
            raise CompileError(str(error)) from error


def _deserves_another_try(build: Future[Path | None]) -> bool:
    return build.done() and isinstance(build.exception(), MachineError)


def _import_compiler() -> None:
    # TVM imports torch if it can, which would double this process's start-up time and memory.
    import_lightly("tuner.schedules.toolchain.build", "torch")
    import_lightly("tvm.contrib.tvmjs", "torch")  # which TVM would, at the first library's export


def _code_hash(candidate: Candidate, workload: Workload, device: Device) -> str:
    template, config = candidate.template, candidate.config
    assert isinstance(template, GeneratedTemplate)
    return code_hash(template, config, template.trace(config, workload, device), device)


def _compile(candidate: Candidate, workload: Workload, device: Device) -> bytes:
    from tuner.schedules.toolchain.build import build_library

    template, config = candidate.template, candidate.config
    assert isinstance(template, GeneratedTemplate)
    tir = template.trace(config, workload, device)
    code = code_hash(template, config, tir, device)
    return with_code_hash(build_library(template, tir, device), code)
