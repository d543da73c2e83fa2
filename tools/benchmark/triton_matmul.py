"""A dense product against Triton's matmul, held to `mma.sync`.

Every config runs in the race and the fastest counts, which is the best that an autotuner can pick.
"""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.ops import Workload, get_operator
from tuner.search.session import Session

os.environ["DISABLE_MMA_V3"] = "1"

# A tile's rows, columns and bytes of K, the stages and the warps.
CONFIGS = (
    (128, 256, 128, 3, 8), (256, 128, 128, 3, 8), (128, 256, 64, 4, 8), (128, 128, 128, 3, 4),
    (128, 128, 64, 4, 4), (128, 128, 128, 4, 8), (64, 256, 128, 4, 4), (64, 256, 64, 4, 4),
    (64, 128, 128, 4, 4), (128, 64, 128, 4, 4), (64, 64, 256, 4, 4), (128, 32, 256, 4, 4),
    (32, 64, 256, 5, 4), (16, 128, 256, 4, 4), (16, 64, 256, 5, 4), (16, 32, 512, 5, 2),
)  # fmt: skip
_GROUP = tl.constexpr(8)


@triton.jit
def _matmul(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
) -> None:  # fmt: skip
    """K is whole tiles, so that no load is masked."""
    band = _GROUP * tl.cdiv(n, tile_n)
    top, within = tl.program_id(0) // band * _GROUP, tl.program_id(0) % band
    height = min(tl.cdiv(m, tile_m) - top, _GROUP)
    rows = (top + within % height) * tile_m + tl.arange(0, tile_m)
    columns = within // height * tile_n + tl.arange(0, tile_n)
    xs = x + (rows % m)[:, None] * k + tl.arange(0, tile_k)[None, :]
    ws = w + (columns % n)[None, :] * k + tl.arange(0, tile_k)[:, None]
    wide: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    acc = tl.zeros((tile_m, tile_n), wide)
    for _ in range(k // tile_k):
        acc = tl.dot(tl.load(xs), tl.load(ws), acc, out_dtype=wide)
        xs, ws = xs + tile_k, ws + tile_k
    is_inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(y + rows[:, None] * n + columns[None, :], acc.to(y.dtype.element_ty), is_inside)


def launch(config: Sequence[int], tensors: Sequence[Tensor]) -> Any:
    (tile_m, tile_n, tile_bytes, stages, warps), (x, w, _) = config, tensors
    (m, k), n = x.shape, len(w)
    blocks = triton.cdiv(m, tile_m) * triton.cdiv(n, tile_n)
    tile = tile_m, tile_n, tile_bytes // x.itemsize
    return _matmul[(blocks,)](*tensors, m, n, k, *tile, num_stages=stages, num_warps=warps)


def _race(session: Session, workload: Workload) -> Result:
    data, peers = Operands(workload, session.device, seed=0), {}
    kernels = winners.checked(session, data, {}, LATE)
    for config in CONFIGS:
        if config[0] > max(2 * workload.shape["m"], 64):
            continue
        data.poison_outputs()
        if "wgmma" in launch(config, data.arguments).asm["ptx"]:
            raise RuntimeError("this Triton ignores DISABLE_MMA_V3")
        data.check(get_operator(workload.op).tolerance(workload))
        peers[f"Triton {'x'.join(map(str, config))}"] = partial(launch, config)
    return winners.race(session, data, winners.launches(kernels), peers)


tune = partial(winners.tune, _race, "cuda")
