"""Attention in torch's plain operators, a block of queries at a time."""

import torch
from torch import Tensor

from tuner.ops.attention.mask import Mask
from tuner.ops.core.workload import Workload

_BLOCK_SCORES = 1 << 25


def visible(
    workload: Workload, device: torch.device, kv_starts: Tensor | None, kv_lens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the valid keys, as [batch, keys], and each query's range, as [batch, queries]."""
    batch, _, _, queries, keys, _ = workload.shape.values()
    mask = Mask.of(workload, torch.minimum, torch.maximum)
    bounds = (None if given is None else given[:, None] for given in (kv_starts, kv_lens))
    start, end = mask.valid(torch.full((batch, 1), keys, device=device), *bounds)
    low, high = mask.seen(torch.arange(queries, device=device), queries, (start, end))
    places = torch.arange(keys, device=device)
    return (places >= start) & (places < end), low.expand(-1, queries), high.expand(-1, queries)


def attended(
    workload: Workload,
    dtype: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Compute attention in `dtype`. It reads no value back, so a CUDA graph can capture it."""
    batch, heads, kv_heads, queries, keys, _ = workload.shape.values()
    valid, low, high = visible(workload, q.device, kv_starts, kv_lens)
    k, v = (torch.where(valid[:, None, :, None], t, 0).to(dtype) for t in (k, v))
    grouped = q.unflatten(1, (kv_heads, heads // max(kv_heads, 1)))
    places, blocks = torch.arange(keys, device=q.device), []
    count = max(_BLOCK_SCORES // max(batch * heads * keys, 1), 1)
    for first in range(0, max(queries, 1), count):
        block = grouped[..., first : first + count, :].to(dtype) * scale
        lows, highs = (bound[:, None, None, first : first + count, None] for bound in (low, high))
        scores = (block.flatten(2, 3) @ k.mT).unflatten(2, block.shape[2:4])
        # A row that sees no key is left unmasked, so that no NaN reaches a gradient.
        hidden = (places < lows) | (places >= highs)
        hidden = hidden if key_mask is None else hidden | (key_mask == 0)[:, None, None, None]
        is_blind = hidden.all(-1, keepdim=True)
        weights = scores.masked_fill_(hidden & ~is_blind, -torch.inf).softmax(-1)
        acc = (weights.flatten(2, 3) @ v).view(block.shape)
        blocks.append(acc.masked_fill(is_blind, 0))
    return torch.cat(blocks, 3).flatten(1, 2)
