"""What all the workloads of one search share: its settings, its workers and its database."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

import tuner
from tuner.candidates import Candidate
from tuner.freshness import recheck
from tuner.measure.measurer import Measurer, TrialError
from tuner.measure.results import TIMING_METHOD, Built, Timing
from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.schedules.identity import source_hash
from tuner.schedules.toolchain.errors import CompileError
from tuner.schedules.versions import package_version, template_versions
from tuner.search.model.transfer_cache import TransferCache
from tuner.search.settings import Settings
from tuner.search_db import Database, KernelStore, Provenance, Status, Trial
from tuner.workers.compiler import CompilePool, default_jobs


@dataclass(frozen=True)
class Session:
    device: Device
    settings: Settings
    database: Database
    store: KernelStore
    pool: CompilePool
    measurer: Measurer
    transfer: TransferCache
    _verified: set[tuple[Built, Workload]] = field(default_factory=set, init=False)

    def catch_up(self, workload: Workload) -> None:
        """Find out which of a workload's trials an upgrade has left fresh."""
        keys = self.device.to_json(), workload.to_json()
        recheck(((*keys, trial) for trial in self.database.trials(*keys)), self.pool)

    def build(self, candidate: Candidate, workload: Workload) -> Built:
        """Wait for a candidate's kernel, or raise `TrialError`."""
        try:
            return Built(candidate, self.pool.build(candidate, workload, self.device).result())
        except CompileError as error:
            raise TrialError(Status.COMPILE_ERROR, str(error)) from error

    def verify(self, built: Built, workload: Workload) -> None:
        """Raise `TrialError` unless it is right. The operands never change, so once is enough."""
        if (built, workload) not in self._verified:
            self.measurer.verify(built, workload)
            self._verified.add((built, workload))

    def measure(
        self, candidate: Candidate, workload: Workload, best_us: float | None
    ) -> float | TrialError:
        """Build, verify and time a candidate. Return its latency, or why it failed."""
        try:
            built = self.build(candidate, workload)
            self.verify(built, workload)
            return self.measurer.time(built, workload, best_us).latency_us
        except TrialError as error:
            logger.warning("{}: {} failed ({}): {}", workload, candidate, error.status, error)
            return error

    def race(
        self, candidates: Iterable[Candidate], workload: Workload, seconds: float
    ) -> dict[Candidate, Timing]:
        """Build each, verify it afresh and time them interleaved, or raise `TrialError`."""
        built = {c: self.build(c, workload) for c in dict.fromkeys(candidates)}
        for kernel in built.values():
            self.measurer.verify(kernel, workload)
        timings = self.measurer.race(list(built.values()), workload, seconds)
        return dict(zip(built, timings, strict=True))

    def record(
        self, candidate: Candidate, workload: Workload, outcome: float | TrialError
    ) -> Trial:
        """Commit a trial: its latency, or its failure."""
        trial = self.trial(candidate, workload, outcome)
        self.database.add_trial(self.device.to_json(), workload.to_json(), trial)
        return trial

    def trial(self, candidate: Candidate, workload: Workload, outcome: float | TrialError) -> Trial:
        template = candidate.template
        versions = measuring_versions() | template_versions(template)
        kernel = candidate.kernel_name(workload, self.device)
        if code := self.store.code_hash(kernel):
            versions["code"] = code
        failure = outcome if isinstance(outcome, TrialError) else None
        return Trial(
            backend=template.backend,
            template=template.name,
            config=candidate.config.to_json(),
            status=failure.status if failure else Status.OK,
            provenance=Provenance(source_hash(template), template.convention, versions),
            latency_us=None if isinstance(outcome, TrialError) else outcome,
            error=str(failure) if failure else None,
            scratch_bytes=candidate.scratch_bytes(workload, self.device),
            kernel=kernel,
        )


@contextmanager
def open_session(
    path: Path, device: Device, settings: Settings, write: bool, store: KernelStore | None = None
) -> Iterator[Session]:
    """No process starts until there is work for it, and none outlives the block."""
    store = store or KernelStore(path)
    with (
        Database(path, write) as database,
        store.in_use() if path.exists() else nullcontext(),
        start_workers(device, settings, store) as (pool, measurer),
    ):
        transfer = TransferCache(database, device)
        yield Session(device, settings, database, store, pool, measurer, transfer)


@contextmanager
def start_workers(
    device: Device, settings: Settings, store: KernelStore
) -> Iterator[tuple[CompilePool, Measurer]]:
    with (
        CompilePool(store, settings.jobs or default_jobs()) as pool,
        Measurer(
            device,
            index=settings.gpu_index,
            seed=settings.seed,
            patience_s=settings.patience_s,
            quiet=pool.paused,
        ) as measurer,
    ):
        yield pool, measurer


def measuring_versions() -> dict[str, str]:
    """Return the versions that every measurement depends on, whatever its kernel."""
    torch = package_version("torch") or "unknown"
    return {"tir-tuner": tuner.__version__, "timing": TIMING_METHOD, "torch": torch}
