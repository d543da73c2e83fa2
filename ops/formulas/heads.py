"""Formulas over each head of q, k and v: their norms, RoPE, and the write to a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.operator import Defaults, Option, Tensors
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Workload
from tuner.ops.declared.graph import Graph, Parameter, Stage
from tuner.ops.declared.nodes import ONE, ZERO, Node, axes_of, call, const
from tuner.ops.formulas.base import FormulaOperator, formula_options, load, numbered, size
from tuner.ops.formulas.language import operands_of
from tuner.ops.formulas.stages import COLUMN, Rows

if TYPE_CHECKING:
    from torch import Generator, Tensor

_SHARED = (*numbered("c", 4), *numbered("t", 4))
_EXAMPLE = "c0*q*rsqrt(mean(q*q)+1e-6)*t0,k*t0"


def _parse_width(name: str, value: object) -> int:
    if not str(value).strip().isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return int(str(value))


_TABLE = {"table": Option(0, _parse_width, "the width of each t, if that is less than dim")}


class FusedHeads(FormulaOperator):
    name = "fused_heads"
    summary = "formulas of q and k[batch, tokens, heads, dim], c[dim] and t[batch, tokens, table]"
    size_names: tuple[str, ...] = ("batch", "tokens", "heads", "kv_heads", "dim")
    request_sizes: tuple[str, ...] = ("batch", "tokens")
    fixed_sizes, sources = ("dim",), ["q", "k"]
    arguments: tuple[str, ...] = ("q", "k", *_SHARED)
    optional: ClassVar[tuple[str, ...]] = _SHARED
    strided = ("q", "k", "v", *numbered("t", 4))
    options: ClassVar = formula_options(_EXAMPLE) | _TABLE
    defaults = {
        "cuda": Defaults("bf16", [(1, tokens, 32, 8, 64) for tokens in (1, 2048)]),
        "cpu": Defaults("fp32", [(1, tokens, 9, 3, 64) for tokens in (1, 256)]),
    }

    def build(self, workload: Workload) -> Graph:
        terms, dim = self.results_of(workload), const(workload.shape["dim"])
        if [{*operands_of(each)} & {*"qkv"} for each in terms] != [{*own} for own in self.sources]:
            raise ValueError(
                f"the formula must have a result for each of {', '.join(self.sources)}"
            )
        tokens = size("batch"), size("tokens")
        table = const(int(workload.options.get("table", dim.tag)))
        shapes = {name: (dim,) if name[0] == "c" else (*tokens, table) for name in _SHARED}
        shared: dict[str, tuple[Node | None, Node]] = {
            name: (shape[-1], load(name, *axes_of(shape[:-1]), COLUMN))
            for name, shape in shapes.items()
        }
        inputs, results, stages = [], [], list[Stage]()
        for at, (name, formula) in enumerate(zip(self.sources, terms, strict=True)):
            shape = *tokens, size("kv_heads" if at else "heads")
            rows = Rows(shape, {name: (dim, load(name, *axes_of(shape), COLUMN))} | shared)
            result, to = self.result(workload, at, (*shape, dim))
            rows.result(result.name, formula, dim, to)
            inputs.append(self.parameter(workload, name, *shape, dim))
            results.append(result)
            stages += rows.stages
        inputs += self.places(workload)
        inputs += (
            self.parameter(workload, own, *shapes[own]) for own in self.used(workload, shapes)
        )
        return self.assembled(inputs, results, stages)

    def result(
        self, workload: Workload, at: int, shape: tuple[Node, ...]
    ) -> tuple[Parameter, tuple[Node, ...]]:
        """A source's result, and where its elements go if that is not their own place."""
        return self.parameter(workload, f"y{at}", *shape), ()

    def places(self, workload: Workload) -> list[Parameter]:
        return []

    def sizes_of(self, given: Mapping[str, Any]) -> Sequence[Any]:
        return *given["q"].shape[:3], *given["k"].shape[2:]

    def values(self, workload: Workload, given: Mapping[str, Any]) -> list[Tensor]:
        from tuner.ops.formulas.in_torch import evaluated

        operands = {n: given[n] for n in self.used(workload, self.arguments)}
        operands |= {n: t[:, :, None] for n, t in operands.items() if n[0] == "t"}
        return evaluated(self.results_of(workload), operands)

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        given = dict(zip(self.arguments, arguments, strict=True))
        return self.rounded(workload, self.values(workload, given))


