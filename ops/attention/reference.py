"""Attention in torch's plain operators, a block of queries at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.ops.attention.mask import Mask
from tuner.ops.attention.scores import MATH, evaluated
from tuner.ops.attention.variant import Variant
from tuner.ops.core.workload import Workload

BLOCK_SCORES = 1 << 25


def _valid(mask: Mask, shape: dict[str, int], device: torch.device, *bounds: Tensor | None) -> Any:
    keys = torch.full((shape["batch"], 1), shape["keys"], device=device)
    return mask.valid(keys, *(None if given is None else given[:, None] for given in bounds))


def visible(
    workload: Workload,
    device: torch.device,
    kv_starts: Tensor | None,
    kv_lens: Tensor | None,
    *,
    later: Tensor | int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the valid keys, as [batch, keys], and each query's range, as [batch, queries]."""
    queries, mask = workload.shape["queries"], Mask.of(workload, torch.minimum, torch.maximum)
    start, end = _valid(mask, workload.shape, device, kv_starts, kv_lens)
    low, high = mask.seen(torch.arange(queries, device=device), queries + later, (start, end))
    places = torch.arange(workload.shape["keys"], device=device)
    return (places >= start) & (places < end), low.expand(-1, queries), high.expand(-1, queries)


def _modified(variant: Variant, table: Any, scores: Tensor, *places: Tensor) -> Tensor:
    """`places` are the heads, the queries' positions and the keys', which broadcast to `scores`."""
    if variant.softcap:
        scores = (scores / variant.softcap).tanh() * variant.softcap
    if not variant.score_mod:
        return scores

    def load(row: Tensor, column: Tensor) -> Tensor:
        rows, width = table.reshape(len(table), -1).to(scores.dtype), variant.table_width
        found: Tensor = rows[row.clamp(0, len(rows) - 1), column.clamp(0, width - 1)]
        return found

    kinds = {bool: torch.bool, int: torch.int32, float: scores.dtype}
    functions: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in MATH} | {
        "const": lambda value: scores.new_full((1,), value, dtype=kinds[type(value)]),
        "to_float": lambda value: value.to(scores.dtype), "load": load, "div": torch.div,
        "min": torch.minimum, "max": torch.maximum, "not": torch.logical_not, "select": torch.where,
    }  # fmt: skip
    result: Tensor = evaluated(variant.score_mod, functions, scores, *map(Tensor.int, places))
    return result.expand_as(scores).clone()


def largest_bias(variant: Variant, table: Tensor, keys: int) -> float:
    """The most that a score of zero is changed by, for the first query and the last."""
    heads, places = (torch.arange(count, device=table.device) for count in (len(table), keys))
    zeros, ends = table.new_zeros(len(table), 2, keys), places[[0, -1], None]
    bias = _modified(variant, table, zeros, heads[:, None, None], ends, places)
    return float(bias.nan_to_num(0, 0, 0).abs().max())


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
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    score_table: Tensor | None = None,
    *,
    later: Tensor | int = 0,
) -> Tensor:
    """Compute attention in `dtype`. It reads no value back, so a CUDA graph can capture it.

    `later` [batch, 1] counts the queries of each sequence that follow these.
    """
    (batch, heads, kv_heads, queries, keys, _), device = workload.shape.values(), q.device
    valid, low, high = visible(workload, device, kv_starts, kv_lens, later=later)
    k, v = (torch.where(valid[:, None, :, None], t.to(dtype), 0) for t in (k, v))
    k, v = (t if by is None else t * by.reshape(-1, 1, 1) for t, by in ((k, k_scale), (v, v_scale)))
    groups, variant = (kv_heads, heads // max(kv_heads, 1)), Variant.of(workload)
    places, blocks = torch.arange(keys, device=device), []
    if variant.changes_scores:
        mask = Mask.of(workload, torch.minimum, torch.maximum)
        _, end = _valid(mask, workload.shape, device, kv_starts, kv_lens)
        positions = end - later + torch.arange(-queries, 0, device=device)
        head = torch.arange(heads, device=device).view(*groups, 1, 1)
    count = max(BLOCK_SCORES // max(batch * heads * keys, 1), 1)
    for first in range(0, max(queries, 1), count):
        rows = slice(None), None, None, slice(first, first + count), None
        block = q.unflatten(1, groups)[..., first : first + count, :].to(dtype) * scale
        scores = (block.flatten(2, 3) @ k.mT).unflatten(2, block.shape[2:4])
        hidden = (places < low[rows]) | (places >= high[rows])
        hidden = hidden if key_mask is None else hidden | (key_mask == 0)[:, None, None, None]
        if variant.changes_scores:
            scores = _modified(variant, score_table, scores, head, positions[rows], places)
            hidden = hidden | scores.isneginf()
        # A row that sees no key has scores of zero, so that no NaN reaches a gradient.
        is_blind = hidden.all(-1, keepdim=True)
        scores = scores.masked_fill_(hidden, -torch.inf).masked_fill_(is_blind, 0)
        acc = (scores.softmax(-1).flatten(2, 3) @ v).unflatten(2, block.shape[2:4])
        if sinks is not None:
            acc = acc * (scores.logsumexp(-1, True) - sinks.reshape(*groups, 1, 1)).sigmoid()
        blocks.append(acc.masked_fill(is_blind, 0))
    return torch.cat(blocks, 3).flatten(1, 2)
