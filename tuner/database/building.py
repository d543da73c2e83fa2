"""Compile the kernels that winners lack."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from tuner.candidates import Candidate, verified_kernel
from tuner.ops import OPERATORS, Workload
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import CompileError
from tuner.search_db import KernelStore, Trial, Winner
from tuner.stored import local_device, readable
from tuner.workers.compiler import CompilePool, default_jobs


@dataclass
class Builds:
    """Records which kernels were built, and what stood in the way of the others."""

    built: set[str] = field(default_factory=set)
    present: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    elsewhere: set[str] = field(default_factory=set)  # devices that this machine does not have
    unknown: int = 0  # winners whose workload or knobs this release does not know

    def notes(self) -> list[str]:
        lines = [f"{name} is not here, so its kernels cannot be built" for name in self.elsewhere]
        if self.unknown:
            lines.append(f"{self.unknown} winners no longer fit their templates; search them again")
        counts = f"{len(self.built)} kernels built, {len(self.present)} there already"
        return [*sorted(lines), counts + f", {len(self.failed)} failed" * bool(self.failed)]


def kernel_names(trial: Trial, workload: Workload, device: Device) -> list[str]:
    """List the names that dispatch looks for: the verified kernel, then today's build of it."""
    names, candidate = [verified_kernel(trial, workload)], Candidate.of(trial)
    if (
        candidate
        and candidate.template.op == workload.op
        and candidate.template.applies(workload, device)
    ):
        names.append(candidate.kernel_name(workload, device))
    return list(filter(None, names))


def build_winners(winners: Sequence[Winner], path: Path, jobs: int | None) -> Builds:
    """Build each template's best in each race. Dispatch rarely needs the others."""
    store, builds = KernelStore(path), Builds()
    waiting: dict[str, tuple[Workload, Candidate, Future[Path | None]]] = {}
    with store.in_use(), CompilePool(store, jobs or default_jobs()) as pool:
        for winner in winners:
            workload, local = readable(winner.workload), local_device(winner.device)
            if workload is None:
                builds.unknown += winner.workload["op"] in OPERATORS
                continue
            device, is_lost = local[0] if local else Device(**winner.device), False
            for trial in (standing.trial for standing in winner.leaders):
                names, candidate = kernel_names(trial, workload, device), Candidate.of(trial)
                if found := next((n for n in names if n in builds.present or store.find(n)), None):
                    builds.present |= {found} - waiting.keys()
                elif candidate and not candidate.generated:
                    continue
                elif candidate and not local:
                    builds.elsewhere.add(str(device))
                elif candidate and candidate.accepts(workload, device):
                    future = pool.build(candidate, workload, device)
                    waiting[names[-1]] = workload, candidate, future
                else:
                    is_lost = True
            builds.unknown += is_lost
        for number, (name, (workload, candidate, future)) in enumerate(waiting.items(), 1):
            try:
                future.result()
            except CompileError as error:
                logger.warning("{}: {} failed to compile: {}", workload, candidate, error)
                builds.failed.add(name)
            else:
                logger.info("[{}/{}] {}: built {}", number, len(waiting), workload, candidate)
                builds.built.add(name)
    return builds
