"""Cosine distances in torch, a block at a time so that memory is bounded.

They are in float64, where no norm overflows and a library's order of summing breaks no tie.
"""

import torch
from torch import Tensor

_BLOCK = 1 << 22  # values
_GRID = 2**28  # distances are compared as multiples of its inverse


def _units(rows: Tensor) -> Tensor:
    """Normalise the rows. A zero row stays zero, and one that is not finite gets a NaN."""
    wide = rows.double()
    zero = (wide.abs() < torch.finfo(torch.float32).tiny).all(-1, keepdim=True)
    return wide / torch.where(zero, torch.inf, wide.norm(dim=-1, keepdim=True))


def _distances(cosines: Tensor) -> Tensor:
    return (1 - cosines).nan_to_num(2).clamp(0, 2)


@torch.no_grad()
def nearest(queries: Tensor, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Find each query's k nearest vectors, as fp32 distances and int32 ids."""
    # Each key is a distance in steps of the grid, above an index: `topk` breaks ties at will.
    most_rows = max(_BLOCK // max(vectors.shape[1], 1), 1)
    width = min(most_rows, len(vectors), 1 << 14)
    height = min(most_rows, _BLOCK // width)
    blocks = queries.split(height)
    bests = [torch.full((len(some), k), 2**63 - 1, device=queries.device) for some in blocks]
    for first in range(0, len(vectors), width):
        units = _units(vectors[first : first + width]).T
        ids = torch.arange(first, first + units.shape[1], device=queries.device)
        for at, some in enumerate(blocks):
            rounded = _distances(_units(some) @ units).mul_(_GRID).round_().float()
            keys = torch.add(ids, rounded.long(), alpha=2**32)
            bests[at] = torch.cat([bests[at], keys], 1).topk(k, largest=False).values
    best = torch.cat(bests)
    return (best >> 32).float() / _GRID, best.int()


def distances_to(queries: Tensor, vectors: Tensor, ids: Tensor) -> Tensor:
    """Compute differentiable distances from each query to the vectors that its ids name."""
    height = max(_BLOCK // max(ids.shape[1] * vectors.shape[1], 1), 1)
    blocks = zip(queries.split(height), ids.split(height), strict=True)
    return torch.cat(
        [_distances((_units(some)[:, None] * _units(vectors[own])).sum(-1)) for some, own in blocks]
    )
