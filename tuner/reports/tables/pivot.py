"""`tuner db best --pivot sparsity`: what each pattern gains over the best dense kernel."""

from collections.abc import Sequence

from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS
from tuner.reports.tables import figures
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.reports.tables.listings import KIND_COLUMNS, WORKLOAD_COLUMNS, row_order
from tuner.schedules import GENERATED
from tuner.speedups import needs_graphs

_KEY = ("device", "op", "shape", "dtype", "options")


def by_sparsity(best: Sequence[Row]) -> tuple[Listing, list[Row]]:
    """Make a row for each shape that has a sparse winner, and a column for each pattern.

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
    fields = (*_KEY, "dense_us", *patterns, "vendor_wins", "graphs_only")
    return Listing(fields, columns, KIND_COLUMNS, _notes), rows


def _row(group: dict[str, Row], patterns: Sequence[str]) -> Row:
    """Every pattern is set against the same time: the least that any of their races found."""
    tuned = {name: group[name] for name in patterns if name in group}
    dense_us = min(filter(None, (row["dense_us"] for row in tuned.values())), default=None)
    gains = {name: figures.over_dense(row, dense_us) for name, row in tuned.items()}
    return {
        **{name: next(iter(tuned.values()))[name] for name in _KEY},
        "dense_us": dense_us,
        **{name: gains.get(name) for name in patterns},
        "vendor_wins": [name for name, row in tuned.items() if row["backend"] != GENERATED],
        "graphs_only": [
            name
            for name, row in tuned.items()
            if needs_graphs(row["target"], row["latency_us"], gains[name])
        ],
    }


def _column(pattern: str) -> Column:
    def cell(row: Row) -> str | None:
        if row[pattern] is None:
            return None
        marks = ["loss"] * (row[pattern] < 1) + ["graphs"] * (pattern in row["graphs_only"])
        marks += ["vendor"] * (pattern in row["vendor_wins"])
        return " ".join([*marks, f"{row[pattern]:.2f}x"])

    return Column(pattern, cell, "{}")


def _notes(rows: Sequence[Row]) -> list[str]:
    return [figures.GRAPHS_NOTE] * any(row["graphs_only"] for row in rows)
