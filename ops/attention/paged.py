"""Attention over a paged cache, for a batch whose sequences have any number of queries each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.attention import cache, variant
from tuner.ops.attention.base import MASK_OPTIONS, AttentionOperator, check_indices, fill_cache
from tuner.ops.attention.cache import PAGE_OPTION, Cache
from tuner.ops.attention.mask import Mask
from tuner.ops.attention.variant import VARIANT_OPTIONS, Variant
from tuner.ops.core.arguments import check_alike
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Call, Defaults, Operand, Option
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Options, Workload

if TYPE_CHECKING:
    from torch import Generator, Tensor

BATCH_BITS = 16  # kernels find a token's sequence in so many halvings
WIDEST_HEAD = 256  # of models without latent attention
_GOLDEN = (5**0.5 - 1) / 2  # its multiples are spread evenly, modulo one


class PagedAttention(AttentionOperator):
    """`pages` is the size of the cache, and `keys` the most that a row of the block table holds."""

    name, aliases = "paged_attention", ("paged",)
    summary = "attention of q[tokens, heads, dim] over caches [pages, page, kv_heads, dim]"
    size_names = ("batch", "tokens", "heads", "kv_heads", "pages", "keys", "dim")
    request_sizes = ("batch", "tokens", "pages", "keys")
    # A kernel's work follows the lengths, which it reads itself, and not the room that there is.
    reaches: ClassVar = {"batch": 4, "tokens": 4, "pages": math.inf, "keys": math.inf}
    options: ClassVar = {
        **MASK_OPTIONS,
        "q_starts": Option(False, parse_bool, "a tensor gives each sequence's first token"),
        **PAGE_OPTION,
        **VARIANT_OPTIONS,
    }
    defaults = {
        "cuda": Defaults("bf16", [(n, n, 32, 8, 8192, 32768, 128) for n in (4, 64)]),
        "cpu": Defaults("fp32", [(4, 4, 32, 8, 256, 2048, 128)]),
    }
    optional = ("q_starts", *variant.TENSORS)
    arguments = ("q", "k_cache", "v_cache", "block_table", "kv_lens", "scale", *optional)

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        """`causal` hides nothing from a sequence's only query."""
        given = super().reconcile(dtype, sparsity, given)
        return given if given.get("q_starts") else {**given, "causal": False}

    def flaw(self, workload: Workload) -> str | None:
        batch, tokens, heads, kv_heads, pages, keys, _ = workload.shape.values()
        if "q_starts" not in workload.options and tokens != batch:
            return f"there are {tokens} tokens for {batch} sequences, so q_starts must be given"
        if kv_heads and heads % kv_heads:
            return (
                f"q has {heads} heads, which is no multiple of the {kv_heads} of the cache;"
                " that must be [pages, page, kv_heads, dim]"
            )
        if batch >= 2**BATCH_BITS:
            return f"paged_attention takes at most {2**BATCH_BITS - 1:,} sequences"
        if pages >= 2**31:
            return "paged_attention takes fewer than 2^31 pages"
        if keys and not pages:
            return "block_table has entries, but the cache has no pages"
        return super().flaw(workload)

    def sequences(self, workload: Workload) -> list[tuple[int, int, int]]:
        return [(1, queries, keys) for queries, keys in _typical_batch(workload)]

    def test_shapes(self, workload: Workload) -> list[Workload]:
        batch, tokens, heads, _, pages, keys, _ = workload.shape.values()
        is_ragged, few = "q_starts" in workload.options, min(batch + 1, 3)
        others = [
            {"batch": few, "tokens": tokens + 5 if is_ragged else few, "keys": max(keys - 3, 1)},
            {"pages": (pages + 7) // 8, "keys": (keys + 7) // 8},
            dict.fromkeys(self.request_sizes, 1),
        ]
        if is_latent(workload):  # a caller may still give values of their own, as two heads have
            others.append({**others[1], "heads": 2 * heads, "kv_heads": 2})
        return [w for w in dict.fromkeys(map(workload.resized, others)) if w != workload]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        batch, tokens, heads, kv_heads, pages, keys, dim = workload.shape.values()
        own = Variant.of(workload)
        k_cache, v_cache = own.cache.paged_operands(pages, kv_heads)
        return (
            Operand("q", (tokens, heads, dim), workload.dtype),
            k_cache,
            replace(v_cache, within=k_cache.name) if is_latent(workload) else v_cache,
            Operand("block_table", (batch, -(-keys // own.cache.page)), "int32"),
            Operand("kv_lens", (batch,), "int32"),
            Operand.scalar("scale"),
            *[Operand("q_starts", (batch + 1,), "int32")] * ("q_starts" in workload.options),
            *own.operands(heads, kv_heads),
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        _, tokens, heads, *_ = workload.shape.values()
        return (Operand("out", (tokens, heads, Cache.of(workload).v_dim), workload.dtype),)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        from tuner.ops.attention.gathered import by_sequences

        return (by_sequences(workload, torch.float64, self.named(workload, inputs)),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        """Pages are shuffled. Unused slots hold NaN, and unused entries of the table no page."""
        import torch

        given, page = self.named(workload, inputs), Cache.of(workload).page
        queries, lens = zip(*_typical_batch(workload), strict=True)
        table, pages = given["block_table"], workload.shape["pages"]
        self.fill_values(workload, given, generator)
        given["kv_lens"].copy_(torch.tensor(lens))
        if "q_starts" in given:
            given["q_starts"].copy_(torch.tensor([0, *accumulate(queries)]))
        left = given["kv_lens"][:, None] - page * torch.arange(table.shape[1], device=table.device)
        order = torch.randperm(pages, generator=generator, device=table.device)
        used = order[torch.arange(int((left > 0).sum()), device=table.device) % pages]
        table.fill_(2**31 - 1)[left > 0] = used.int()
        filled = torch.zeros_like(order).scatter_reduce_(0, used, left[left > 0], "amax")
        is_unused = torch.arange(page, device=table.device) >= filled[:, None]
        for name in ("k_cache", "v_cache"):
            fill_cache(given[name], is_unused[:, :, None, None], generator)

    def flops(self, workload: Workload) -> int:
        stored = Cache.of(workload)
        return 2 * workload.shape["heads"] * (stored.dim + stored.v_dim) * _counts(workload)[0]

    def traffic(self, workload: Workload) -> int:
        """Only the keys that some query sees are read."""
        stored, (q, *_), (out,) = Cache.of(workload), self.inputs(workload), self.outputs(workload)
        slot = workload.shape["kv_heads"] * (stored.dim + stored.v_dim * (not is_latent(workload)))
        return q.nbytes + out.nbytes + _counts(workload)[1] * slot * DTYPES[stored.dtype].itemsize

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        given = self.given(arguments)
        dtype, shape = check_alike({"q": given["q"]})
        if len(shape) != 3:
            raise ValueError(f"q has shape {shape}; it must be [tokens, heads, dim]")
        (tokens, heads, dim), table = shape, tuple(given["block_table"].shape)
        implied = cache.described_pages(given, "q") | variant.described(given, dtype, heads)
        if len(table) != 2:
            raise ValueError(f"block_table has shape {table}; it must be [batch, most pages]")
        (batch, width), (pages, page, kv_heads, _) = table, given["k_cache"].shape
        for name, wanted in (
            ("block_table", table), ("kv_lens", (batch,)), ("q_starts", (batch + 1,)),
        ):  # fmt: skip
            if given[name] is not None:
                check_indices(name, given[name], wanted, "block_table")
        implied["q_starts"] = given["q_starts"] is not None
        sizes = batch, tokens, heads, kv_heads, pages, width * page, dim
        named = dict(zip(self.size_names, sizes, strict=True))
        workload = self.checked(named, dtype, {**options, **implied})
        return Call(workload, ((tokens, heads, given["v_cache"].shape[3]),))


def is_latent(workload: Workload) -> bool:
    """Whether it has the sizes of MLA's absorbed form, whose values are its keys' first columns."""
    stored = Cache.of(workload)
    return workload.shape["kv_heads"] == 1 and stored.dim > max(stored.v_dim, WIDEST_HEAD)


@lru_cache(64)
def _typical_batch(workload: Workload) -> list[tuple[int, int]]:
    """Each sequence's queries and keys. The lengths differ up to 16 times, and fill the cache.

    Every eighth sequence is a prompt, and the others decode. Where the tokens alone fill the
    cache, all are prompts.
    """
    batch, tokens, _, _, pages, keys, _ = workload.shape.values()
    shares = [1 / (1 + 15 * (at * _GOLDEN % 1)) for at in range(batch)]
    slots = pages * Cache.of(workload).page
    every = 1 if tokens >= slots else 8
    prompts = [0, *accumulate(share * (at % every == 0) for at, share in enumerate(shares))]
    more = max(tokens - batch, 0)
    ends = [min(at, tokens) + round(more * part / prompts[-1]) for at, part in enumerate(prompts)]
    longest = min(keys, slots / sum(shares))
    return [
        (end - start, min(max(math.ceil(longest * share), end - start), keys))
        for share, start, end in zip(shares, ends, ends[1:], strict=False)
    ]


@lru_cache(64)
def _counts(workload: Workload) -> tuple[int, int]:
    """The pairs of a query and a key that it sees, and the keys that any query sees."""
    mask, batch = Mask.of(workload), [own for own in _typical_batch(workload) if own[0]]
    read = (keys - mask.seen(0, queries, (0, keys))[0] for queries, keys in batch)
    return sum(mask.pairs(*own) for own in batch), sum(read)
