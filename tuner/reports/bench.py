"""`tuner bench`: time stored winners again, interleaved with the vendors' kernels."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from tuner.candidates import Candidate
from tuner.ops import stored_workload
from tuner.ops.patterns import DENSE
from tuner.reports.formats import Column, Listing, Row
from tuner.reports.listings import (
    TIME_COLUMNS,
    WORKLOAD_COLUMNS,
    WORKLOAD_FIELDS,
    describe_kernel,
    key_fields,
    tflops,
)
from tuner.schedules import plain_template
from tuner.schedules.knobs import Config
from tuner.search.session import Session
from tuner.search_db import Winner

_RACE_S = 0.5

BENCH = Listing(
    (*WORKLOAD_FIELDS, "device", "template", "config", "generated_us", "vendor_us", "speedup",
     "vendor", "torch_us", "tflops", "noise"),
    (*WORKLOAD_COLUMNS, *TIME_COLUMNS, Column("torch us", "torch_us", "{:.1f}"),
     Column("TFLOP/s", "tflops", "{:.4g}"), Column("generated kernel", describe_kernel)),
)  # fmt: skip


def bench_row(
    session: Session,
    winner: Winner,
    knobs: Mapping[str, str],
    also: Mapping[str, Mapping[str, str]] | None = None,
    seconds: float = _RACE_S,
) -> Row:
    """Verify and time a workload's best generated kernel beside the fastest of each vendor.

    `knobs` overrides some of the generated config's values, where its template has those knobs.
    Each entry of `also` is a further field of the row: the time with those overrides instead.
    """
    workload, device = stored_workload(winner.workload), session.device
    stored = (Candidate.of(standing.trial) for standing in winner.standings)
    usable = [c for c in stored if c and c.accepts(workload, device)]
    best = next((c for c in usable if c.generated), None)
    if best is None:
        raise RuntimeError("no generated kernel is tuned for it; run `tuner search`")
    ours = {
        field: Candidate(best.template, best.config.changed(changes))
        for field, changes in {"generated_us": knobs, **(also or {})}.items()
    }
    for candidate in ours.values():
        if flaw := candidate.template.flaw(candidate.config, workload, device):
            raise RuntimeError(f"{candidate} is not valid: {flaw}")
    plain = Candidate(plain_template(workload.op), Config())
    vendors = list({c.template: c for c in [plain, *usable[::-1]] if not c.generated}.values())
    timings = session.race([*ours.values(), *vendors], workload, seconds)
    shown, vendor = ours["generated_us"], min(vendors, key=lambda c: timings[c].latency_us)
    row = key_fields(winner.device, winner.workload)
    timed = {**ours, "vendor_us": vendor, "torch_us": plain}
    return row | {
        **{field: round(timings[candidate].latency_us, 3) for field, candidate in timed.items()},
        "template": shown.template.name,
        "config": shown.config.to_json(),
        "scratch_bytes": shown.scratch_bytes(workload, device) or 0,
        "vendor": vendor.template.backend,
        "speedup": round(timings[vendor].latency_us / timings[shown].latency_us, 4),
        "tflops": round(tflops(row, timings[shown].latency_us), 4),
        "noise": round(timings[shown].noise + timings[vendor].noise, 4),
    }


def summary(rows: Sequence[Row]) -> list[str]:
    """For each kind of workload: a line against the fastest vendor, and one against torch."""
    groups: dict[str, list[float]] = {}
    for row in rows:
        kind = f"{row['op']} {row['dtype']} {row['sparsity']}".removesuffix(f" {DENSE}")
        for peer in ("vendor", "torch"):
            name = f"{kind}: generated over {peer}"
            groups.setdefault(name, []).append(row[f"{peer}_us"] / row["generated_us"])
    return [
        f"{name}, geometric mean {statistics.geometric_mean(ratios):.3f}x,"
        f" lowest {min(ratios):.3f}x, {sum(r < 1 for r in ratios)} of {len(ratios)} slower"
        for name, ratios in groups.items()
    ]
