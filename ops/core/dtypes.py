"""Element types: their canonical names, other spellings and properties."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DType:
    """An element type. `name` is the spelling that the database stores."""

    name: str
    long_name: str  # as torch and TVM spell it
    bits: int
    epsilon: float  # the gap between 1 and the next value
    aliases: tuple[str, ...] = ()

    @property
    def torch(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.long_name)
        return dtype

    @property
    def itemsize(self) -> int:
        """The bytes of one torch element, which packs two values of a 4-bit type."""
        return max(self.bits // 8, 1)

    @property
    def per_element(self) -> int:
        """The number of values in one torch element."""
        return max(8 // self.bits, 1)

    @property
    def kernel_name(self) -> str:
        """The type that generated kernels take: TVM's own fp8 and fp4 are not to be trusted."""
        return "uint8" if self.name in ("fp8", "fp4") else self.long_name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp32", "float32", 32, 2.0**-23, ("f32", "float", "single")),
        DType("fp16", "float16", 16, 2.0**-10, ("f16", "half")),
        DType("bf16", "bfloat16", 16, 2.0**-7),
        DType("fp8", "float8_e4m3fn", 8, 2.0**-3, ("fp8e4m3", "fp8e4m3fn", "float8e4m3", "e4m3")),
        DType("int8", "int8", 8, 0.0, ("i8", "s8")),
        DType("fp4", "float4_e2m1fn_x2", 4, 0.5, ("fp4e2m1", "float4e2m1fn", "e2m1")),
        DType("uint8", "uint8", 8, 0.0, ("u8",)),
        DType("int32", "int32", 32, 0.0, ("i32", "s32")),
        DType("int64", "int64", 64, 0.0, ("i64", "s64")),
    )
}
FLOATS = ("bf16", "fp16", "fp32")
LOW_PRECISION = ("fp8", "int8", "fp4")  # codes, which usually come with scales


def _squashed(spelling: str) -> str:
    return re.sub(r"[\s_-]", "", spelling.lower()).removeprefix("torch.")


_SPELLINGS = {
    _squashed(spelling): dtype.name
    for dtype in DTYPES.values()
    for spelling in (dtype.name, dtype.long_name, *dtype.aliases)
}


def find_dtype(spelling: object) -> str | None:
    """The canonical name for a `torch.dtype` or any spelling of one; None if there is none."""
    return _SPELLINGS.get(_squashed(str(spelling)))


def parse_dtype(spelling: object) -> str:
    """Find a type as `find_dtype` does, but raise `ValueError` for an unknown one."""
    name = find_dtype(spelling)
    if name is None:
        raise ValueError(f"unknown dtype {spelling!r}; known: {', '.join(DTYPES)}")
    return name
