"""The options of row quantisation."""

from dataclasses import dataclass
from typing import Self

from tuner.ops.core.dtypes import DTYPES, LOW_PRECISION
from tuner.ops.core.operator import Operand, Option, with_defaults
from tuner.ops.core.parsing import choice_parser, dtype_parser
from tuner.ops.core.workload import Options, Workload
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS, parse_sparsity

SMALLEST_SCALE = 2.0**-126  # the least normal fp32; a row of zeros gets it
GROUP_SIZES = tuple(2**power for power in range(4, 13))


def _parse_group_size(name: str, value: object) -> int:
    text = str(value).strip().lower()
    if text in ("none", "0"):
        return 0
    if not text.isdecimal() or int(text) not in GROUP_SIZES:
        raise ValueError(f"{name} must be a power of two from 16 to 4096, or none, not {value!r}")
    return int(text)


def _parse_lift(name: str, value: object) -> str:
    """2:4 needs no lifting."""
    pattern = parse_sparsity(value)
    return pattern if pattern != DENSE and PATTERNS[pattern].slides else "none"


OPTIONS = {
    "out_dtype": Option("fp8", dtype_parser(LOW_PRECISION), "the type of the codes"),
    "group_size": Option(0, _parse_group_size, "columns that share a scale; 0 is all"),
    "scale": Option("computed", choice_parser(("computed", "tensor", "row")), "or given"),
    "lift": Option("none", _parse_lift, "the sparsity of the weight that the codes are for"),
}


def check_options(given: Options) -> Options:
    if given.get("group_size") and given.get("scale", "computed") != "computed":
        raise ValueError("group_size is for computed scales; give either it or scale")
    if given.get("group_size") and given.get("lift", "none") != "none":
        raise ValueError("lifted codes have a scale for each row; give either group_size or lift")
    return given


@dataclass(frozen=True)
class QuantizeSpec:
    """All that a workload says besides its sizes."""

    dtype: str
    out_dtype: str
    group_size: int  # 0: the whole row
    scale: str  # "computed", or what shares a given one: "tensor" or "row"
    lift: str  # "none", or the sliding pattern that the codes are lifted for

    @classmethod
    def of(cls, workload: Workload) -> Self:
        return cls(workload.dtype, **with_defaults(OPTIONS, workload))

    @property
    def computes_scale(self) -> bool:
        return self.scale == "computed"

    @property
    def lifts(self) -> bool:
        return self.lift != "none"

    def columns(self, k: int) -> int:
        """Count the codes in a row."""
        return PATTERNS[self.lift].lifted_k(k, self.out_dtype) if self.lifts else k

    def groups(self, m: int, k: int) -> tuple[int, int]:
        """How many groups there are in all, and the values in one. A row may be one group."""
        return (m * -(-k // self.group_size), self.group_size) if self.group_size else (m, k)

    def outputs(self, m: int, k: int) -> tuple[Operand, ...]:
        """The scales of groups lie as a block-scaled gemm reads them."""
        stored_k = self.columns(k) // DTYPES[self.out_dtype].per_element
        codes = Operand("codes", (m, stored_k), self.out_dtype)
        shape = m, self.groups(1, k)[0]
        scales = Operand("scales", shape, "fp32", column_major=bool(self.group_size))
        return (codes, scales) if self.computes_scale else (codes,)
