"""New keys and values into their slots of a paged cache, alone or together with RoPE."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.attention import cache
from tuner.ops.attention.base import check_indices
from tuner.ops.attention.cache import CACHE_OPTIONS, PAGE_OPTION, SCALES, Cache, Cached
from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.low_precision import encode
from tuner.ops.core.operator import Call, Defaults, Operand, Tensors, Tolerance
from tuner.ops.core.workload import Options, Workload
from tuner.ops.rope.op import Rope

if TYPE_CHECKING:
    from torch import Generator, Tensor

_ROPE = Rope()


class AppendKv(Cached):
    name = "append_kv"
    summary = "k and v[tokens, kv_heads, dim] into their slots of a paged cache"
    size_names: tuple[str, ...] = ("tokens", "kv_heads", "pages", "dim")
    request_sizes, dtypes = ("tokens", "pages"), FLOATS
    reaches: ClassVar = {"tokens": 8, "pages": math.inf}
    options: ClassVar = PAGE_OPTION | CACHE_OPTIONS
    defaults = {
        "cuda": Defaults("bf16", [(tokens, 8, 1024, 128) for tokens in (8, 512)]),
        "cpu": Defaults("fp32", [(tokens, 8, 64, 128) for tokens in (8, 512)]),
    }
    written, optional = ("k_cache", "v_cache"), SCALES
    arguments: tuple[str, ...] = ("k", "v", *written, "slots", *SCALES)

    def flaw(self, workload: Workload) -> str | None:
        return Cache.of(workload).flaw

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        stored, rows = Cache.of(workload), (workload.shape["tokens"], workload.shape["kv_heads"])
        return (
            Operand("k", (*rows, stored.dim), workload.dtype),
            Operand("v", (*rows, stored.v_dim), workload.dtype),
            Operand("slots", rows[:1], "int64"),
            *stored.scale_operands(rows[1]),
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        both = Cache.of(workload).paged_operands(
            workload.shape["pages"], workload.shape["kv_heads"]
        )
        return tuple(replace(own, weight=False) for own in both)

    def flops(self, workload: Workload) -> int:
        return sum(own.numel for own in self.inputs(workload))

    def traffic(self, workload: Workload) -> int:
        """Only the tokens' own slots are written."""
        pages = -(-workload.shape["tokens"] // Cache.of(workload).page)
        return super().traffic(workload.resized({"pages": pages}))

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        """No two tokens share a slot. Every seventh has none, like those that find no room."""
        import torch

        given, room = self.named(workload, inputs), _slots(workload)
        for name, tensor in given.items():
            if name in SCALES:
                tensor.uniform_(0.005, 0.02, generator=generator)  # so that some values saturate
            elif name != "slots":
                tensor.normal_(generator=generator)
        slots = given["slots"].fill_(-1)
        slots[:room] = torch.randperm(room, generator=generator, device=slots.device)[: len(slots)]
        slots[6::7] = -1

    def reference(self, workload: Workload, inputs: Tensors) -> tuple[Tensor, ...]:
        """What is not written is NaN, as it is before a kernel is verified."""
        import torch

        given = self.named(workload, inputs)
        results, is_kept = (
            [*map(torch.Tensor.double, self.turned(workload, given))],
            given["slots"] >= 0,
        )
        for own, name in zip(self.outputs(workload)[-2:], "kv", strict=True):
            whole = given[name].new_full(own.shape, math.nan, dtype=torch.float64)
            rows = _stored(workload, given, name).double()
            whole.flatten(0, 1)[given["slots"][is_kept]] = rows[is_kept]
            results.append(whole)
        return tuple(results)

    def tolerance(self, workload: Workload) -> Tolerance:
        return Tolerance(0, 0)

    def check_values(self, workload: Workload, arguments: Sequence[Any]) -> None:
        slots = arguments[self.arguments.index("slots")].tolist()
        if (last := max(slots, default=-1)) >= _slots(workload):
            raise IndexError(f"slot {last} is out of bounds for {_slots(workload)} slots")

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        given = self.given(arguments)
        (dtype, shape), k_cache = check_alike({"k": given["k"]}), given["k_cache"]
        if len(shape) != 3:
            raise ValueError(f"k has shape {shape}; it must be [tokens, kv_heads, dim]")
        implied = cache.described_pages(given, "k")
        if k_cache.shape[2] != shape[1]:
            raise ValueError(f"k has {shape[1]} heads, and k_cache has {k_cache.shape[2]}")
        check_like("v", given["v"], "k", given["k"], (*shape[:2], given["v_cache"].shape[3]))
        check_indices("slots", given["slots"], shape[:1], "k")
        sizes = {"tokens": shape[0], "kv_heads": shape[1], "pages": k_cache.shape[0]}
        return self.call_of(given, sizes | {"dim": shape[2]}, dtype, {**options, **implied})

    def call_of(
        self, given: Mapping[str, Any], sizes: dict[str, int], dtype: str, options: dict[str, Any]
    ) -> Call:
        return Call(self.checked(sizes, dtype, options), ())

    def turned(self, workload: Workload, given: dict[str, Any]) -> tuple[Tensor, ...]:
        """The results that a call returns. It may replace `given["k"]`."""
        return ()

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        """It reads no slot on the host: a token that has none repeats another's write."""
        import torch

        from tuner.ops.core.torch_internals import is_transformed, may_differentiate

        given = self.given(arguments)
        results, slots, page = self.turned(workload, given), given["slots"], Cache.of(workload).page
        if slots.is_cpu and type(slots) is torch.Tensor and not is_transformed():
            self.check_values(workload, arguments)
        if not len(slots):
            return results
        is_kept, own = slots >= 0, torch.arange(len(slots), device=slots.device)
        tokens = torch.where(is_kept, own, slots.argmax())
        places = slots[tokens].clamp(min=0) // page, slots[tokens] % page
        for name in "kv":
            into, rows = given[f"{name}_cache"], _stored(workload, given, name)
            if into.itemsize == 1:  # torch has few kernels for fp8
                into, rows = into.view(torch.uint8), rows.view(torch.uint8)
            into[places] = torch.where(is_kept.any(), rows.detach()[tokens], into[places])
            if may_differentiate(rows):  # zeros, which carry each token's derivative only once
                into.index_put_(places, (rows - rows.detach()) * is_kept[:, None, None], True)
        return results


class RopeAppendKv(AppendKv):
    """Only compiled graphs call it. k is rounded to its type, as it is between the two calls."""

    name, has_function = "rope_append_kv", False
    summary = "rope, with k and v written to their slots of a paged cache"
    size_names = (*AppendKv.size_names, "heads", "pairs")
    options: ClassVar = AppendKv.options | Rope.options
    defaults = {
        target: Defaults(own.dtype, [(*shape, 32, 64) for shape in own.shapes])
        for target, own in AppendKv.defaults.items()
    }
    arguments = ("q", "cos", "sin", *AppendKv.arguments)

    def rope_of(self, workload: Workload) -> Workload:
        sizes = tuple((name, workload.shape[name]) for name in _ROPE.size_names)
        settings = tuple(each for each in workload.settings if each[0] in _ROPE.options)
        return Workload(_ROPE.name, sizes, workload.dtype, settings=settings)

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        return _ROPE.reconcile(dtype, sparsity, given)

    def call_options(self, workload: Workload) -> dict[str, object]:
        return _ROPE.call_options(self.rope_of(workload))

    def flaw(self, workload: Workload) -> str | None:
        return _ROPE.flaw(self.rope_of(workload)) or super().flaw(workload)

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        q, _, cos, sin = _ROPE.inputs(self.rope_of(workload))
        return q, cos, sin, *super().inputs(workload)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return _ROPE.outputs(self.rope_of(workload))[0], *super().outputs(workload)

    def tolerance(self, workload: Workload) -> Tolerance:
        """Two products may cancel, and the reference is rounded too."""
        return Tolerance(DTYPES[workload.dtype].epsilon, 32 * DTYPES["fp32"].epsilon)

    def excusing_ties(
        self, workload: Workload, inputs: Tensors, outputs: Tensors, expected: Tensors
    ) -> Tensors:
        """A key's last bit may tip it to the next fp8 code."""
        if Cache.of(workload).dtype != "fp8":
            return expected
        (q, k, v), got = expected, outputs[1].double()
        is_next = (got - k).abs() <= (k.abs() * DTYPES["fp8"].epsilon).clamp(min=2**-9)
        return q, got.where(is_next, k), v

    def call_of(
        self, given: Mapping[str, Any], sizes: dict[str, int], dtype: str, options: dict[str, Any]
    ) -> Call:
        own = {name: value for name, value in options.items() if name in _ROPE.options}
        rope = _ROPE.describe([given[name] for name in _ROPE.arguments], own)
        workload = self.checked(sizes | rope.workload.shape, dtype, options | rope.workload.options)
        return Call(workload, rope.result_shapes[:1])

    def turned(self, workload: Workload, given: dict[str, Any]) -> tuple[Tensor, ...]:
        q, given["k"] = _ROPE.in_torch(self.rope_of(workload), *map(given.get, _ROPE.arguments))
        return (q,)


def _slots(workload: Workload) -> int:
    return workload.shape["pages"] * Cache.of(workload).page


def _stored(workload: Workload, given: Mapping[str, Any], name: str) -> Tensor:
    """New keys or values in the cache's type."""
    rows, scale = given[name], given.get(f"{name}_scale")
    if Cache.of(workload).dtype != "fp8":
        return rows  # type: ignore[no-any-return]
    return encode(rows.float() if scale is None else rows.float() / scale.reshape(-1, 1), "fp8")
