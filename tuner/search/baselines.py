"""Time a workload's baselines after its trials, so that they take none of its budget."""

from tuner.candidates import Candidate
from tuner.measure.measurer import TrialError
from tuner.ops import Workload
from tuner.schedules import baselines_of
from tuner.search.history import History
from tuner.search.session import Session


def untimed_baselines(session: Session, workload: Workload, history: History) -> list[Candidate]:
    """List the baselines' configs that have no fresh trial."""
    return [
        candidate
        for template in baselines_of(workload.op, session.settings.backends)
        for config in template.configs(workload, session.device)
        if (candidate := Candidate(template, config)) not in history.fresh
    ]


def time_baselines(session: Session, workload: Workload, history: History) -> int:
    """Give each untimed baseline a trial, and count them. A failure is only recorded."""
    candidates, best_us = untimed_baselines(session, workload, history), None
    for candidate in candidates:
        outcome = session.measure(candidate, workload, best_us)
        if not isinstance(outcome, TrialError):
            best_us = min(outcome, best_us or outcome)
        session.record(candidate, workload, outcome)
    return len(candidates)
