"""Choose a kernel for a workload from a database's winners, and load it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from tuner.candidates import Candidate, by_distance
from tuner.ops import Workload, get_operator
from tuner.runtime.plans import Choice
from tuner.schedules import TEMPLATES, parse_backends
from tuner.schedules.device import Device
from tuner.schedules.template import GeneratedTemplate, Template
from tuner.schedules.toolchain.errors import CompileError, ToolchainError
from tuner.schedules.toolchain.loader import load_kernel
from tuner.search_db import Database, KernelStore, Standing, Winner

REACH = 2  # a record serves sizes up to this many times its own, or this many times smaller


def capturing(device: Device) -> bool:
    """Whether a CUDA graph is being recorded, which is no time to compile or search."""
    return device.target == "cuda" and torch.cuda.is_current_stream_capturing()


class Catalog:
    """One database, as a server sees it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp: object = None
        self._families: dict[tuple[Workload, Device], list[Winner]] = {}
        self._unusable: set[str] = set()

    def stamp(self) -> object:
        """Changes when the database is written."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def forget(self) -> None:
        self._families.clear()

    def winners(self, workload: Workload, device: Device) -> list[Winner]:
        """The records that are near enough to serve a workload, nearest first."""
        if (stamp := self.stamp()) != self._stamp:
            self._stamp = stamp
            self.forget()
        family = workload.resized(dict.fromkeys(workload.shape, 0)), device
        if family not in self._families:
            match = workload.to_json() | device.to_json()
            del match["shape"]
            with Database(self.path) as database:
                self._families[family] = database.winners(**match)
        return by_distance(self._families[family], workload, REACH)

    def choose(
        self,
        workload: Workload,
        device: Device,
        suits: Callable[[Template[Any]], bool] = lambda template: True,
    ) -> Choice | None:
        """The best standing of the nearest record that can run; one that `suits` if any does."""
        standings = sorted(
            self._standings(workload, device),
            key=lambda pair: not suits(TEMPLATES[pair[1].trial.template]),
        )
        choices = (self._load(standing, tuned, workload, device) for tuned, standing in standings)
        return next(filter(None, choices), None)

    def _standings(self, workload: Workload, device: Device) -> Iterator[tuple[Workload, Standing]]:
        backends = parse_backends(os.environ.get("TUNER_BACKENDS"), "TUNER_BACKENDS")
        for relative in (workload, *get_operator(workload.op).kin(workload)):
            for winner in self.winners(relative, device):
                for standing in winner.standings:
                    template = TEMPLATES.get(standing.trial.template)
                    if template is None or template.is_yardstick(workload):
                        continue
                    if backends is None or template.backend in backends:
                        yield relative.resized(winner.workload["shape"]), standing

    def _load(
        self, standing: Standing, tuned: Workload, workload: Workload, device: Device
    ) -> Choice | None:
        trial, store = standing.trial, KernelStore(self.path)
        template, candidate = TEMPLATES[trial.template], Candidate.of(trial)
        if trial.uid in self._unusable or (
            candidate and not candidate.serves(workload, tuned, device)
        ):
            return None
        # The kernel that was verified keeps serving, stale or not, while it can be called.
        callable_as_built = (
            isinstance(template, GeneratedTemplate)
            and template.op == workload.op
            and trial.provenance.convention == template.convention
        )
        library = store.find(trial.kernel) if callable_as_built else None
        try:
            if candidate is None:
                # The knobs have changed, so only what was recorded is known of this kernel.
                if library is None or workload != tuned:
                    return None
                assert isinstance(template, GeneratedTemplate)
                function = template.adapted(load_kernel(library, device.target), workload)
                scratch = trial.scratch_bytes
            else:
                if candidate.generated and library is None:
                    library = store.find(candidate.kernel_name(workload, device))
                    if library is None and capturing(device):
                        return None
                    library = library or _compile(candidate, workload, device, store)
                function = candidate.load(workload, device, library)
                scratch = candidate.scratch_bytes(workload, device)
        except (ToolchainError, CompileError, OSError) as error:
            logger.warning("{}: cannot use {}: {}", tuned, trial.template, error)
            self._unusable.add(trial.uid)
            return None
        config = candidate.config.to_json() if candidate else trial.config
        return Choice(template, config, function, candidate, scratch, standing.latency_us)


@cache
def open_catalog(path: Path) -> Catalog:
    return Catalog(path)


def _compile(
    candidate: Candidate, workload: Workload, device: Device, store: KernelStore
) -> Path | None:
    """In another process, so that this one never holds TVM's compiler."""
    from tuner.workers.compiler import CompilePool, check_toolchain

    check_toolchain(device)
    store.check_writable()
    logger.info("{}: compiling {}, once", workload, candidate)
    with CompilePool(store, jobs=1) as pool:
        return pool.build(candidate, workload, device).result()
