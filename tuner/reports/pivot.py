"""`tuner db best --pivot sparsity`: what each pattern gains over the best dense kernel."""

from __future__ import annotations

from collections.abc import Sequence

from tuner.ops.patterns import DENSE, PATTERNS
from tuner.reports.formats import Column, Listing, Row
from tuner.reports.listings import WORKLOAD_COLUMNS, row_order
from tuner.schedules import GENERATED

_KEY = ("device", "op", "shape", "dtype", "options")


def by_sparsity(best: Sequence[Row]) -> tuple[Listing, list[Row]]:
    """A row for each shape that has a sparse winner, and a column for each pattern.

    Workloads whose x comes lifted are left out, since their times leave out the lifting.
    """
    groups: dict[str, dict[str, Row]] = {}
    for row in sorted(best, key=lambda row: row_order(row | {"sparsity": DENSE})):
        if not row["options"].get("lifted"):
            groups.setdefault(repr([row[name] for name in _KEY]), {})[row["sparsity"]] = row
    patterns = [name for name in PATTERNS if any(name in group for group in groups.values())]
    rows = [_row(group, patterns) for group in groups.values() if group.keys() & set(patterns)]
    columns = (
        *(column for column in WORKLOAD_COLUMNS if column.title != "sparsity"),
        Column("dense us", "dense_us", "{:.1f}"),
        *map(_column, patterns),
    )
    return Listing((*_KEY, "dense_us", *patterns, "vendor_wins"), columns), rows


def _row(group: dict[str, Row], patterns: Sequence[str]) -> Row:
    dense_us = group[DENSE]["latency_us"] if DENSE in group else None
    tuned = [name for name in patterns if name in group]
    gains = {name: round(dense_us / group[name]["latency_us"], 3) for name in tuned if dense_us}
    return {
        **{name: group[tuned[0]][name] for name in _KEY},
        "dense_us": dense_us,
        **{name: gains.get(name) for name in patterns},
        "vendor_wins": [name for name in tuned if group[name]["backend"] != GENERATED],
    }


def _column(pattern: str) -> Column:
    def cell(row: Row) -> str | None:
        if row[pattern] is None:
            return None
        marks = ["loss"] * (row[pattern] < 1) + ["vendor"] * (pattern in row["vendor_wins"])
        return " ".join([*marks, f"{row[pattern]:.2f}x"])

    return Column(pattern, cell, "{}")
