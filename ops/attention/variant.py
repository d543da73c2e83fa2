"""What a model changes in attention, whether its cache is contiguous or paged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from tuner.ops.attention import scores
from tuner.ops.attention.cache import CACHE_OPTIONS, Cache, parse_count
from tuner.ops.core.dtypes import find_dtype
from tuner.ops.core.operator import Operand, Option
from tuner.ops.core.parsing import number_parser, parse_bool
from tuner.ops.core.workload import Options, Workload
from tuner.ops.declared.nodes import Node

if TYPE_CHECKING:
    from torch import Tensor

TENSORS = ("sinks", "k_scale", "v_scale", "score_table")
VARIANT_OPTIONS = CACHE_OPTIONS | {
    "softcap": Option(0.0, number_parser(0.0), "each score s becomes softcap * tanh(s / softcap)"),
    "sinks": Option(False, parse_bool, "a tensor gives each head a score that has no value"),
    "fp32_sinks": Option(False, parse_bool, "the sinks are fp32, though q is not", in_packing=True),
    "score_mod": Option(scores.NONE, scores.parse_score_mod, "a formula that changes each score"),
    "score_table": Option(0, parse_count, "the columns of the table that score_mod reads"),
}


@dataclass(frozen=True)
class Variant:
    cache: Cache
    softcap: float  # 0 for none
    score_mod: Node | None
    table_width: int
    sinks: str | None  # their type

    @classmethod
    def of(cls, workload: Workload) -> Self:
        options = workload.options
        sinks = "fp32" if "fp32_sinks" in options else workload.dtype
        return cls(
            Cache.of(workload),
            float(options.get("softcap", 0)),
            scores.read(str(options["score_mod"])) if "score_mod" in options else None,
            int(options.get("score_table", 0)),
            sinks if "sinks" in options else None,
        )

    @property
    def changes_scores(self) -> bool:
        return bool(self.softcap or self.score_mod)

    def operands(self, heads: Any, kv_heads: Any) -> tuple[Operand, ...]:
        return (
            *([Operand("sinks", (heads,), self.sinks)] if self.sinks else []),
            *self.cache.scale_operands(kv_heads),
            *[Operand("score_table", (heads, self.table_width), "fp32")] * bool(self.table_width),
        )


def variant_options(workload: Workload) -> Options:
    return {name: value for name, value in workload.settings if name in VARIANT_OPTIONS}


def is_plain(workload: Workload) -> bool:
    return not variant_options(workload)


def fits_sdpa(workload: Workload) -> bool:
    """Whether torch's attention computes it, once any narrower values are padded."""
    cache = Cache.of(workload)
    return variant_options(workload).keys() <= {"v_dim"} and cache.v_dim <= cache.dim


def reconciled(dtype: str, given: Options) -> Options:
    text = str(given.get("score_mod", scores.NONE))
    reads_table = text != scores.NONE and scores.reads_table(scores.read(text))
    if reads_table and not given.get("score_table"):
        raise ValueError("score_mod reads a table, so score_table must be given")
    if given.get("score_table") and not reads_table:
        raise ValueError("score_table is given, but no score_mod reads it")
    if 0 < float(given.get("softcap", 0)) < 2.0**-100:
        raise ValueError(f"softcap is {given['softcap']}; it must be from 2^-100 up, or None")
    return {**given, "fp32_sinks": False} if dtype == "fp32" or not given.get("sinks") else given


def described(given: Mapping[str, Tensor | None], dtype: str, heads: int) -> dict[str, object]:
    """Check a call's sinks and table, and return the options that they imply."""
    options: dict[str, object] = {"sinks": False, "fp32_sinks": False, "score_table": 0}
    if (sinks := given["sinks"]) is not None:
        if find_dtype(sinks.dtype) not in (dtype, "fp32"):
            raise TypeError(f"sinks has dtype {sinks.dtype}; it must be fp32, or match q")
        if sinks.shape != (heads,):
            raise ValueError(f"sinks has shape {tuple(sinks.shape)}; it must be ({heads},)")
        options |= {"sinks": True, "fp32_sinks": find_dtype(sinks.dtype) != dtype}
    if (table := given["score_table"]) is not None:
        if find_dtype(table.dtype) != "fp32":
            raise TypeError(f"score_table has dtype {table.dtype}; it must be torch.float32")
        if table.shape[:1] != (heads,) or table.ndim > 2 or 0 in table.shape[1:]:
            raise ValueError(
                f"score_table has shape {tuple(table.shape)};"
                f" it must be [{heads}] or [{heads}, columns], with a row for each head"
            )
        options["score_table"] = int((*table.shape, 1)[1])
    return options
