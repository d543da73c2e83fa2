"""ggml's block formats, each described once. Every encoder and decoder is derived from this.

A block's value i is `d * scales[g] * codes[i] - dmin * mins[g]`, where g is `i // group`.
"""

import re
from dataclasses import dataclass
from typing import Any

PANEL = 16  # rows whose words lie side by side in memory


@dataclass(frozen=True)
class Bits:
    """`width` bits of each number in a list, from byte `at` on.

    The numbers fill the lowest bits of `run` bytes, then the next bits of the same bytes, and so
    on; then the next `run` bytes.
    """

    at: int
    width: int
    run: int
    to: int = 0  # their place in the number
    bit: int = 0  # where they start in a byte
    half: int | None = None  # of the list, if only one half has these bits

    def place(self, index: Any, count: int) -> tuple[Any, Any]:
        """The byte and the bit, in a list of `count`. The index may be a tensor, or TIR."""
        index = index if self.half is None else index % (count // 2)
        slices = 8 // self.width
        byte = self.at + index // (self.run * slices) * self.run + index % self.run
        return byte, self.bit + index // self.run % slices * self.width


@dataclass(frozen=True)
class Numbers:
    """A block's list of small whole numbers: each is its bits, less `zero`."""

    parts: tuple[Bits, ...]
    zero: int = 0

    @property
    def bits(self) -> int:
        return max(part.to + part.width for part in self.parts)

    @property
    def flip(self) -> int:
        """Whole bytes are in two's complement, which is the same once this bit is flipped."""
        return 0x80 * (self.bits == 8)

    @property
    def limits(self) -> tuple[int, int]:
        return -self.zero, 2**self.bits - 1 - self.zero


@dataclass(frozen=True)
class Format:
    name: str
    size: int  # values in a block
    nbytes: int
    codes: Numbers
    d_at: int  # a byte offset, like every field that ends in `_at`
    group: int = 32
    scales: Numbers | None = None  # or all ones
    mins: Numbers | None = None  # or all minus one, given `dmin_at`
    dmin_at: int | None = None
    d_bytes: int = 2  # fp16 or fp32
    # Where a block has one scale: the code of its largest value. A positive one ignores its sign.
    extreme: int = 0
    sums_at: int | None = None  # of each 16 codes, as int16; no decoder needs them

    @property
    def options(self) -> dict[str, Any]:
        """A product's options for a w in this format."""
        return {"w_dtype": self.name}

    @property
    def groups(self) -> int:
        return self.size // self.group

    @property
    def step(self) -> int:
        """Values that are decoded together: two small blocks, so that they fill whole words."""
        return max(self.size, 64)

    @property
    def blocks(self) -> int:
        """The number of blocks in a step."""
        return self.step // self.size

    @property
    def words(self) -> int:
        """The number of 32-bit words in a step."""
        return -(-self.blocks * self.nbytes // 4)

    def moved(self, block: Any, byte: int) -> Any:
        """A byte's place in its step. A leading `d` goes last if it would misalign the codes."""
        skew = self.codes.parts[0].at % 4
        rest = self.nbytes - skew
        if byte < skew:
            return self.blocks * rest + block * skew + byte
        return block * rest + byte - skew

    def packed_shape(self, n: int, k: int) -> tuple[int, int, int, int]:
        """The shape of a weight in memory, in int32 words."""
        return -(-n // PANEL), -(-k // self.step), self.words, PANEL

    def flaw(self, k: int) -> str | None:
        if k % self.size:
            return f"K is {k}, which is no multiple of {self.name}'s blocks of {self.size}"
        return None


def _numbers(*parts: Bits, zero: int = 0) -> Numbers:
    return Numbers(parts, zero)


def _bytes(at: int) -> Numbers:
    return _numbers(Bits(at, 8, 4), zero=128)


_SIX_BITS: dict[str, Any] = {
    name: _numbers(
        Bits(at, 6, 4, half=0), Bits(12, 4, 4, bit=bit, half=1), Bits(at, 2, 4, 4, bit=6, half=1)
    )
    for name, at, bit in (("scales", 4, 0), ("mins", 8, 4))
}
# Saved weights number these in order: only ever append.
FORMATS = {
    each.name: each
    for each in (
        Format("q4_0", 32, 18, _numbers(Bits(2, 4, 16), zero=8), 0, extreme=-8),
        Format("q5_0", 32, 22, _numbers(Bits(6, 4, 16), Bits(2, 1, 1, 4), zero=16), 0, extreme=-16),
        Format("q5_1", 32, 24, _numbers(Bits(8, 4, 16), Bits(4, 1, 1, 4)), 0, dmin_at=2),
        Format("q8_0", 32, 34, _bytes(2), 0, extreme=127),
        Format(
            "q2_k", 256, 84, _numbers(Bits(16, 2, 32)), 80, 16, dmin_at=82,
            scales=_numbers(Bits(0, 4, 16)), mins=_numbers(Bits(0, 4, 16, bit=4)),
        ),
        Format(
            "q3_k", 256, 110, _numbers(Bits(32, 2, 32), Bits(0, 1, 32, 2), zero=4), 108, 16,
            scales=_numbers(Bits(96, 4, 8), Bits(104, 2, 4, 4), zero=32),
        ),
        Format("q4_k", 256, 144, _numbers(Bits(16, 4, 32)), 0, dmin_at=2, **_SIX_BITS),
        Format(
            "q5_k", 256, 176, _numbers(Bits(48, 4, 32), Bits(16, 1, 32, 4)), 0, dmin_at=2,
            **_SIX_BITS,
        ),
        Format(
            "q6_k", 256, 210, _numbers(Bits(0, 4, 64), Bits(128, 2, 32, 4), zero=32), 208, 16,
            scales=_bytes(192),
        ),
        Format("q8_k", 256, 292, _bytes(4), 0, 256, d_bytes=4, extreme=-127, sums_at=260),
    )
}  # fmt: skip
_SPELLINGS = {name.replace("_", ""): name for name in FORMATS}


def find_format(spelling: object) -> str | None:
    """The canonical name for any spelling, or for gguf's own constant."""
    text = str(getattr(spelling, "name", spelling)).lower()
    return _SPELLINGS.get(re.sub(r"[\s_-]", "", text).removeprefix("ggmltype"))


def parse_format(name: str, spelling: object) -> str:
    if found := find_format(spelling):
        return found
    raise ValueError(
        f"{name} must be one of {', '.join(FORMATS)}, not {spelling!r}{hint_for(spelling)}"
    )


def hint_for(spelling: object) -> str:
    """Say what a name like Q4_K_M is."""
    mixed = find_format(str(spelling).strip()[:4]) and re.search(r"[smlSML]\s*$", str(spelling))
    return "; that names a file's mix of formats, and not one of them" if mixed else ""
