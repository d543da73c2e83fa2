"""A product of block-scaled fp8 against DeepGEMM, whose package `deep_gemm` must be installed."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module

from torch import Tensor

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.ops import Workload
from tuner.search.session import Session


def _race(session: Session, workload: Workload) -> Result:
    deep_gemm, data = import_module("deep_gemm"), Operands(workload, session.device, seed=0)
    kernels = winners.checked(session, data, {}, LATE)
    x_scale = deep_gemm.get_mn_major_tma_aligned_tensor(data.arguments[2])  # outside the timing

    def peer(own: Sequence[Tensor]) -> None:
        x, w, _, w_scale, y = own
        deep_gemm.fp8_gemm_nt((x, x_scale), (w, w_scale), y)

    peer(data.arguments)  # compiles
    return winners.race(session, data, winners.launches(kernels), {"DeepGEMM": peer})


tune = partial(winners.tune, _race, "cuda")
