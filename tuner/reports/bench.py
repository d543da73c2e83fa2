"""`tuner bench`: time stored winners again, interleaved with torch."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from tuner.candidates import Candidate
from tuner.reports.formats import Column, Listing, Row
from tuner.reports.listings import (
    TIME_COLUMNS,
    WORKLOAD_COLUMNS,
    WORKLOAD_FIELDS,
    describe_kernel,
    key_fields,
    stored_workload,
    tflops,
)
from tuner.schedules import plain_template
from tuner.schedules.knobs import Config
from tuner.search.session import Session
from tuner.search_db import Winner

_RACE_S = 0.5

BENCH = Listing(
    (*WORKLOAD_FIELDS, "device", "template", "config", "generated_us", "vendor_us", "speedup",
     "tflops", "noise"),
    (*WORKLOAD_COLUMNS, *TIME_COLUMNS, Column("TFLOP/s", "tflops", "{:.3g}"),
     Column("generated kernel", describe_kernel)),
)  # fmt: skip


def bench_row(session: Session, winner: Winner, knobs: Mapping[str, str]) -> Row:
    """Verify and time a workload's best generated kernel beside its fastest vendor kernel.

    `knobs` overrides some of the generated config's values, where its template has those knobs.
    """
    workload, device = stored_workload(winner.workload), session.device
    stored = (Candidate.of(standing.trial) for standing in winner.standings)
    usable = [c for c in stored if c and c.accepts(workload, device)]
    ours = next((c for c in usable if c.generated), None)
    if ours is None:
        raise RuntimeError("no generated kernel is tuned for it; run `tuner search`")
    ours = Candidate(ours.template, ours.config.changed(knobs))
    if flaw := ours.template.flaw(ours.config, workload, device):
        raise RuntimeError(f"{ours} is not valid: {flaw}")
    plain = Candidate(plain_template(workload.op), Config())
    vendors = dict.fromkeys([plain, *[c for c in usable if not c.generated][:1]])
    rivals = [session.build(candidate, workload) for candidate in (ours, *vendors)]
    for built in rivals:
        session.measurer.verify(built, workload)
    generated, *others = session.measurer.race(rivals, workload, _RACE_S)
    vendor = min(others, key=lambda timing: timing.latency_us)
    row = key_fields(winner.device, winner.workload)
    return row | {
        "template": ours.template.name,
        "config": ours.config.to_json(),
        "generated_us": round(generated.latency_us, 3),
        "vendor_us": round(vendor.latency_us, 3),
        "speedup": round(vendor.latency_us / generated.latency_us, 4),
        "tflops": round(tflops(row, generated.latency_us), 4),
        "noise": round(generated.noise + vendor.noise, 4),
    }


def summary(rows: Sequence[Row]) -> list[str]:
    """A line for each operator and dtype."""
    groups: dict[str, list[float]] = {}
    for row in rows:
        groups.setdefault(f"{row['op']} {row['dtype']}", []).append(row["speedup"])
    return [
        f"{name}: generated over vendor, geometric mean {statistics.geometric_mean(ratios):.3f}x,"
        f" lowest {min(ratios):.3f}x, {sum(r < 1 for r in ratios)} of {len(ratios)} slower"
        for name, ratios in groups.items()
    ]
