"""A sparse product against the same family's dense kernel, which is tuned with as many trials."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tools.benchmark import winners
from tools.benchmark.results import LATE, RACE_S, Result
from tuner.measure import timing
from tuner.measure.operands import Operands
from tuner.measure.results import Timing
from tuner.ops import Workload
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.search.session import Session
from tuner.search.sweep import search_in


def _race(session: Session, workload: Workload) -> Result:
    timers = []
    for own, changes in ((workload, ({}, LATE)), (replace(workload, sparsity=DENSE), ({},))):
        data = Operands(own, session.device, seed=0)
        launches = winners.launches(winners.checked(session, data, *changes))
        timers += [(timing.make_timer(launch, data), data) for launch in launches]
    samples = timing.time_together([timer for timer, _ in timers], RACE_S)
    *ours, dense = (Timing.of(own).latency_us for own in samples)
    return winners.result(session, workload, ours, {"our dense kernel": dense})


def tune(session: Session, workloads: Sequence[Workload]) -> dict[Workload, Callable[[], Result]]:
    search_in(session, [replace(workload, sparsity=DENSE) for workload in workloads])
    return winners.tune(_race, "cuda", session, workloads)
