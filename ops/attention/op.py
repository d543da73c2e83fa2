"""Scaled dot-product attention, with grouped heads and bounds on each sequence's keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.attention import cache, variant
from tuner.ops.attention.base import MASK_OPTIONS, AttentionOperator, check_indices, fill_cache
from tuner.ops.attention.mask import Mask
from tuner.ops.attention.variant import VARIANT_OPTIONS, Variant
from tuner.ops.core.arguments import check_alike
from tuner.ops.core.operator import Call, Defaults, Operand, Option
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Workload

if TYPE_CHECKING:
    from torch import Generator, Tensor


BOUNDS = ("kv_starts", "kv_lens")


class Attention(AttentionOperator):
    name, aliases = "attention", ("sdpa",)
    summary = "softmax(q[batch, heads, queries, dim] @ k[batch, kv_heads, keys, dim].T) @ v"
    size_names = ("batch", "heads", "kv_heads", "queries", "keys", "dim")
    request_sizes = ("batch", "queries", "keys")
    options: ClassVar = {
        **MASK_OPTIONS,
        "kv_starts": Option(False, parse_bool, "a tensor gives each sequence's first key"),
        "kv_lens": Option(False, parse_bool, "a tensor gives the end of each sequence's keys"),
        "key_mask": Option(False, parse_bool, "a tensor says which of each sequence's keys count"),
        **VARIANT_OPTIONS,
    }
    defaults = {
        "cuda": Defaults(
            "bf16",
            [
                (1, 32, 8, 1024, 1024, 128), (1, 32, 8, 4096, 4096, 128),
                (1, 32, 8, 1, 8192, 128), (32, 32, 8, 1, 4096, 128),
            ],
        ),
        "cpu": Defaults("fp32", [(1, 1, 1, 1024, 1024, 128), (1, 32, 8, 1, 2048, 128)]),
    }  # fmt: skip
    optional = (*BOUNDS, "key_mask", *variant.TENSORS)
    arguments = ("q", "k", "v", "scale", *optional)

    def sequences(self, workload: Workload) -> list[tuple[int, int, int]]:
        batch, _, _, queries, keys, _ = workload.shape.values()
        return [(batch, queries, keys)]

    def test_shapes(self, workload: Workload) -> list[Workload]:
        batch, heads, kv_heads, queries, keys, _ = workload.shape.values()
        fewer = (kv_heads + 1) // 2
        others = [
            {"batch": min(batch + 1, 3), "queries": queries + 5, "keys": max(keys - 3, 1)},
            {"heads": heads // kv_heads * fewer, "kv_heads": fewer}
            | {"queries": (queries + 1) // 2, "keys": (keys + 1) // 2},
            dict.fromkeys(self.request_sizes, 1),
        ]
        return [w for w in dict.fromkeys(map(workload.resized, others)) if w != workload]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        batch, heads, kv_heads, queries, keys, dim = workload.shape.values()
        own = Variant.of(workload)
        return (
            Operand("q", (batch, heads, queries, dim), workload.dtype),
            *(
                Operand(name, (batch, kv_heads, keys, width), own.cache.dtype, weight=True)
                for name, width in (("k", dim), ("v", own.cache.v_dim))
            ),
            Operand.scalar("scale"),
            *(Operand(name, (batch,), "int32") for name in BOUNDS if name in workload.options),
            *[Operand("key_mask", (batch, keys), "uint8")] * ("key_mask" in workload.options),
            *own.operands(heads, kv_heads),
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        q, _, v, *_ = self.inputs(workload)
        return (Operand("out", (*q.shape[:3], v.shape[3]), workload.dtype),)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        from tuner.ops.attention.reference import attended

        given: dict[str, Any] = self.named(workload, inputs)
        return (attended(workload, torch.float64, **given),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        """Up to an eighth of the keys at either end are padding, and NaN."""
        from tuner.ops.attention.reference import visible

        given, keys = self.named(workload, inputs), workload.shape["keys"]
        self.fill_values(workload, given, generator)
        for name, low in zip(BOUNDS, (0, keys - keys // 8), strict=True):
            if name in given:
                given[name].random_(low, low + keys // 8 + 1, generator=generator)
        if "key_mask" in given:  # the second half has no holes, as most tiles do not
            given["key_mask"].fill_(1)[:, : keys // 2].bernoulli_(0.7, generator=generator)
        valid, _, _ = visible(workload, given["q"].device, *map(given.get, BOUNDS))
        for name in "kv":
            fill_cache(given[name], ~valid[:, None, :, None], generator)

    def flops(self, workload: Workload) -> int:
        batch, heads, _, queries, keys, dim = workload.shape.values()
        dims = dim + Variant.of(workload).cache.v_dim
        return 2 * batch * heads * dims * Mask.of(workload).pairs(queries, keys)

    def traffic(self, workload: Workload) -> int:
        """Keys that lie before every window are not read."""
        _, _, _, queries, keys, _ = workload.shape.values()
        first, _ = Mask.of(workload).seen(0, queries, (0, keys))
        return super().traffic(workload.resized({"keys": keys - first}))

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        given = self.given(arguments)
        (dtype, shape), stored = check_alike({"q": given["q"]}), tuple(given["k"].shape)
        if len(shape) != 4:
            raise ValueError(f"q has shape {shape}; it must be [batch, heads, queries, dim]")
        batch, heads, queries, dim = shape
        if len(stored) != 4 or (stored[0], stored[3]) != (batch, dim):
            raise ValueError(
                f"k has shape {stored}; it must be [{batch}, kv_heads, keys, {dim}] to match q"
            )
        _, kv_heads, keys, _ = stored
        implied = cache.described(given, "q", ("k", "v")) | cache.described_scales(given, kv_heads)
        implied |= variant.described(given, dtype, heads)
        implied |= {name: given[name] is not None for name in (*BOUNDS, "key_mask")}
        for name in filter(implied.get, BOUNDS):
            check_indices(name, given[name], (batch,), "q")
        if implied["key_mask"]:
            _check_key_mask(given["key_mask"], (batch, keys))
        sizes = zip(self.size_names, (batch, heads, kv_heads, queries, keys, dim), strict=True)
        workload = self.checked(dict(sizes), dtype, {**options, **implied})
        return Call(workload, ((*shape[:3], given["v"].shape[3]),))


def _check_key_mask(mask: Tensor, shape: tuple[int, int]) -> None:
    import torch

    if mask.dtype not in (torch.bool, torch.uint8):
        raise TypeError(f"key_mask has dtype {mask.dtype}; it must be torch.bool or torch.uint8")
    if mask.shape != shape:
        raise ValueError(f"key_mask has shape {tuple(mask.shape)}; it must be {shape} to match k")
