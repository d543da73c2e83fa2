"""Test data for experts. A trial's routing is partly even and partly skewed, as a model's is."""

import torch
from torch import Generator, Tensor


def draw_weights(w: Tensor, k: int, generator: Generator) -> None:
    """Sums of `k` terms get unit variance. A billion draws would take long, so experts overlap."""
    size = w[0].numel()
    values = w.new_empty(size + len(w)).normal_(std=k**-0.5, generator=generator)
    w.view(len(w), size).copy_(values.as_strided((len(w), size), (1, 1)))


def draw_ids(ids: Tensor, experts: int, generator: Generator) -> None:
    """Every other token prefers some experts, by Zipf's law. A few have what no router gives."""
    tokens, k = ids.shape
    ranks = torch.randperm(experts, generator=generator, device=ids.device) + 1
    chances = torch.ones((tokens, experts), device=ids.device)
    chances[1::2] /= ranks
    ids.copy_(chances.multinomial(k, k > experts, generator=generator))
    ids[2::64, 0], ids[3::64, -1], ids[4::64, 0] = -1, experts, ids[4::64, -1].clone()


def draw_offsets(offsets: Tensor, rows: int, generator: Generator) -> None:
    """From 8 rows on, the last one is in no group."""
    ids = offsets.new_empty((rows - (rows >= 8), 1))
    draw_ids(ids, len(offsets), generator)
    counts = ids.flatten().clamp(0, len(offsets) - 1).bincount(minlength=len(offsets))
    offsets.copy_(counts.cumsum(0))
