"""Paged attention in torch, which gathers the pages into contiguous keys and values."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tuner.ops.attention.reference import BLOCK_SCORES, attended
from tuner.ops.attention.variant import TENSORS
from tuner.ops.core.workload import Workload


def _attended(
    workload: Workload, dtype: torch.dtype, given: Mapping[str, Any], q: Tensor, table: Tensor,
    kv_lens: Tensor, later: Tensor | int = 0,
) -> Tensor:  # fmt: skip
    """q and the result are [batch, queries, heads, dim], with a row of `table` for each."""
    pages = table.clamp(0, max(workload.shape["pages"] - 1, 0))
    k, v = (given[name][pages].flatten(1, 2).transpose(1, 2) for name in ("k_cache", "v_cache"))
    (batch, queries, heads, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "queries": queries, "keys": keys}
    contiguous = Workload(
        "attention", (*sizes.items(), ("dim", dim)), workload.dtype, settings=workload.settings
    )
    others = {name: given.get(name) for name in TENSORS}
    return attended(
        contiguous, dtype, q.transpose(1, 2), k, v, given["scale"], None, kv_lens, later=later,
        **others,
    ).transpose(1, 2)  # fmt: skip


def _starts(given: Mapping[str, Any]) -> Tensor:
    """Each sequence's first token, and the end of the last."""
    tokens, starts = len(given["q"]), given.get("q_starts")
    if starts is None:
        return torch.arange(tokens + 1, device=given["q"].device)
    return torch.nn.functional.pad(starts[1:].clamp(0, tokens).long(), (1, 0))


def by_sequences(workload: Workload, dtype: torch.dtype, given: Mapping[str, Any]) -> Tensor:
    """It reads the lengths on the host, and so gathers only the pages that are used."""
    q: Tensor = given["q"]
    table, lens, page = given["block_table"], given["kv_lens"], given["k_cache"].shape[1]
    out = q.new_zeros(*q.shape[:2], given["v_cache"].shape[3], dtype=dtype)
    spans = zip(pairwise(_starts(given).tolist()), lens.tolist(), strict=True)
    for at, ((start, end), keys) in enumerate(spans):
        if start < end and keys > 0:
            own = table[at : at + 1, : -(-keys // page)], lens[at : at + 1]
            out[start:end] = _attended(workload, dtype, given, q[None, start:end], *own)[0]
    return out


def by_tiles(workload: Workload, dtype: torch.dtype, given: Mapping[str, Any]) -> Tensor:
    """It reads nothing on the host: each sequence is cut into tiles of the mean number of queries.

    Tiles end at a sequence's last query, as a causal mask does. Sequence b has those from
    `start // size + b` on, which leaves room for them all.
    """
    q: Tensor = given["q"]
    batch, tokens, _, kv_heads, _, keys, dim = workload.shape.values()
    if not (batch and tokens):
        return q.new_zeros(*q.shape[:2], given["v_cache"].shape[3], dtype=dtype)
    starts, size, is_ragged = _starts(given), -(-tokens // batch), "q_starts" in workload.options

    def up_to(count: int) -> Tensor:
        return torch.arange(count, device=q.device)

    firsts = starts[:-1] // size + up_to(batch) * is_ragged
    tiles = up_to(tokens // size + batch * is_ragged)
    owners = torch.searchsorted(firsts, tiles, right=True) - 1
    later = ((tiles - firsts[owners]) * size)[:, None]
    rows = (starts[owners + 1, None] - later - size + up_to(size)).clamp(min=0)
    count, blocks = max(8 * BLOCK_SCORES // max(keys * kv_heads * dim, 1), 1), []
    for first in range(0, len(tiles), count):
        block = slice(first, first + count)
        own = q[rows[block]], given["block_table"][owners[block]], given["kv_lens"][owners[block]]
        blocks.append(_attended(workload, dtype, given, *own, later[block]))
    owner = torch.searchsorted(starts[1:], up_to(tokens), right=True).clamp(max=batch - 1)
    after = starts[owner + 1] - 1 - up_to(tokens)  # negative for the tokens of no sequence
    found = torch.cat(blocks)[firsts[owner] + after.clamp(min=0) // size, size - 1 - after % size]
    return found.masked_fill((after < 0)[:, None, None], 0)
