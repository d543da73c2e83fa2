"""Sequences that lie end to end, as in a packed batch and in transformers' continuous batching."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner.api.operators import paged_attention
from tuner.patching.attention.batching import pending_of
from tuner.patching.attention.seals import Seal, is_untouched

_PAGE = 16


class Ragged(NamedTuple):
    """Where each sequence's queries start among all tokens, and how to find its keys."""

    q_starts: Tensor
    block_table: Tensor
    kv_lens: Tensor


def ragged_in(
    is_seen: Tensor, q_starts: Tensor, k_starts: Tensor, window: int | None
) -> Ragged | None:
    """The sequences, if a mask of [batch, queries, keys] is just their causal masks."""
    batch, queries, keys = is_seen.shape
    tokens = torch.arange(batch * queries, dtype=torch.int32, device=is_seen.device)
    owners = torch.searchsorted(q_starts[1:], tokens, right=True)
    own = owners.clamp(max=len(q_starts) - 2)
    end = k_starts[own + 1] - q_starts[own + 1] + tokens + 1
    first = k_starts[own] if window is None else torch.maximum(k_starts[own], end - window)
    end = end.where(owners == own, 0)  # the last tokens may be padding
    places = torch.arange(batch * keys, device=is_seen.device).view(batch, 1, keys)
    implied = (places >= first.view(batch, -1, 1)) & (places < end.view(batch, -1, 1))
    if int(k_starts[-1]) > batch * keys or not torch.equal(is_seen, implied):
        return None
    return ragged_of(q_starts, k_starts)


def ragged_of(q_starts: Tensor, k_starts: Tensor) -> Ragged:
    lens = k_starts.diff()
    pages = torch.arange(0, int(lens.max()), _PAGE, dtype=torch.int32, device=lens.device)
    return Ragged(q_starts, k_starts[:-1, None] + pages, lens)


def starts_of(goes_on: Tensor) -> Tensor | None:
    """Where sequences start, given which of each row's later tokens do not. None for too many."""
    is_first = ~torch.nn.functional.pad(goes_on, (1, 0)).flatten()
    starts = torch.nn.functional.pad(is_first, (0, 1), value=True).nonzero()[:, 0].int()
    return starts if len(starts) < 2**16 else None


def packed_in(is_seen: Tensor, window: int | None) -> Ragged | None:
    """A token starts a sequence if it does not see the one before it."""
    if is_seen.shape[1] != is_seen.shape[2]:
        return None
    starts = starts_of(is_seen.diagonal(-1, 1, 2))
    return None if starts is None else ragged_in(is_seen, starts, starts, window)


def attend_ragged(
    query: Tensor, key: Tensor, value: Tensor, ragged: Ragged, **given: Any
) -> Tensor:
    """Tensors are [batch, heads, seq, dim], but the result is [batch, seq, heads, dim]."""
    cache = _in_place(key, value, ragged) or (_pages(key), _pages(value), ragged.block_table)
    out = paged_attention(_tokens(query), *cache, ragged.kv_lens, ragged.q_starts, **given)
    return out.view(query.shape[0], query.shape[2], *out.shape[1:])


def _in_place(key: Tensor, value: Tensor, ragged: Ragged) -> tuple[Tensor, Tensor, Tensor] | None:
    """The caches that they are yet to be gathered from, and a table of their pages there."""
    k, v = pending_of(key), pending_of(value)
    if not (k and v and k.index is v.index and len(k.slots) % _PAGE == 0):
        return None
    known, seal, table = getattr(k.index, "tuner_table", (None, None, None))
    if known is not ragged or not is_untouched(k.index, seal):  # once for all layers of a step
        table = _table_of(k.index, ragged)
        k.index.tuner_table = ragged, Seal(k.index), table  # type: ignore[attr-defined]
    if table is None:
        return None
    return k.slots.unflatten(0, (-1, _PAGE)), v.slots.unflatten(0, (-1, _PAGE)), table


def _table_of(index: Tensor, ragged: Ragged) -> Tensor | None:
    """None unless each sequence's keys fill whole pages, in order. Key j is in slot `index[j]`."""
    within = torch.arange(_PAGE, device=index.device)
    keys = ragged.block_table[:, :, None] + within
    slots = index[keys.clamp(max=len(index) - 1)]
    table = slots[:, :, 0] // _PAGE
    is_past = keys - keys[:, :1, :1] >= ragged.kv_lens[:, None, None]
    return table.int() if (is_past | (slots == table[:, :, None] * _PAGE + within)).all() else None


def _tokens(heads_first: Tensor) -> Tensor:
    return heads_first.transpose(1, 2).flatten(0, 1)


def _pages(heads_first: Tensor) -> Tensor:
    """A cache whose pages overlap, so that one starts at every token."""
    tokens = _tokens(heads_first)
    padded = torch.cat([tokens, tokens.new_empty(_PAGE - 1, *tokens.shape[1:])])
    return padded.unfold(0, _PAGE, 1).permute(0, 3, 1, 2)
