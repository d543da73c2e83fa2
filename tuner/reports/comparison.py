"""One database's winners against another's."""

from collections import Counter
from collections.abc import Sequence

from tuner.reports.tables.formats import Column, Row
from tuner.reports.tables.listings import WORKLOAD_COLUMNS, WORKLOAD_FIELDS, describe_kernel

NOISE = 0.04  # between two runs of one kernel

COLUMNS = (
    Column("change", "change"),
    *WORKLOAD_COLUMNS,
    Column("other us", "other_us", "{:.1f}"),
    Column("this us", "latency_us", "{:.1f}"),
    Column("over the other", "ratio", "{:.2f}x"),
    Column("winner", describe_kernel),
)


def compared(ours: Sequence[Row], others: Sequence[Row]) -> tuple[list[Row], str]:
    """Return the regressions, worst first, then the gains, and a sentence that counts them."""

    def key(row: Row) -> str:
        return repr([row[name] for name in ("device", *WORKLOAD_FIELDS)])

    before = {key(row): row["latency_us"] for row in others}
    rows: list[Row] = []
    for row in ours:
        if other_us := before.get(key(row)):
            ratio = other_us / max(row["latency_us"], 1e-3)
            change = "gain" if ratio > 1 + NOISE else "regression" if ratio < 1 - NOISE else "same"
            rows.append(row | {"other_us": other_us, "ratio": ratio, "change": change})
    counts = Counter(row["change"] for row in rows)
    sentence = (
        f"gains: {counts['gain']}, regressions: {counts['regression']}, within {NOISE:.0%}:"
        f" {counts['same']}, only in this: {len(ours) - len(rows)},"
        f" only in the other: {len(others) - len(rows)}"
    )
    changed = [row for row in rows if row["change"] != "same"]
    changed.sort(key=lambda row: row["ratio"] if row["ratio"] < 1 else 1 + 1 / row["ratio"])
    return [row | {"tone": "loss" if row["ratio"] < 1 else None} for row in changed], sentence
