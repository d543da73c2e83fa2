"""The low-bit formats, and where a block keeps its codes, scales and zero points.

A block holds 64 rows by 128 columns of w, as a warpgroup's 128 threads give them to wgmma. A thread
has 32 registers of two values. Register r of thread t has row `t // 32 * 16 + r % 2 * 8 +
t % 32 // 4`, and the columns from `r // 2 * 8 + t % 4 * 2`.

- Codes come first. Each half of a 32-bit word has one value of each of `per_word` registers, the
  first in the lowest bits. Each thread's first four words come before any thread's next four.
- Scales follow, and then any zero points. They are ordered by group, and a thread's two rows
  lie side by side.
- nvfp4's factor comes last, in fp32. It is repeated, so that a block stays a multiple of 64 bytes.
"""

import math
from dataclasses import dataclass
from typing import Any

from tuner.ops.core.dtypes import find_dtype

BLOCK_ROWS, BLOCK_COLUMNS, THREADS = 64, 128, 128
GROUP_SIZES = (16, 32, 64, 128)
# Files number these two in order: only ever append.
CODE_BITS = {"int4": 4, "int8": 8, "fp8": 8, "mxfp4": 4, "nvfp4": 4}
X_DTYPES = ("bf16", "fp16")
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
ONLY_WEIGHTS = ("int4", *FP4_GROUPS)  # said alone, int8 and fp8 are types of x too
FACTOR_BYTES = 64


@dataclass(frozen=True)
class LowBitFormat:
    """A value is `(code - zero) * scale`, rounded to `dtype`. Without zero points, int4's is 8.

    A scale is in `dtype` too, but mxfp4's is the eight exponent bits of a bf16, and nvfp4's is
    stored as an fp8, which is multiplied by a factor and then rounded to `dtype`.
    """

    codes: str
    dtype: str
    group_size: int = BLOCK_COLUMNS
    zero_points: bool = False

    def __post_init__(self) -> None:
        dtypes = X_DTYPES[:1] if self.codes == "mxfp4" else X_DTYPES
        if self.dtype not in dtypes:
            raise ValueError(
                f"{self.codes} weights are for {' or '.join(dtypes)}, not {self.dtype}"
            )
        if self.zero_points and self.codes != "int4":
            raise ValueError(f"only int4 has zero points, and {self.codes} is symmetric")
        if self.group_size != (own := FP4_GROUPS.get(self.codes, self.group_size)):
            raise ValueError(f"{self.codes} has groups of {own}, not {self.group_size}")

    @property
    def options(self) -> dict[str, Any]:
        """A product's options for a w in this format."""
        grouping = {"group_size": self.group_size, "zero_points": self.zero_points}
        return {"w_dtype": self.codes, **grouping}

    @property
    def element(self) -> str:
        """The type of one code."""
        return "fp4" if self.codes in FP4_GROUPS else self.codes

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def per_word(self) -> int:
        return 16 // self.bits

    @property
    def groups(self) -> int:
        """In each row of a block."""
        return BLOCK_COLUMNS // self.group_size

    @property
    def scale_bytes(self) -> int:
        return 1 if self.codes in FP4_GROUPS else 2

    @property
    def scales_at(self) -> int:
        return BLOCK_ROWS * BLOCK_COLUMNS * self.bits // 8

    @property
    def zeros_at(self) -> int:
        return self.scales_at + BLOCK_ROWS * self.groups * self.scale_bytes

    @property
    def factor_at(self) -> int:
        return self.zeros_at + BLOCK_ROWS * self.groups * self.zero_points

    @property
    def nbytes(self) -> int:
        return self.factor_at + FACTOR_BYTES * (self.codes == "nvfp4")

    def packed_shape(self, n: int, k: int) -> tuple[int, int, int]:
        return -(-n // BLOCK_ROWS), -(-k // BLOCK_COLUMNS), self.nbytes


def stored_group(span: int) -> int:
    """The size of a block's groups where `span` columns share a scale. -1 is a whole row."""
    if span != -1 and (span <= 0 or span % GROUP_SIZES[0]):
        raise ValueError(f"group_size is {span}; it must be a multiple of 16, or -1 for whole rows")
    return BLOCK_COLUMNS if span == -1 else math.gcd(span, BLOCK_COLUMNS)


def find_codes(spelling: object) -> str | None:
    """The name in `CODE_BITS` for any spelling, or for one of torch's types."""
    word = str(spelling).strip().lower().removeprefix("torch.")
    name = word if word in CODE_BITS else find_dtype(spelling)
    return name if name in CODE_BITS else None
