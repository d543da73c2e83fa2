"""A winner's twin without an early start, which each race times beside it."""

from tools.benchmark.results import LATE
from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.search.session import Session


def start_building(session: Session, best: Candidate, workload: Workload) -> None:
    """Start them all before the first race, so that they compile side by side."""
    late = Candidate(best.template, best.config.changed(LATE))
    session.pool.build(late, workload, session.device)
