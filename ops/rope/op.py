"""Rotary position embeddings, for the queries and the keys together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Option
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Options, Workload
from tuner.ops.declared.base import BuiltIn

if TYPE_CHECKING:
    from torch import Tensor


class Rope(BuiltIn):
    name, aliases = "rope", ("rotary",)
    summary = "q and k, with pairs of each head's values turned by their token's angles"
    size_names = ("tokens", "heads", "kv_heads", "dim", "pairs")
    request_sizes, dtypes = ("tokens",), FLOATS
    arguments = strided = ("q", "k", "cos", "sin")
    options: ClassVar = {
        "interleaved": Option(
            False, parse_bool, "a pair is two neighbours, and not one of each half"
        ),
        "fp32_angles": Option(False, parse_bool, "cos and sin are fp32, though q and k are not"),
    }
    defaults = {
        "cuda": Defaults("bf16", [(m, 32, 8, 128, 64) for m in (1, 64, 512, 4096)]),
        "cpu": Defaults("fp32", [(m, 32, 8, 64, 32) for m in (1, 16, 256)]),
    }

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        return {**given, "fp32_angles": False} if dtype == "fp32" else given

    def call_options(self, workload: Workload) -> dict[str, object]:
        return {"interleaved": self.all_options(workload)["interleaved"]}

    def flaw(self, workload: Workload) -> str | None:
        dim, pairs = workload.shape["dim"], workload.shape["pairs"]
        if 2 * pairs <= dim:
            return None
        return (
            f"cos and sin have {pairs} pairs, which do not fit in a head of {dim};"
            " if they repeat each angle, give their first half"
        )

    def rows(self, workload: Workload) -> tuple[int, int, int]:
        tokens, heads, kv_heads, dim, _ = workload.shape.values()
        return tokens * (heads + kv_heads), dim, 0

    def flops(self, workload: Workload) -> int:
        return 6 * self.rows(workload)[0] * workload.shape["pairs"]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        tokens, heads, kv_heads, dim, pairs = workload.shape.values()
        angles = "fp32" if workload.options.get("fp32_angles") else workload.dtype
        return (
            Operand("q", (tokens, heads, dim), workload.dtype),
            Operand("k", (tokens, kv_heads, dim), workload.dtype),
            *(Operand(name, (tokens, pairs), angles) for name in ("cos", "sin")),
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return tuple(Operand(f"{t.name}_out", t.shape, t.dtype) for t in self.inputs(workload)[:2])

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        q, k, cos, sin = arguments
        (dtype, shape), (_, keys) = check_alike({"q": q}), check_alike({"k": k})
        angles, table = check_alike({"cos": cos, "sin": sin})
        if len(shape) < 3:
            raise ValueError(f"q has shape {shape}; it must be [tokens, heads, dim]")
        *tokens, heads, dim = shape
        if [*keys[:-2]] != tokens:
            raise ValueError(
                f"q has shape {shape} and k {keys}; they must be [tokens, heads, dim] with the same"
                " tokens, so transpose them if their heads come first"
            )
        check_like("k", k, "q", q, (*tokens, keys[-2], dim))
        if angles not in (dtype, "fp32"):
            raise TypeError(f"cos has dtype {cos.dtype}; it must be fp32, or match q, {q.dtype}")
        if not table or [*table[:-1]] != tokens:
            wanted = ", ".join(map(str, tokens))
            raise ValueError(f"cos has shape {table}; it must be [{wanted}, pairs] to match q")
        sizes = math.prod(tokens), heads, keys[-2], dim, table[-1]
        given = {**options, "fp32_angles": angles != dtype}
        workload = self.checked(dict(zip(self.size_names, sizes, strict=True)), dtype, given)
        return Call(workload, (shape, keys))

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        import torch

        q, k, cos, sin = arguments
        cos, sin, pairs = cos[..., None, :].float(), sin[..., None, :].float(), cos.shape[-1]
        axis = -1 if workload.options.get("interleaved") else -2

        def turned(x: Tensor) -> Tensor:
            shape = (pairs, 2) if axis == -1 else (2, pairs)
            a, b = x[..., : 2 * pairs].float().unflatten(-1, shape).unbind(axis)
            both = torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(-2)
            return torch.cat((both.to(x.dtype), x[..., 2 * pairs :]), -1)

        return turned(q), turned(k)
