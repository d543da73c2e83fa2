"""The trials of one workload: propose, compile ahead, verify, time, record."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from pathlib import Path

from loguru import logger

from tuner.candidates import Candidate
from tuner.measure.measurer import TrialError
from tuner.ops import Workload
from tuner.schedules import templates_of
from tuner.search.history import History
from tuner.search.session import Session
from tuner.search.settings import GENERATED_TRIALS
from tuner.search.space import Space, candidates_of


class Trials:
    """What is left of one workload's budget, and the candidates that are compiling for it."""

    def __init__(self, session: Session, workload: Workload) -> None:
        self.workload, self._session = workload, session
        self.history = History(session.database, workload, session.device)
        self._templates = templates_of(workload.op, session.settings.backends)
        self.candidates = candidates_of(self._templates, workload, session.device)
        self._tried = {c: t for c, t in self.history.fresh.items() if c.template in self._templates}
        self._queue: dict[Candidate, Future[Path | None]] = {}
        self.done = 0
        untried = [candidate for candidate in self.candidates if candidate not in self._tried]
        if session.settings.trials is None:
            left = max(GENERATED_TRIALS - sum(c.generated for c in self._tried), 0)
            self._most_generated = min(left, sum(c.generated for c in untried))
            self.planned = self._most_generated + sum(not c.generated for c in untried)
        else:
            # Ours and the vendors' each get a trial, even if the other kind has spent the budget.
            absent = {c.generated for c in untried} - {c.generated for c in self._tried}
            left = max(session.settings.trials - len(self._tried), len(absent))
            self._most_generated = self.planned = min(left, len(untried))

    def best_us(self, generated: bool) -> float | None:
        """The fastest trial so far of our kernels, or of the vendors'."""
        times = (t.latency_us for c, t in self._tried.items() if c.generated == generated)
        return min(filter(None, times), default=None)

    @property
    def tried_generated(self) -> bool:
        return any(candidate.generated for candidate in self._tried)

    @property
    def all_proposed(self) -> bool:
        return self.done + len(self._queue) >= self.planned

    @property
    def compiling(self) -> bool:
        return not all(build.done() for build in self._queue.values())

    def _compile_ahead(self) -> None:
        """Keep the pool busy; no further ahead, since the model learns from each trial."""
        session = self._session
        depth = min(
            session.pool.jobs + 1, max((session.settings.trials or GENERATED_TRIALS) // 2, 2)
        )
        while len(self._queue) < depth and not self.all_proposed:
            candidate = self._space.propose()
            assert candidate is not None
            self._queue[candidate] = session.pool.build(candidate, self.workload, session.device)

    def run(
        self, deadline: float, limit: float, after_trial: Callable[[], None], patient: bool
    ) -> None:
        """Measure until the plan is done or the `deadline` has passed.

        The first trial of ours, and of a vendor's, is waited for until the later `limit`.
        Unless `patient`, it returns once there is nothing to do but wait for the compilers.
        """
        while self.done < self.planned:
            self._compile_ahead()
            if (
                not patient
                and self.all_proposed
                and not any(b.done() for b in self._queue.values())
            ):
                return
            self._session.measurer.prepare(self.workload)
            untimed = {kind for kind in (True, False) if patient and self.best_us(kind) is None}
            lacking = {c: b for c, b in self._queue.items() if c.generated in untimed}
            wait_s = (limit if lacking else deadline) - time.monotonic()
            candidate = _first_built(lacking or self._queue, wait_s)
            if candidate is None:
                return
            self._measure(candidate)
            del self._queue[candidate]
            self.done += 1
            after_trial()

    def _measure(self, candidate: Candidate) -> None:
        session, workload = self._session, self.workload
        outcome: float | TrialError
        try:
            built = session.build(candidate, workload)
            session.measurer.verify(built, workload)
            best_us = self.best_us(candidate.generated)
            outcome = session.measurer.time(built, workload, best_us).latency_us
        except TrialError as error:
            logger.warning("{}: {} failed ({}): {}", workload, candidate, error.status, error)
            outcome = error
        trial = self._tried[candidate] = session.record(candidate, workload, outcome)
        self._space.observe(candidate, trial.latency_us)

    @cached_property
    def _space(self) -> Space:
        session = self._session
        searched = {candidate.template for candidate in self.candidates}
        seeds = [c for c in self.history.seeds() if c.template in searched]
        return Space(
            self.candidates,
            self.workload,
            session.device,
            self._tried,
            seeds,
            session.settings.seed,
            self._most_generated,
            {c for template in searched for c in session.built_for(template, self.workload)},
        )


def _first_built(
    builds: Mapping[Candidate, Future[Path | None]], seconds: float
) -> Candidate | None:
    """So that one slow compilation does not hold up the trials behind it."""
    if seconds <= 0:
        return None
    done = wait(builds.values(), min(seconds, 3600), FIRST_COMPLETED).done
    return next((candidate for candidate, build in builds.items() if build in done), None)
