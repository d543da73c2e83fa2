"""Every listing in every format."""

from __future__ import annotations

import csv
import itertools
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.ops.workload import format_pairs, format_shape

Row = dict[str, Any]


@dataclass(frozen=True)
class Column:
    """A column for people: a field of the row, or something derived from it."""

    title: str
    value: str | Callable[[Row], object]
    number: str | None = None  # a format for numbers, which align right
    optional: bool = False  # left out when it is empty in every row

    def text(self, row: Row) -> str:
        value = (
            _flat(self.value, row[self.value]) if isinstance(self.value, str) else self.value(row)
        )
        if value is None:
            return "" if self.optional else "-"
        # Stored text may come from anyone's table, and must not drive the terminal.
        return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", (self.number or "{}").format(value))


@dataclass(frozen=True)
class Listing:
    """JSON and CSV give each row's `fields`; tables give `columns`, under each device's name."""

    fields: Sequence[str]
    columns: Sequence[Column]


def parse_format(text: str) -> str:
    name = {"md": "markdown"}.get(text.strip().lower(), text.strip().lower())
    if name not in _WRITERS:
        raise ValueError(f"unknown format {text!r}; use {', '.join(_WRITERS)}")
    return name


def write(listing: Listing, rows: Sequence[Row], format_name: str) -> None:
    """Print rows to stdout."""
    _WRITERS[parse_format(format_name)](listing, rows)


def _flat(name: str, value: object) -> object:
    if isinstance(value, dict):
        return format_shape(value) if name == "shape" else format_pairs(value)
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else value


def _json(listing: Listing, rows: Sequence[Row]) -> None:
    print(json.dumps([{name: row[name] for name in listing.fields} for row in rows], indent=2))


def _csv(listing: Listing, rows: Sequence[Row]) -> None:
    def cell(value: object) -> object:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(listing.fields)
    writer.writerows([cell(_flat(name, row[name])) for name in listing.fields] for row in rows)


def _shown(columns: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    return [c for c in columns if not c.optional or any(c.text(row) for row in rows)]


def _markdown(listing: Listing, rows: Sequence[Row]) -> None:
    columns = _shown(listing.columns, rows)
    if "device" in listing.fields:
        columns.insert(0, Column("device", "device"))
    lines = [[c.title for c in columns], ["---:" if c.number else "---" for c in columns]]
    lines += [[re.sub(r"([|<\\])", r"\\\1", c.text(row)) for c in columns] for row in rows]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


def _table(listing: Listing, rows: Sequence[Row]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # A pipe gets whole lines. In a terminal, only the last column wraps.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    heading = Column("device", lambda row: row.get("device", ""))
    for device, group in itertools.groupby(rows, heading.text):
        members = list(group)
        columns = _shown(listing.columns, members)
        cells = [[c.text(row) for c in columns] for row in members]
        widths = [
            max(map(len, [c.title, *texts])) for c, *texts in zip(columns, *cells, strict=True)
        ]
        table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0), show_edge=False, pad_edge=False)
        for c, width in zip(columns, [*widths[:-1], None], strict=True):
            table.add_column(
                c.title, justify="right" if c.number else "left", overflow="fold", width=width
            )
        for line in cells:
            table.add_row(*map(Text, line))
        if device:
            console.print(Text(device, style="bold"))
        # A terminal that is too narrow wraps the lines itself, which at least cuts no figure.
        console.width = max(console.width, sum(widths[:-1]) + 2 * len(widths) + min(widths[-1], 16))
        console.print(table)


_WRITERS: dict[str, Callable[[Listing, Sequence[Row]], None]] = {
    "table": _table,
    "json": _json,
    "csv": _csv,
    "markdown": _markdown,
}
