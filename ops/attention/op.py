"""Scaled dot-product attention, with grouped heads and bounds on each sequence's keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.attention.mask import MOST_LENGTH, NO_WINDOW, Mask, parse_window
from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Operator, Option, Tolerance
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Workload

if TYPE_CHECKING:
    from torch import Generator, Tensor


MOST_DIM = 1024
BOUNDS = ("kv_starts", "kv_lens")
_SPREAD = 3  # of the test data's scores: a few keys then stand out, and losing one shows


class Attention(Operator):
    name, aliases = "attention", ("sdpa",)
    summary = "softmax(q[batch, heads, queries, dim] @ k[batch, kv_heads, keys, dim].T) @ v"
    size_names = ("batch", "heads", "kv_heads", "queries", "keys", "dim")
    request_sizes = ("batch", "queries", "keys")
    dtypes = FLOATS
    options: ClassVar = {
        "causal": Option(False, parse_bool, "the last query is at the last valid key"),
        "window": Option(NO_WINDOW, parse_window, "a query sees only its last so many keys", int),
        "kv_starts": Option(False, parse_bool, "a tensor gives each sequence's first key"),
        "kv_lens": Option(False, parse_bool, "a tensor gives the end of each sequence's keys"),
        "key_mask": Option(False, parse_bool, "a tensor says which of each sequence's keys count"),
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
    arguments = ("q", "k", "v", "scale", *BOUNDS, "key_mask")
    scalars = {"scale": 1.0}
    positive, optional = ("scale",), (*BOUNDS, "key_mask")

    def numbers(self, workload: Workload) -> Mapping[str, float]:
        return {"scale": workload.shape["dim"] ** -0.5}

    def flaw(self, workload: Workload) -> str | None:
        _, heads, kv_heads, queries, keys, dim = workload.shape.values()
        if (heads % kv_heads if kv_heads else heads) != 0:
            return f"q has {heads} heads, which is no multiple of the {kv_heads} of k and v"
        if dim > MOST_DIM:
            return f"the head size is {dim}; attention takes at most {MOST_DIM}"
        if max(queries, keys) > MOST_LENGTH:
            return f"attention takes at most {MOST_LENGTH:,} queries, and as many keys"
        return None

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
        cache = batch, kv_heads, keys, dim
        return (
            Operand("q", (batch, heads, queries, dim), workload.dtype),
            *(Operand(name, cache, workload.dtype, weight=True) for name in "kv"),
            Operand.scalar("scale"),
            *(Operand(name, (batch,), "int32") for name in BOUNDS if name in workload.options),
            *[Operand("key_mask", (batch, keys), "uint8")] * ("key_mask" in workload.options),
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("out", self.inputs(workload)[0].shape, workload.dtype),)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        from tuner.ops.attention.reference import attended

        given: dict[str, Any] = self.named(workload, inputs)
        return (attended(workload, torch.float64, **given),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        """Up to an eighth of the keys at either end are padding, and NaN."""
        from tuner.ops.attention.reference import visible

        given, keys = self.named(workload, inputs), workload.shape["keys"]
        given["q"].normal_(std=_SPREAD, generator=generator)
        for name, low in zip(BOUNDS, (0, keys - keys // 8), strict=True):
            if name in given:
                given[name].random_(low, low + keys // 8 + 1, generator=generator)
        if "key_mask" in given:  # the second half has no holes, as most tiles do not
            given["key_mask"].fill_(1)[:, : keys // 2].bernoulli_(0.7, generator=generator)
        valid, _, _ = visible(workload, given["q"].device, *map(given.get, BOUNDS))
        for name in "kv":
            given[name].normal_(generator=generator)
            given[name].masked_fill_(~valid[:, None, :, None], math.nan)

    def tolerance(self, workload: Workload) -> Tolerance:
        # Tensor cores take the weights in the operands' type. A score's own error, which grows
        # with the head size, comes back multiplied by v.
        rounding, dim = DTYPES[workload.dtype].epsilon, workload.shape["dim"]
        return Tolerance(rounding, 1.5 * rounding + DTYPES["fp32"].epsilon * (64 + 16 * dim**0.5))

    def flops(self, workload: Workload) -> int:
        batch, heads, _, queries, keys, dim = workload.shape.values()
        return 4 * batch * heads * dim * Mask.of(workload).pairs(queries, keys)

    def traffic(self, workload: Workload) -> int:
        """Keys that lie before every window are not read."""
        _, _, _, queries, keys, _ = workload.shape.values()
        first, _ = Mask.of(workload).seen(0, queries, (0, keys))
        return super().traffic(workload.resized({"keys": keys - first}))

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        q, k, v, _, *bounds, key_mask = arguments
        (dtype, shape), (_, cache) = map(check_alike, ({"q": q}, {"k": k, "v": v}))
        check_like("k", k, "q", q, cache)
        if len(shape) != 4:
            raise ValueError(f"q has shape {shape}; it must be [batch, heads, queries, dim]")
        batch, heads, queries, dim = shape
        if len(cache) != 4 or (cache[0], cache[3]) != (batch, dim):
            raise ValueError(
                f"k has shape {cache}; it must be [{batch}, kv_heads, keys, {dim}] to match q"
            )
        for name, bound in zip(BOUNDS, bounds, strict=True):
            if bound is not None:
                _check_bound(name, bound, batch)
        given = {name: bound is not None for name, bound in zip(BOUNDS, bounds, strict=True)}
        if key_mask is not None:
            _check_key_mask(key_mask, (batch, cache[2]))
        given["key_mask"] = key_mask is not None
        sizes = batch, heads, cache[1], queries, cache[2], dim
        named = dict(zip(self.size_names, sizes, strict=True))
        return Call(self.checked(named, dtype, {**options, **given}), (shape,))


def _check_bound(name: str, bound: Tensor, batch: int) -> None:
    import torch

    if bound.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {bound.dtype}; it must be torch.int32 or torch.int64")
    if bound.shape != (batch,):
        raise ValueError(f"{name} has shape {tuple(bound.shape)}; it must be ({batch},) to match q")


def _check_key_mask(mask: Tensor, shape: tuple[int, int]) -> None:
    import torch

    if mask.dtype not in (torch.bool, torch.uint8):
        raise TypeError(f"key_mask has dtype {mask.dtype}; it must be torch.bool or torch.uint8")
    if mask.shape != shape:
        raise ValueError(f"key_mask has shape {tuple(mask.shape)}; it must be {shape} to match k")
