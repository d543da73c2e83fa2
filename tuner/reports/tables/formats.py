"""Every listing in every format."""

import csv
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tuner.ops.core.workload import format_pairs, format_shape
from tuner.reports.tables import layout

Row = dict[str, Any]
Line = Sequence[str]

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]+")
_FORMULAS = tuple("=+-@")
_MARKDOWN = str.maketrans({mark: f"\\{mark}" for mark in "|<\\"})


@dataclass(frozen=True)
class Column:
    """A column shows a field of the row, or something derived from it."""

    title: str
    value: str | Callable[[Row], object]
    number: str | None = None  # a format for numbers, which align right
    optional: bool = False  # left out when it is empty in every row

    def text(self, row: Row) -> str:
        return self.texts([row])[0]

    def texts(self, rows: Sequence[Row]) -> list[str]:
        values = _flat(self.value, rows) if isinstance(self.value, str) else map(self.value, rows)
        show, nothing = (self.number or "{}").format, "" if self.optional else "-"
        texts = [nothing if value is None else show(value) for value in values]
        # Stored text may come from anyone's table, and must not drive the terminal.
        return texts if "".join(texts).isprintable() else [_CONTROLS.sub(" ", t) for t in texts]


@dataclass(frozen=True)
class Listing:
    """JSON and CSV give each row's `fields`; tables give `columns`, under each device's name."""

    fields: Sequence[str]
    columns: Sequence[Column]
    # Columns that the rows are sorted by. In a table that is too wide, they become headings.
    sections: Sequence[Column] = ()
    notes: Callable[[Sequence[Row]], Sequence[str]] = lambda rows: ()  # under a table


class NamedSizes(dict[str, int]):
    """A shape whose order is not known, since its operator is not loaded."""


def parse_format(text: str) -> str:
    name = {"md": "markdown"}.get(text.strip().lower(), text.strip().lower())
    if name not in _WRITERS:
        raise ValueError(f"unknown format {text!r}; use {', '.join(_WRITERS)}")
    return name


def write(listing: Listing, rows: Sequence[Row], format_name: str) -> None:
    """Print rows to stdout."""
    _WRITERS[parse_format(format_name)](listing, rows)


def _flat(name: str, rows: Sequence[Row]) -> list[object]:
    """Return one field of every row, flattened to fit a cell."""
    by_type: dict[type, Callable[[Any], str]] = {
        dict: format_shape if name == "shape" else format_pairs,
        NamedSizes: partial(format_pairs, separator=","),
        list: lambda items: " ".join(map(str, items)),
        bool: lambda flag: str(flag).lower(),
    }
    values = [row[name] for row in rows]
    return [flatten(v) if (flatten := by_type.get(type(v))) else v for v in values]


def _json(listing: Listing, rows: Sequence[Row]) -> None:
    """Print a row on each line, since indenting would take the slow encoder."""
    lines = (json.dumps({name: row[name] for name in listing.fields}) for row in rows)
    print("[", ",".join(f"\n  {line}" for line in lines), "\n]" if rows else "]", sep="")


def _csv(listing: Listing, rows: Sequence[Row]) -> None:
    def cell(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULAS) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(listing.fields)
    writer.writerows(zip(*(map(cell, _flat(name, rows)) for name in listing.fields), strict=True))


def cells(columns: Sequence[Column], rows: Sequence[Row]) -> tuple[list[Column], list[Line]]:
    """Return the columns that are shown, and each row's text in them."""
    texts = {column: column.texts(rows) for column in columns}
    shown = [column for column in columns if not column.optional or any(texts[column])]
    return shown, list(zip(*map(texts.__getitem__, shown), strict=True))


def _markdown(listing: Listing, rows: Sequence[Row]) -> None:
    device = [Column("device", "device")] * ("device" in listing.fields)
    columns, texts = cells([*device, *listing.columns], rows)
    lines = [[c.title for c in columns], ["---:" if c.number else "---" for c in columns]]
    lines += [[text.translate(_MARKDOWN) for text in line] for line in texts]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


def _table(listing: Listing, rows: Sequence[Row]) -> None:
    """Lay the table out ourselves, since Rich takes a millisecond for each row."""
    from rich.console import Console
    from rich.text import Text

    console, room = Console(), layout.width()
    stroke = "─" if console.encoding.startswith("utf") else "-"
    heading = Column("device", lambda row: row.get("device", ""))

    def bold(lines: Sequence[str]) -> None:
        for line in lines:
            console.print(Text(line, style="bold"), soft_wrap=True)

    for _, group in itertools.groupby(rows, lambda row: row.get("device")):
        members = list(group)
        bold(layout.wrapped(heading.text(members[0]), room))
        for title, columns, texts in _sections(listing, members, room):
            head, body = layout.fitted(
                [c.title for c in columns], [bool(c.number) for c in columns], texts, room
            )
            bold([*[""] * bool(title), *layout.wrapped(title, room), *head])
            print("\n".join([stroke * max(map(len, [*head, *body])), *body]))
    for note in listing.notes(rows):
        print("\n".join(layout.wrapped(note, room)))


def _sections(
    listing: Listing, rows: Sequence[Row], room: int
) -> Iterator[tuple[str, list[Column], list[Line]]]:
    """Yield one table if it fits, or else a narrower one under each heading."""
    columns, texts = cells(listing.columns, rows)
    named = [at for at, column in enumerate(columns) if column in listing.sections]
    if not named or layout.fits([[c.title for c in columns], *texts], room):
        yield "", columns, texts
        return
    for words, group in itertools.groupby(texts, lambda line: [line[at] for at in named]):
        kept = [
            (column, own)
            for column, own in zip(columns, zip(*group, strict=True), strict=True)
            if column not in listing.sections and (not column.optional or any(own))
        ]
        lines: list[Line] = list(zip(*(own for _, own in kept), strict=True))
        yield " ".join(filter(None, words)), [column for column, _ in kept], lines


_WRITERS: dict[str, Callable[[Listing, Sequence[Row]], None]] = {
    "table": _table,
    "json": _json,
    "csv": _csv,
    "markdown": _markdown,
}
