"""Refuse a row in which the delimiter may be a thousands separator, as in `1,4,096,512`."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tuner.ops import OPERATORS, get_operator, size_names

_OPTIONS = {name for op in OPERATORS.values() for name in op.options}


class Record(NamedTuple):
    origin: str
    text: str  # as it was written, with its quotes and spaces
    cells: list[str]


class _Spill(NamedTuple):
    """Describes a number just past a row's sizes, where a split size would push the last one."""

    column: int
    cells: int
    has_leading_zero: bool


def refuse_split_numbers(names: Sequence[str], records: Sequence[Record], delimiter: str) -> None:
    """Refuse a row in which two cells read as one number, given a sign that they should.

    The sign is a leading zero, or a number past the sizes, unless a row that can be read in only
    one way has such a number there too.
    """
    if delimiter not in ", ":
        return
    doubts: list[tuple[Record, list[tuple[str, str]], _Spill | None]] = []
    usual = set()
    for record in records:
        end = _end_of_sizes(names, record.cells)
        spill, pairs = _spill(names, record, end, delimiter), _pairs(record, end, delimiter)
        zeros = [pair for at, pair in pairs.items() if pair[1][0] == "0" and at + 1 < end]
        # Whoever writes one size as 4096 does not write the next as 4,096.
        sizes = (
            cell
            for name, cell in zip(names, record.cells[:end], strict=False)
            if name in {"shape", *size_names()}
        )
        is_plain = any(re.search(r"\d{4}", cell) for cell in sizes)
        if zeros:
            doubts.append((record, zeros, None))
        elif spill and pairs and (spill.has_leading_zero or not is_plain):
            doubts.append((record, [*pairs.values()], spill))
        elif spill:
            usual.add(spill)
    for record, found, spill in doubts:
        if spill not in usual:
            # Of several, the likeliest is the one that leaves the roundest size.
            left, right = max(found, key=lambda pair: (size := int("".join(pair))) & -size)
            raise ValueError(
                f"{record.origin}: {left}{delimiter}{right} may be one number or two;"
                f" write {left}{right} for one, or put the row's cells in quotes"
            )


def _end_of_sizes(names: Sequence[str], cells: Sequence[str]) -> int:
    """Return the column after the last that gives one of this row's sizes."""
    sizes = {"shape", *size_names()}
    with suppress(IndexError, ValueError):  # it names no operator, or one that is refused later
        sizes = {"shape", *get_operator(cells[names.index("op")]).size_names}
    return max((at + 1 for at, name in enumerate(names) if name in sizes), default=0)


def _pairs(record: Record, end: int, delimiter: str) -> dict[int, tuple[str, str]]:
    """Find, by column, digits that end a cell and are followed directly by three more."""
    found = {}
    for at, (cell, following) in enumerate(itertools.pairwise(record.cells[: end + 1])):
        left = re.search(r"(?<![\d.])[1-9]\d{0,2}$", cell)
        right = re.match(r"\d{3}(?=$|[xX])", following)
        if left and right and f"{cell}{delimiter}{following}" in record.text:
            found[at] = left[0], right[0]
    return found


def _spill(names: Sequence[str], record: Record, end: int, delimiter: str) -> _Spill | None:
    cell = "".join(record.cells[end : end + 1])
    if not cell.isdecimal() or f'{delimiter}"{cell}"' in record.text:
        return None
    has_zero = len(cell) == 3 and cell[0] == "0"
    is_option = len(record.cells) <= len(names) and names[end] in _OPTIONS
    return None if is_option and not has_zero else _Spill(end, len(record.cells), has_zero)
