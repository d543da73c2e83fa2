"""Choose a kernel for a workload from a database's winners, and load it."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.runtime.lookup import Lookup, T
from tuner.runtime.plans import Choice, plain_choice
from tuner.schedules import GENERATED, TEMPLATES
from tuner.schedules.device import Device
from tuner.schedules.template import GeneratedTemplate, Template
from tuner.schedules.toolchain.errors import CompileError, MachineError, ToolchainError
from tuner.schedules.toolchain.loader import load_kernel
from tuner.search_db import Database, DatabaseError, KernelStore, Standing

_LOCK_WAIT_S = 2  # far longer than a search's commits take
_RETRY_S = 2  # after a database could not be read


def capturing(device: Device) -> bool:
    """Whether a CUDA graph is being recorded, which is no time to compile or search."""
    return device.target == "cuda" and torch.cuda.is_current_stream_capturing()


class Catalog(Lookup):
    """One database, as a server sees it. While that cannot be read, it has no records."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._unusable: set[str] = set()
        self._lacking: set[str] = set()  # what this machine lacks is said only once
        self.fault: str | None = None

    def stamp(self) -> object:
        """It also changes when a database that could not be read is due for another try."""
        return super().stamp(), self.fault and time.monotonic() // _RETRY_S

    def why_missed(self, workload: Workload, device: Device) -> str | None:
        if (
            not self.fault
            and os.environ.get("TUNER_DB", "").strip()
            and not os.path.exists(self.path)
        ):
            return "TUNER_DB names it, but nothing is there yet"
        return self.fault or super().why_missed(workload, device)

    def choose(
        self,
        workload: Workload,
        device: Device,
        suits: Callable[[Template[Any]], bool] = lambda template: True,
    ) -> Choice | None:
        """The best standing of the nearest record that can run; one that `suits` if any does."""
        choices = (self._first(workload, device, suits, suited) for suited in (True, False))
        choice = next(filter(None, choices), None)
        return choice and self.completed(choice, workload, device)

    def completed(self, choice: Choice, workload: Workload, device: Device) -> Choice:
        """With a stand-in, if its kernel takes a weight in a layout of its own."""
        if choice.template.derivation(workload):
            return replace(choice, stand_in=self.stand_in(workload, device))
        return choice

    def stand_in(self, workload: Workload, device: Device) -> Choice:
        """The best kernel that reads a weight's own memory, and takes a new shape at no cost."""

        def suits(template: Template[Any]) -> bool:
            return not (
                template.derivation(workload) or template.plans_each_shape(workload, device)
            )

        return self._first(workload, device, suits, True) or plain_choice(workload, device)

    def _first(
        self,
        workload: Workload,
        device: Device,
        suits: Callable[[Template[Any]], bool],
        suited: bool,
    ) -> Choice | None:
        choices = (
            self._load(offer.standing, offer.tuned, workload, device)
            for offer in self.offers(workload, device)
            if suits(TEMPLATES[offer.standing.trial.template]) == suited
        )
        return next(filter(None, choices), None)

    def _read(self, query: Callable[[Database], list[T]], wait_s: float = _LOCK_WAIT_S) -> list[T]:
        """Only the first call to meet a lock waits for it."""
        try:
            found = super()._read(query, 0 if self.fault else wait_s)
        except (DatabaseError, OSError) as error:
            if self.fault is None:
                logger.warning("calls run untuned for now: {}", error)
            self.fault = str(error)
            return []
        self.fault = None
        return found

    def _load(
        self, standing: Standing, tuned: Workload, workload: Workload, device: Device
    ) -> Choice | None:
        trial, store = standing.trial, KernelStore(self.path)
        template, candidate = TEMPLATES[trial.template], Candidate.of(trial)
        if trial.uid in self._unusable or (
            candidate and not candidate.serves(workload, tuned, device)
        ):
            return None
        library = self.built(trial, workload)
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
        except (MachineError, CompileError, OSError) as error:
            if not isinstance(error, ToolchainError) or str(error) not in self._lacking:
                is_lost = library is None and self.is_bundle and template.backend == GENERATED
                lost = " (the bundle lacks its kernel)" * is_lost
                logger.warning("{}: cannot use {}{}: {}", tuned, trial.template, lost, error)
            self._lacking.add(str(error))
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
