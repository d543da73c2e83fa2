"""Time a workload's baselines after its trials, so that they take none of its budget."""

from __future__ import annotations

from loguru import logger

from tuner.candidates import Candidate
from tuner.measure.measurer import TrialError
from tuner.ops import Workload
from tuner.schedules import baselines_of
from tuner.search.history import History
from tuner.search.session import Session


def untimed_baselines(session: Session, workload: Workload, history: History) -> list[Candidate]:
    """The configs that have no fresh trial."""
    return [
        candidate
        for template in baselines_of(workload.op, session.settings.backends)
        for config in template.configs(workload, session.device)
        if (candidate := Candidate(template, config)) not in history.fresh
    ]


def time_baselines(session: Session, workload: Workload, history: History) -> int:
    """Give each a trial, and count them. One that fails is stored as failed, and no more."""
    candidates, best_us = untimed_baselines(session, workload, history), None
    for candidate in candidates:
        outcome: float | TrialError
        try:
            built = session.build(candidate, workload)
            session.verify(built, workload)
            outcome = session.measurer.time(built, workload, best_us).latency_us
            best_us = min(outcome, best_us or outcome)
        except TrialError as error:
            logger.warning("{}: {} failed ({}): {}", workload, candidate, error.status, error)
            outcome = error
        session.record(candidate, workload, outcome)
    return len(candidates)
