"""Attention against torch's FlashAttention-2 alone."""

from functools import partial

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.ops import Workload
from tuner.schedules import TEMPLATES
from tuner.search.session import Session


def _race(session: Session, workload: Workload) -> Result:
    data = Operands(workload, session.device, seed=0)
    attend = TEMPLATES["vendor.flash_attention"].function(workload)  # type: ignore[attr-defined]
    kernels = [
        *winners.checked(session, data, {}, LATE),
        lambda q, k, v, scale, _: attend(q, k, v, scale),
    ]
    *ours, theirs = winners.launches(kernels)
    return winners.race(session, data, ours, {"FlashAttention-2": theirs})


tune = partial(winners.tune, _race, "cuda")
