"""Search many workloads in turn, within one time budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

from loguru import logger

from tuner.candidates import best_standing
from tuner.measure.results import TooBigError
from tuner.ops import Workload
from tuner.schedules import GENERATED
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.search.confirmation import confirm
from tuner.search.history import History
from tuner.search.session import Session, open_session
from tuner.search.settings import Settings
from tuner.search.trials import Trials
from tuner.search_db import Winner
from tuner.workers.compiler import check_toolchain

_MOST_WAITING = 3


class Result(StrEnum):
    TUNED = "tuned"
    UNCHANGED = "already tuned"
    OUT_OF_TIME = "not reached"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    workload: Workload
    result: Result
    detail: str = ""


@dataclass(frozen=True)
class Progress:
    """The state of a sweep, after each trial."""

    workload: Workload
    done: float  # workloads, counting a part of this one
    worked: float  # the same, less those that needed no trials
    generated_us: float | None
    vendor_us: float | None
    seconds_left: float | None  # in the time budget


def search(
    workloads: Sequence[Workload],
    device: Device,
    path: Path,
    settings: Settings,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    started: float | None = None,
) -> list[Outcome]:
    """Tune each workload, resuming from what the database at `path` holds.

    The time budget counts from `started`, on `time.monotonic`'s clock, or else from now.
    """
    end = (started or time.monotonic()) + (settings.time_budget_s or math.inf)
    with open_session(path, device, settings, write=True) as session:
        return _Sweep(session, workloads, end, on_progress).run()


def search_in(session: Session, workloads: Sequence[Workload]) -> list[Outcome]:
    """As `search`, with workers that are already there, and no time budget."""
    return _Sweep(session, workloads, math.inf, lambda progress: None).run()


class _Sweep:
    def __init__(
        self,
        session: Session,
        workloads: Sequence[Workload],
        end: float,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._session, self._workloads, self._end = session, workloads, end
        self._on_progress = on_progress
        self._open: dict[int, Trials] = {}  # by position: begun, and not yet confirmed
        self._outcomes: dict[int, Outcome] = {}
        self._confirm_s = 1.0  # what the last confirmation took is kept back for the next
        self._worked = 0
        self._check_machine = cache(self._check)

    def run(self) -> list[Outcome]:
        """While a workload's last kernels compile, the next ones' trials go ahead."""
        for position in range(len(self._workloads)):
            self._attempt(self._begin, position)
            last = position == len(self._workloads) - 1
            for waiting, trials in list(self._open.items()):
                if last or not trials.compiling or len(self._open) > _MOST_WAITING:
                    self._attempt(self._finish, waiting)
        return [self._outcomes[position] for position in range(len(self._workloads))]

    def _attempt(self, step: Callable[[int], Outcome | None], position: int) -> None:
        workload = self._workloads[position]
        try:
            outcome = step(position)
        except TooBigError as error:
            outcome = Outcome(workload, Result.SKIPPED, str(error))
        except ToolchainError:
            raise
        except RuntimeError as error:
            outcome = Outcome(workload, Result.FAILED, str(error))
        if outcome is not None:
            level = "WARNING" if outcome.result in (Result.SKIPPED, Result.FAILED) else "INFO"
            logger.log(
                level, ": ".join(filter(None, (str(workload), outcome.result, outcome.detail)))
            )
            self._open.pop(position, None)
            self._outcomes[position] = outcome

    def _begin(self, position: int) -> Outcome | None:
        workload = self._workloads[position]
        trials = Trials(self._session, workload)
        if not trials.candidates:
            return Outcome(workload, Result.FAILED, "no template of these backends takes it")
        if not trials.planned and not trials.history.unconfirmed:
            return _verdict(trials, trials.history.winner, Result.UNCHANGED)
        if time.monotonic() >= self._end:
            return Outcome(workload, Result.OUT_OF_TIME, "the time budget is spent")
        self._check_machine()
        self._open[position] = trials
        self._report(trials)
        if self._end < math.inf:  # each has a share of the time to itself
            return self._finish(position)
        trials.run(math.inf, math.inf, lambda: self._report(trials), patient=False)
        return None

    def _finish(self, position: int) -> Outcome:
        session, trials, now = self._session, self._open[position], time.monotonic()
        deadline = now + (self._end - now) / (len(self._workloads) - position) - self._confirm_s
        trials.run(deadline, self._end, lambda: self._report(trials), patient=True)
        if not trials.done and not trials.history.unconfirmed:
            return Outcome(trials.workload, Result.OUT_OF_TIME, "the time budget is spent")
        now = time.monotonic()
        confirm(session, trials.workload)
        self._confirm_s = time.monotonic() - now
        self._worked += 1
        winner = History(session.database, trials.workload, session.device).winner
        return _verdict(trials, winner, Result.TUNED)

    def _report(self, trials: Trials) -> None:
        left = None if self._end == math.inf else max(self._end - time.monotonic(), 0)
        part = sum(each.done / max(each.planned, 1) for each in self._open.values())
        best = trials.best_us(generated=True), trials.best_us(generated=False)
        done = len(self._outcomes) + part
        self._on_progress(Progress(trials.workload, done, self._worked + part, *best, left))

    def _check(self) -> None:
        session = self._session
        session.database.check_writable()
        if session.settings.backends is None or GENERATED in session.settings.backends:
            check_toolchain(session.device)


def _verdict(trials: Trials, winner: Winner | None, success: Result) -> Outcome:
    """A workload has failed if it has no winner, or if every generated kernel tried has failed."""
    ours, theirs = (best_standing(winner, kind) if winner else None for kind in (True, False))
    if winner is None or (trials.tried_generated and ours is None):
        kind = "generated kernel" if winner else "trial"
        return Outcome(trials.workload, Result.FAILED, f"every {kind} failed; see `tuner db show`")
    times = (
        f"{name} {standing.latency_us:.1f} us"
        for name, standing in (("generated", ours), ("vendor", theirs))
        if standing
    )
    return Outcome(trials.workload, success, ", ".join(times))
