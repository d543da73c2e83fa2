"""A product with 4-bit weights against Marlin and Machete, which have a scale for each 128 weights.

VLLM_KERNELS names `_C_stable_libtorch.abi3.so` from the wheel of vLLM 0.26. The peers' weights are
random bits in their own layouts, which take as long as any others.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.measure.timing import Launch
from tuner.ops import Workload
from tuner.search.session import Session

_GROUP = 128
_UINT4B8 = 1125899907892224  # vLLM's number for four bits less eight


def _race(names: Sequence[str], session: Session, workload: Workload) -> Result:
    if "VLLM_KERNELS" not in os.environ:
        raise ValueError("set VLLM_KERNELS to the _C_stable_libtorch.abi3.so of vLLM 0.26")
    torch.ops.load_library(os.environ["VLLM_KERNELS"])
    data, (m, n, k) = Operands(workload, session.device, seed=0), workload.shape.values()
    kernels, x, ops = winners.checked(session, data, {}, LATE), data.arguments[0], torch.ops._C
    words = torch.randint(-(2**31), 2**31, (n, k // 8), dtype=torch.int32, device=x.device)
    scales = x.new_empty((k // _GROUP, n)).uniform_(0.3 * k**-0.5, 0.5 * k**-0.5)
    locks = words.new_zeros(session.device.units)

    def marlin(w: Tensor, scales: Tensor) -> object:
        return ops.marlin_gemm(
            x, None, w, None, scales, None, None, None, None, None, locks, _UINT4B8, m, n, k,
            True, False, True, False,
        )  # fmt: skip

    def machete(w: Tensor, scales: Tensor) -> object:
        return ops.machete_mm(x, w, _UINT4B8, None, scales, None, _GROUP, None, None, None)

    def rotated(peer: Callable[[Tensor, Tensor], object], w: Tensor) -> Launch:
        copies = {id(own[1]): (w.clone(), scales.clone()) for own in data.rotation}
        return lambda own: peer(*copies[id(own[1])])

    peers = {
        "Marlin": rotated(marlin, words.view(k // 16, 2 * n)),
        "Machete": rotated(machete, ops.machete_prepack_B(words.T, x.dtype, _UINT4B8, x.dtype)),
    }
    return winners.race(session, data, winners.launches(kernels), {n: peers[n] for n in names})


tune = partial(winners.tune, partial(_race, ("Marlin", "Machete")), "cuda")
without_machete = partial(winners.tune, partial(_race, ("Marlin",)), "cuda")
