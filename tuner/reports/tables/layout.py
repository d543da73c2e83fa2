"""Fit a table's text to the terminal. Nothing is left out, and no figure is split."""

import re
import shutil
import textwrap
from collections.abc import Sequence
from functools import lru_cache

Line = Sequence[str]

_GAP, _INDENT = 2, 4
_PIPED, _NARROWEST = 120, 40
_LEAST_WRAPPED = 44  # a column of text that would be narrower goes under its row


def width() -> int:
    """Return COLUMNS if it is set, else the terminal's width, else one that suits a log."""
    return max(shutil.get_terminal_size((_PIPED, 0)).columns, _NARROWEST)


@lru_cache(1 << 12)
def wrapped(text: str, room: int) -> tuple[str, ...]:
    """Wrap text to a width. It is cached, since wrapping is slow and configs repeat."""
    words = (part for word in text.split(" ") for part in _parts(word, room))
    return tuple(textwrap.wrap(" ".join(words), room, break_on_hyphens=False))


def _parts(word: str, room: int) -> list[str]:
    """Cut a word that is longer than a line, such as a formula, after its punctuation."""
    if len(word) <= room:
        return [word]
    return re.findall(rf".{{1,{room}}}(?:$|(?<=[,()*/+=]))|.{{1,{room}}}", word)


def fits(lines: Sequence[Line], room: int) -> bool:
    """Return whether every row fits on one line."""
    return _span(_widths(lines)) <= room


def fitted(
    titles: Line, numeric: Sequence[bool], rows: Sequence[Line], room: int
) -> tuple[list[str], list[str]]:
    """Return the lines of a table's head and of its body.

    Where it is too wide, titles take two lines and its last column of text wraps. The columns on
    the right that still do not fit go under their row, each after its title.
    """
    heads: list[Line] = [titles]
    count, widths = _arranged(_widths([titles, *rows]), numeric, room)
    if count < len(titles):
        halves: list[Line] = list(zip(*(t.rpartition(" ")[::2] for t in titles), strict=True))
        if (narrower := _arranged(_widths([*halves, *rows]), numeric, room))[0] > count:
            heads, (count, widths) = halves, narrower
    aligned = (f"{{:{'>' if n else '<'}{w}}}" for n, w in zip(numeric, widths, strict=False))
    show = (" " * _GAP).join(aligned).format
    last, start = widths[-1], " " * (_span(widths) - widths[-1])
    body = []
    for row in rows:
        if len(row[count - 1]) <= last:
            body.append(show(*row).rstrip())
        else:
            first, *others = wrapped(row[count - 1], last) or [""]
            body += [show(*row[: count - 1], first).rstrip(), *(start + line for line in others)]
        if count < len(row):
            body += _under(tuple(titles[count:]), tuple(row[count:]), room)
    return [line for head in heads if (line := show(*head).rstrip())], body


def _arranged(widths: list[int], numeric: Sequence[bool], room: int) -> tuple[int, list[int]]:
    """Decide how many columns stay in the row, and their widths."""
    for count in range(len(widths), 1, -1):
        left = room - _span(widths[: count - 1]) - _GAP
        if widths[count - 1] <= left or (not numeric[count - 1] and left >= _LEAST_WRAPPED):
            return count, [*widths[: count - 1], min(widths[count - 1], left)]
    return 1, [min(widths[0], room)]


@lru_cache(1 << 12)
def _under(titles: Line, texts: Line, room: int) -> list[str]:
    """Lay out the cells that go under their row. Short ones share a line."""
    lines: list[str] = []
    margin, is_open = " " * _INDENT, False
    for entry in (f"{title}: {text}" for title, text in zip(titles, texts, strict=True) if text):
        if is_open and len(lines[-1]) + _GAP + len(entry) <= room:
            lines[-1] += " " * _GAP + entry
            continue
        first, *others = wrapped(entry, room - _INDENT - _GAP)
        lines += [margin + first, *(margin + " " * _GAP + line for line in others)]
        is_open = not others
    return lines


def _widths(lines: Sequence[Line]) -> list[int]:
    return [max(map(len, texts)) for texts in zip(*lines, strict=True)]


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)