class CachedHeads(FusedHeads):
    """As in torch, a negative place counts from the end, and one outside the cache is an error."""

    name = "cached_heads"
    summary = "fused_heads, with k and v written to caches [batch, kv_heads, slots, dim]"
    size_names, request_sizes = (*FusedHeads.size_names, "slots"), ("batch", "tokens", "slots")
    sources, written = ["q", "k", "v"], ("k_cache", "v_cache")
    arguments = (*sources, *written, "places", *_SHARED)
    options: ClassVar = {
        **formula_options(f"{_EXAMPLE},v"),
        **_TABLE,
        "consecutive": Option(False, parse_bool, "places has only the first token's slot"),
    }
    defaults = {
        target: Defaults(own.dtype, [(*shape, 2048) for shape in own.shapes])
        for target, own in FusedHeads.defaults.items()
    }

    def places(self, workload: Workload) -> list[Parameter]:
        count = ONE if "consecutive" in workload.options else size("tokens")
        return [Parameter("places", "int64", (count,))]

    def result(
        self, workload: Workload, at: int, shape: tuple[Node, ...]
    ) -> tuple[Parameter, tuple[Node, ...]]:
        if not at:
            return super().result(workload, at, shape)
        (batch, token, head, column), slots = axes_of(shape), size("slots")
        place = Node("load", (token,), "places", "int")
        if "consecutive" in workload.options:
            place = call("add", Node("load", (ZERO,), "places", "int"), token)
        place = call("select", call("lt", place, ZERO), call("add", place, slots), place)
        cache = self.parameter(workload, self.written[at - 1], shape[0], shape[2], slots, shape[3])
        return cache, (batch, head, call("inside", place, slots), column)

    def sizes_of(self, given: Mapping[str, Any]) -> Sequence[Any]:
        return *super().sizes_of(given), given["k_cache"].shape[2]

    def flaw(self, workload: Workload) -> str | None:
        tokens, slots = workload.shape["tokens"], workload.shape["slots"]
        if type(tokens) is type(slots) is int and tokens > slots:
            return f"{tokens} tokens do not fit in a cache of {slots} slots"
        return super().flaw(workload)

    def traffic(self, workload: Workload) -> int:
        return super().traffic(workload.resized({"slots": workload.shape["tokens"]}))

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        """No two tokens share a slot."""
        import torch

        places = self.named(workload, inputs)["places"]
        super().fill(workload, inputs, generator)
        free = workload.shape["slots"] - workload.shape["tokens"] + len(places)
        places.copy_(torch.randperm(free, generator=generator, device=places.device)[: len(places)])

    def check_values(self, workload: Workload, arguments: Sequence[Any]) -> None:
        places, slots = arguments[self.arguments.index("places")].tolist(), workload.shape["slots"]
        for place in (min(places), max(places) + workload.shape["tokens"] - len(places)):
            if not -slots <= place < slots:
                raise IndexError(f"index {place} is out of bounds for a cache of {slots} slots")

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        import torch

        given = dict(zip(self.arguments, arguments, strict=True))
        (q, *others), places = self.values(workload, given), given["places"]
        if "consecutive" in workload.options:
            places = places + torch.arange(workload.shape["tokens"], device=places.device)
        for name, value in zip(self.written, others, strict=True):
            given[name][:, :, places] = value.transpose(1, 2).to(given[name].dtype)
        return self.rounded(workload, [q])
