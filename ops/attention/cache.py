"""How keys and values are stored: their sizes, their type and scales, and their pages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from tuner.ops.core.dtypes import find_dtype
from tuner.ops.core.operator import Operand, Operator, Option
from tuner.ops.core.parsing import choice_parser, dtype_parser
from tuner.ops.core.workload import Workload
from tuner.ops.weights.sparse.patterns import DENSE

if TYPE_CHECKING:
    from torch import Tensor

SCALES = ("k_scale", "v_scale")
_USUAL_PAGE, _MOST_PAGE = 16, 256


def parse_count(name: str, value: object) -> int:
    if not str(value).strip().isdecimal() or int(str(value)) >= 2**31:
        raise ValueError(f"{name} must be a whole number under 2^31, not {value!r}")
    return int(str(value))


def _parse_page(name: str, value: object) -> int:
    page = parse_count(name, value)
    if page.bit_count() != 1 or page > _MOST_PAGE:
        raise ValueError(
            f"a page has {page} slots; it must have a power of two up to {_MOST_PAGE},"
            " in a cache of [pages, page, kv_heads, dim]"
        )
    return page


_parse_scale = choice_parser(("none", "tensor", "head"))
PAGE_OPTION = {"page": Option(_USUAL_PAGE, _parse_page, "the slots in a page", in_packing=True)}
CACHE_OPTIONS = {
    "v_dim": Option(0, parse_count, "the values' head size, if it is not dim", in_packing=True),
    "kv_dtype": Option("none", dtype_parser(("none", "fp8")), "the cache's type", in_packing=True),
    "k_scale": Option("none", _parse_scale, "fp8 keys have a scale: one, or one for each head"),
    "v_scale": Option("none", _parse_scale, "likewise fp8 values"),
}


@dataclass(frozen=True)
class Cache:
    dtype: str
    dim: int
    v_dim: int
    page: int
    scales: tuple[tuple[str, bool], ...]  # each one's name, and whether every head has its own

    @classmethod
    def of(cls, workload: Workload) -> Self:
        options, dim = workload.options, workload.shape["dim"]
        return cls(
            str(options.get("kv_dtype", workload.dtype)),
            dim,
            int(options.get("v_dim", 0)) or dim,
            int(options.get("page", _USUAL_PAGE)),
            tuple((name, options[name] == "head") for name in SCALES if name in options),
        )

    def scale_operands(self, kv_heads: Any) -> list[Operand]:
        return [Operand(name, (kv_heads if each else 1,), "fp32") for name, each in self.scales]

    def paged_operands(self, pages: Any, kv_heads: Any) -> tuple[Operand, Operand]:
        keys = Operand("k_cache", (pages, self.page, kv_heads, self.dim), self.dtype, weight=True)
        return keys, replace(keys, name="v_cache", shape=(*keys.shape[:3], self.v_dim))

    @property
    def flaw(self) -> str | None:
        if self.scales and self.dtype != "fp8":
            return f"{self.scales[0][0]} is for keys and values in fp8, and these are {self.dtype}"
        return None


class Cached(Operator):
    """An operator that has the options of a cache."""

    def given(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """A call's arguments by name."""
        named = dict(zip(self.arguments, arguments, strict=True))
        for name, value in named.items():
            if value is None and name not in self.optional:
                raise TypeError(f"{name} must be a torch.Tensor, not None")
        return named

    def checked(
        self,
        sizes: Mapping[str, int],
        dtype: str,
        options: Mapping[str, object],
        sparsity: str = DENSE,
    ) -> Workload:
        """Drop a `v_dim` that is only `dim` again."""
        workload = super().checked(sizes, dtype, options, sparsity)
        kept = (each for each in workload.settings if each[0] != "v_dim" or each[1] != sizes["dim"])
        return replace(workload, settings=tuple(kept))


def described(given: Mapping[str, Any], lead: str, names: tuple[str, str]) -> dict[str, object]:
    """Check the keys and values of these `names`, and return the options that they imply."""
    k, v = (given[name] for name in names)
    if k.dtype != given[lead].dtype and find_dtype(k.dtype) != "fp8":
        raise TypeError(
            f"{names[0]} has dtype {k.dtype}; it must match {lead}, {given[lead].dtype},"
            " or be torch.float8_e4m3fn"
        )
    if v.dtype != k.dtype:
        raise TypeError(f"{names[1]} has dtype {v.dtype}; it must match {names[0]}, {k.dtype}")
    if v.shape[:-1] != k.shape[:-1] or v.shape[-1] == 0 != k.shape[-1]:
        wanted = ", ".join(map(str, k.shape[:-1]))
        raise ValueError(
            f"{names[1]} has shape {tuple(v.shape)}; it must be [{wanted}, dim] to match {names[0]}"
        )
    return {
        "kv_dtype": "fp8" if k.dtype != given[lead].dtype else "none",
        "v_dim": 0 if v.shape[-1] == k.shape[-1] else int(v.shape[-1]),
    }


def described_scales(given: Mapping[str, Tensor | None], kv_heads: int) -> dict[str, object]:
    options: dict[str, object] = dict.fromkeys(SCALES, "none")
    for name in SCALES:
        if (scale := given[name]) is None:
            continue
        if find_dtype(scale.dtype) != "fp32":
            raise TypeError(f"{name} has dtype {scale.dtype}; it must be torch.float32")
        if scale.numel() != 1 and scale.shape != (kv_heads,):
            raise ValueError(
                f"{name} has shape {tuple(scale.shape)}; it must be one value, or ({kv_heads},)"
            )
        options[name] = "tensor" if scale.numel() == 1 else "head"
    return options


def described_pages(given: Mapping[str, Any], lead: str) -> dict[str, object]:
    """The options that a paged cache and its scales imply."""
    shape, dim = tuple(given["k_cache"].shape), given[lead].shape[-1]
    if len(shape) != 4 or shape[3] != dim:
        raise ValueError(
            f"k_cache has shape {shape}; it must be [pages, page, kv_heads, {dim}] to match {lead}"
        )
    options = described(given, lead, ("k_cache", "v_cache"))
    return options | described_scales(given, shape[2]) | {"page": int(shape[1])}
