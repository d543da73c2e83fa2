"""The trials of one workload: propose, compile ahead, verify, time, record."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cache, cached_property, partial
from pathlib import Path

from tuner.candidates import Candidate
from tuner.schedules import plain_template
from tuner.search.budget import Budget
from tuner.search.history import History
from tuner.search.proposer import Proposer
from tuner.search.session import Session
from tuner.search.space import SearchSpace
from tuner.search_db.records import Batch, Status, Trial

_UNSAVED_S = 0.5  # a search that stops early batches its commits, each as slow as a trial


class Trials:
    """Runs the trials that one workload's budget allows, while their kernels compile ahead."""

    def __init__(self, session: Session, space: SearchSpace) -> None:
        self._session, self._space = session, space
        self.workload = workload = space.workload
        self.history = History(session.database, workload, session.device)
        self._tried = {c: t for c, t in self.history.fresh.items() if c.template in space.templates}
        self._queue: dict[Candidate, Future[Path | None]] = {}
        self._unsaved: list[Trial] = []
        self._saved_at = time.monotonic()
        self._transfer = cache(partial(session.transfer.load, workload.op))
        self.budget = Budget(session.settings, workload, self._transfer)
        self.candidates = list(self._tried)
        if not self.budget.is_already_final(self.history):
            self.candidates = space.candidates
            self.budget.plan(self.candidates, self._tried)

    def best_us(self, generated: bool) -> float | None:
        """Return the fastest time so far of our kernels, or of the vendors'."""
        times = (t.latency_us for c, t in self._tried.items() if c.generated == generated)
        return min(filter(None, times), default=None)

    @property
    def vendor_times(self) -> list[tuple[str, str, float]]:
        """List the backend, the template and the time of each vendor's trial so far."""
        theirs = (trial for candidate, trial in self._tried.items() if not candidate.generated)
        return [(t.backend, t.template, t.latency_us) for t in theirs if t.latency_us]

    @property
    def tried_generated(self) -> bool:
        return any(candidate.generated for candidate in self._tried)

    @property
    def are_all_wrong(self) -> bool:
        """Whether torch too ran and gave a wrong result, which puts the reference in doubt."""
        statuses = {trial.status for trial in self._tried.values()}
        has_torch = any(c.template is plain_template(self.workload.op) for c in self._tried)
        return has_torch and statuses == {Status.WRONG_RESULT}

    @property
    def compiling(self) -> int:
        """Count the queued kernels that are still compiling."""
        return sum(not build.done() for build in self._queue.values())

    @property
    def saving_us(self) -> float:
        """Predict the microseconds that the remaining trials may save."""
        return 0 if self.budget.is_spent else self._proposer.saving_us

    def _compile_ahead(self) -> None:
        session, budget = self._session, self.budget
        depth = min(budget.compile_ahead(session.pool.jobs), budget.planned - budget.done)
        while len(self._queue) < depth:
            candidate = budget.take_vendor() or self._proposer.propose()
            assert candidate is not None
            self._queue[candidate] = session.pool.build(candidate, self.workload, session.device)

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
            while self.budget.done < min(self.budget.planned, most):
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
                self.budget.done += 1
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
        kinds = (True, False) if self.budget.stops_early else (candidate.generated,)
        best_us = min(filter(None, map(self.best_us, kinds)), default=None)
        outcome = session.measure(candidate, workload, best_us)
        trial = self._tried[candidate] = session.trial(candidate, workload, outcome)
        self._unsaved.append(trial)
        if not self.budget.stops_early or time.monotonic() > self._saved_at + _UNSAVED_S:
            self._save()
        if candidate.generated:
            self._proposer.observe(candidate, trial.latency_us)
            self.budget.stop_if_converged(self._proposer)

    @cached_property
    def _proposer(self) -> Proposer:
        seed, built = self._session.settings.seed, self._session.transfer.built(self.workload)
        table, seeds, trust = self._space.table, self.history.seeds(), self.budget.has_neighbours()
        proposer = Proposer(table, self._transfer(), trust, seed, seeds, built)
        for candidate, trial in self._tried.items():
            proposer.observe(candidate, trial.latency_us)
        return proposer


def _first_built(
    builds: Mapping[Candidate, Future[Path | None]], seconds: float
) -> Candidate | None:
    """Wait for whichever kernel is ready first, so that a slow one holds up no others."""
    if seconds <= 0:
        return None
    done = wait(builds.values(), min(seconds, 3600), FIRST_COMPLETED).done
    return next((candidate for candidate, build in builds.items() if build in done), None)
