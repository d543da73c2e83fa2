"""Sparsity patterns, and how each one is spread over the 2:4 windows that tensor cores take.

A group of L columns has L/2 - 1 windows of four, two apart. Laid side by side, the windows of a row
are its *lifted* form. A weight's non-zeros each go to one window; activations repeat the overlaps.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tuner.ops.core.dtypes import DTYPES, find_dtype

if TYPE_CHECKING:
    from torch import Tensor

DENSE = "dense"


@dataclass(frozen=True)
class Pattern:
    name: str  # the spelling that is stored
    length: int  # L; 0 for 2_inf, where a whole row is one group

    @property
    def slides(self) -> bool:
        """Whether windows overlap, so that activations must be lifted."""
        return self.length != 4

    @property
    def windows(self) -> int:
        """The number of windows in a group. For 2_inf, it is more than any row has."""
        return self.length // 2 - 1 if self.length else 2**31 - 1

    def groups(self, k: int) -> tuple[int, int]:
        """Return how many groups cover a row, and their length. 2_inf's one ends in two zeros."""
        return (-(-k // self.length), self.length) if self.length else (1, k + k % 2 + 2)

    def lifted_k(self, k: int, dtype: str) -> int:
        """Count the values in a lifted row, which is padded with zeros to whole steps."""
        count, length = self.groups(k)
        return -(-count * (2 * length - 4) // step_k(dtype)) * step_k(dtype)

    def source(self, column: Any) -> Any:
        """The column that a lifted one repeats, for numbers, tensors and TIR alike."""
        window = column // 4
        return (window + window // self.windows if self.length else window) * 2 + column % 4


PATTERNS = {
    pattern.name: pattern
    for pattern in (*(Pattern(f"{n - 2}:{n}", n) for n in range(4, 17, 2)), Pattern("2_inf", 0))
}
_SPELLINGS = {f"2_{p.length or 'inf'}": name for name, p in PATTERNS.items()} | {"none": DENSE}


def step_k(dtype: str) -> int:
    """Count the lifted values in a step: those that fill 128 bytes, once fp4 has become int8."""
    return 128 // DTYPES[dtype].itemsize


def parse_sparsity(spelling: object) -> str:
    """`dense`, or the name of a pattern, from either of its spellings."""
    text = re.sub(r"\s", "", str(spelling).lower())
    name = _SPELLINGS.get(text, text)
    if name == DENSE or name in PATTERNS:
        return name
    if text.startswith("2:") and (meant := _SPELLINGS.get(f"2_{text[2:]}")):
        if meant == "2_inf":
            raise ValueError(f"unknown sparsity {spelling!r}; dense on the sparse units is 2_inf")
        raise ValueError(
            f"sparsity {text} is not 2_{text[2:]}: {text} would keep only 2 of every {text[2:]}"
            f" weights, and 2_{text[2:]} has 2 zeros among them, which is {meant}. Write {meant}"
            f" for that. Weights that really are {text} fit in 2:4"
        )
    raise ValueError(
        f"unknown sparsity {spelling!r}; known: {DENSE}, {', '.join(PATTERNS)};"
        " (L-2):L may be written 2_L"
    )


def lift(x: Tensor, pattern: Pattern) -> Tensor:
    """Lift the rows of a matrix of any type."""
    import torch
    from torch.nn.functional import pad

    dtype = DTYPES[str(find_dtype(x.dtype))]
    bits = x.view(torch.uint8) if dtype.itemsize == 1 else x
    k = x.shape[1] * dtype.per_element
    count, length = pattern.groups(k)
    if k:
        pair = 2 // dtype.per_element  # in elements
        groups = pad(bits, (0, count * length // 2 * pair - x.shape[1])).unflatten(1, (count, -1))
        bits = groups.unfold(2, 2 * pair, pair).flatten(1)
    width = pattern.lifted_k(k, dtype.name) // dtype.per_element
    lifted = pad(bits, (0, width - bits.shape[1]))
    return lifted.view(x.dtype) if dtype.itemsize == 1 else lifted
