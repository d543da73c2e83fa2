"""The trials of one workload: propose, compile ahead, verify, time, record."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from pathlib import Path

from loguru import logger

from tuner.candidates import Candidate
from tuner.measure.measurer import TrialError
from tuner.search.history import History
from tuner.search.model.transfer import Experience
from tuner.search.proposer import Space
from tuner.search.session import Session
from tuner.search.settings import GENERATED_TRIALS
from tuner.search.space import Survey
from tuner.search_db.records import Batch, Trial

_BRIEF_DEPTH = 3  # kernels compiled ahead for a search that will soon stop
_UNSAVED_S = 0.5  # such a search commits its trials together, since a commit takes as long as one


class Trials:
    """What is left of one workload's budget, and the candidates that are compiling for it."""

    def __init__(self, session: Session, survey: Survey) -> None:
        self._session, self._survey, settings = session, survey, session.settings
        self.workload = workload = survey.workload
        self.history = History(session.database, workload, session.device)
        self._tried = {
            c: t for c, t in self.history.fresh.items() if c.template in survey.templates
        }
        self._queue: dict[Candidate, Future[Path | None]] = {}
        self._unsaved: list[Trial] = []
        self._saved_at = time.monotonic()
        self._stops_early = settings.stops_early
        self.done = self.planned = self._generated_left = 0
        # Whether finishing the plan leaves nothing for another default search to do.
        self.may_settle = self._stops_early and not (settings.backends or settings.templates)
        winner = self.history.winner
        if self.may_settle and winner and winner.settled and self.history.is_current:
            self.candidates = list(self._tried)
            return
        self.candidates = survey.candidates
        untried = [candidate for candidate in self.candidates if candidate not in self._tried]
        self._vendors = [candidate for candidate in untried if not candidate.generated]
        self._generated_left = len(untried) - len(self._vendors)
        self._vendors_turn = True
        if settings.trials is None:
            left = max(GENERATED_TRIALS - sum(c.generated for c in self._tried), 0)
            self._generated_left = min(left, self._generated_left)
            if self._vendors and self.is_brief:
                offered = [candidate for candidate in self.candidates if not candidate.generated]
                known, unknown = self._experience.worthwhile(workload, offered)
                self._vendors = [c for c in (*known, *unknown) if c not in self._tried]
            self.planned = self._generated_left + len(self._vendors)
        else:
            # Ours and the vendors' each get a trial, even if the other kind has spent the budget.
            absent = {c.generated for c in untried} - {c.generated for c in self._tried}
            self.planned = min(max(settings.trials - len(self._tried), len(absent)), len(untried))

    def best_us(self, generated: bool) -> float | None:
        """The fastest trial so far of our kernels, or of the vendors'."""
        times = (t.latency_us for c, t in self._tried.items() if c.generated == generated)
        return min(filter(None, times), default=None)

    @property
    def vendor_times(self) -> list[tuple[str, str, float]]:
        """The backend, the template and the time of each vendor's trial so far."""
        theirs = (trial for candidate, trial in self._tried.items() if not candidate.generated)
        return [(t.backend, t.template, t.latency_us) for t in theirs if t.latency_us]

    @property
    def tried_generated(self) -> bool:
        return any(candidate.generated for candidate in self._tried)

    @property
    def compiling(self) -> int:
        """How many of its kernels."""
        return sum(not build.done() for build in self._queue.values())

    @property
    def saving_us(self) -> float:
        """What the trials that are left may save."""
        return self._space.saving_us if self.done < self.planned else 0

    def _compile_ahead(self) -> None:
        """Keep the pool busy; no further ahead, since the model learns from each trial."""
        session = self._session
        depth = min(
            session.pool.jobs + 1, max((session.settings.trials or GENERATED_TRIALS) // 2, 2)
        )
        if self.is_brief:
            depth = min(depth, _BRIEF_DEPTH)
        while len(self._queue) < depth and self.done + len(self._queue) < self.planned:
            candidate = self._propose()
            self._queue[candidate] = session.pool.build(candidate, self.workload, session.device)

    @cached_property
    def is_brief(self) -> bool:
        """Whether its neighbours have taught the search enough to cut it short."""
        return self._stops_early and self._experience.knows(self.workload)

    def _propose(self) -> Candidate:
        """In turns: however small the budget, both kinds must get their share of it."""
        is_vendors = bool(self._vendors) and (self._vendors_turn or not self._generated_left)
        self._vendors_turn = not is_vendors
        if is_vendors:
            return self._vendors.pop(0)
        self._generated_left -= 1
        candidate = self._space.propose()
        assert candidate is not None
        return candidate

    def run(
        self,
        deadline: float,
        limit: float,
        after_trial: Callable[[], None],
        patient: bool,
        most: float = math.inf,
    ) -> None:
        """Measure until the plan or `most` trials are done, or the `deadline` has passed.

        The first trial of ours, and of a vendor's, is waited for until the later `limit`.
        Unless `patient`, it returns once there is nothing to do but wait for the compilers.
        """
        try:
            while self.done < min(self.planned, most):
                self._compile_ahead()
                if not patient and self.compiling == len(self._queue):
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
        finally:
            self._save()

    def _save(self) -> None:
        unsaved, self._unsaved, self._saved_at = self._unsaved, [], time.monotonic()
        if unsaved:
            keys = self._session.device.to_json(), self.workload.to_json()
            self._session.database.merge([Batch(*keys, unsaved, [])])

    def _measure(self, candidate: Candidate) -> None:
        session, workload = self._session, self.workload
        outcome: float | TrialError
        try:
            built = session.build(candidate, workload)
            session.verify(built, workload)
            kinds = (True, False) if self.is_brief else (candidate.generated,)
            best_us = min(filter(None, map(self.best_us, kinds)), default=None)
            outcome = session.measurer.time(built, workload, best_us).latency_us
        except TrialError as error:
            logger.warning("{}: {} failed ({}): {}", workload, candidate, error.status, error)
            outcome = error
        trial = self._tried[candidate] = session.trial(candidate, workload, outcome)
        self._unsaved.append(trial)
        if not self.is_brief or time.monotonic() > self._saved_at + _UNSAVED_S:
            self._save()
        if candidate.generated:
            self._space.observe(candidate, trial.latency_us)
            if self._stops_early and self._generated_left and self._space.settled:
                self.planned -= self._generated_left
                self._generated_left = 0

    @cached_property
    def _experience(self) -> Experience:
        return self._session.memory.experience(self.workload.op)

    @cached_property
    def _space(self) -> Space:
        seed, built = self._session.settings.seed, self._session.memory.built(self.workload)
        space = Space(self._survey.table, self._experience, seed, self.history.seeds(), built)
        for candidate, trial in self._tried.items():
            space.observe(candidate, trial.latency_us)
        return space


def _first_built(
    builds: Mapping[Candidate, Future[Path | None]], seconds: float
) -> Candidate | None:
    """So that one slow compilation does not hold up the trials behind it."""
    if seconds <= 0:
        return None
    done = wait(builds.values(), min(seconds, 3600), FIRST_COMPLETED).done
    return next((candidate for candidate, build in builds.items() if build in done), None)
