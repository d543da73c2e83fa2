"""A quantised GEMV on the GPU against torch's int4 kernel, with a scale for each 32 weights."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.ops import Workload
from tuner.search.session import Session

_GROUP, _INNER_K_TILES = 32, (2, 4, 8)


def _race(session: Session, workload: Workload) -> Result:
    data, (_, n, k) = Operands(workload, session.device, seed=0), workload.shape.values()
    kernels = winners.checked(session, data, {}, LATE)
    x = data.arguments[0]
    codes = x.new_empty((n, k // 2), dtype=torch.uint8).random_()
    scales = x.new_empty((k // _GROUP, n, 2)).normal_(std=k**-0.5)

    def peer(tiles: int) -> Callable[[Sequence[torch.Tensor]], object]:
        packed = torch._convert_weight_to_int4pack(codes, tiles)
        copies = {id(own[1]): (packed.clone(), _GROUP, scales.clone()) for own in data.rotation}
        return lambda own: torch._weight_int4pack_mm(x, *copies[id(own[1])])

    peers = {f"torch int4 ({tiles} tiles)": peer(tiles) for tiles in _INNER_K_TILES}
    return winners.race(session, data, winners.launches(kernels), peers)


tune = partial(winners.tune, _race, "cuda")
