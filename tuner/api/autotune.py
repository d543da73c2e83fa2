"""`tuner.autotune`: the one place where a call may search."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from tuner.freshness import is_stale
from tuner.ops import Workload
from tuner.runtime.catalog import Catalog
from tuner.runtime.dispatch import DISPATCHER, FOR_CUSTOM_OPS, TUNE
from tuner.schedules import GENERATED, parse_backends
from tuner.schedules.device import Device
from tuner.schedules.toolchain.checks import check_tvm
from tuner.search.settings import Settings

if TYPE_CHECKING:
    from tuner.search.session import Session


@contextmanager
def autotune(
    trials: int | None = None, backends: str | Iterable[str] | None = None, *, seed: int = 0
) -> Iterator[None]:
    """Inside this block, on this thread, a call first tunes its workload if that is not yet tuned.

    `trials`, `backends` and `seed` are as in `tuner search`. The results go to the database.
    """
    settings = Settings(trials=trials, backends=parse_backends(backends, "backends"), seed=seed)
    seen: set[tuple[Catalog, Workload, Device]] = set()
    sessions: dict[tuple[Catalog, Device, int], Session] = {}
    block, owner = ExitStack(), threading.get_ident()

    def tune(catalog: Catalog, workload: Workload, device: Device, index: int) -> None:
        if (catalog, workload, device) in seen or _is_tuned(catalog, workload, device, settings):
            return
        check_tvm()
        from tuner.search.session import open_session
        from tuner.search.sweep import search_in

        seen.add((catalog, workload, device))
        if device.target == "cuda":
            torch.cuda.synchronize(index)  # queued work would be timed along with the trials
        # Workers take seconds to start, so they last for the block, but only on its own thread.
        with ExitStack() as briefly:
            kept, stack = (sessions, block) if threading.get_ident() == owner else ({}, briefly)
            if (key := (catalog, device, index)) not in kept:
                own = replace(settings, gpu_index=index)
                kept[key] = stack.enter_context(open_session(catalog.path, device, own, write=True))
            search_in(kept[key], [workload])
            kept[key].measurer.release()
        catalog.forget()
        DISPATCHER.forget()
        FOR_CUSTOM_OPS.forget()

    token = TUNE.set(tune)
    try:
        yield
    finally:
        TUNE.reset(token)
        owner = 0  # for a copy of the context that outlives the block
        block.close()


def _is_tuned(catalog: Catalog, workload: Workload, device: Device, settings: Settings) -> bool:
    """Whether this very shape has a fresh standing, from each named backend, or else of ours."""
    winner = catalog.winner(workload, device)
    standings = winner.standings if winner else []
    fresh = {standing.trial.backend for standing in standings if not is_stale(standing.trial)}
    return fresh >= (settings.backends or {GENERATED})
