"""`tuner bench`: time stored winners again, interleaved with their rivals."""

from collections.abc import Mapping, Sequence

from loguru import logger

from tuner.candidates import Candidate
from tuner.measure.measurer import TrialError
from tuner.measure.results import Built
from tuner.ops import Workload, stored_workload
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.reports.tables import figures
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.reports.tables.listings import (
    KIND_COLUMNS,
    WORKLOAD_COLUMNS,
    WORKLOAD_FIELDS,
    describe_kernel,
    key_fields,
    tflops,
)
from tuner.schedules import baselines_of, plain_template
from tuner.schedules.knobs import Config
from tuner.schedules.vendor.baseline import Baseline
from tuner.schedules.vendor.rivals import rival_name
from tuner.search.session import Session
from tuner.search_db import Winner
from tuner.speedups import Comparison, means

_RACE_S = 0.5

BENCH = Listing(
    (*WORKLOAD_FIELDS, "device", "template", "config", "generated_us", "vendor_us", "speedup",
     "vendor", "torch_us", "tflops", "noise", "rival", "graphs_only", "call_us", "dense_us",
     "over_dense"),
    (*WORKLOAD_COLUMNS, *figures.COLUMNS, *figures.DENSE_COLUMNS,
     Column("torch us", "torch_us", "{:.1f}"), Column("TFLOP/s", "tflops", "{:.4g}"),
     Column("generated kernel", describe_kernel)),
    KIND_COLUMNS,
    figures.notes,
)  # fmt: skip


def bench_row(
    session: Session,
    winner: Winner,
    knobs: Mapping[str, str],
    also: Mapping[str, Mapping[str, str]] | None = None,
    seconds: float = _RACE_S,
    backend: str | None = None,
) -> Row:
    """Verify and time a workload's best generated kernel beside its rivals, or `backend`'s.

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
    rivals = _rivals(session, workload, usable, backend)
    timings = session.race([*ours.values(), *rivals], workload, seconds)
    theirs = {c: (c.template.backend, c.template.name, timings[c].latency_us) for c in rivals}
    shown, fastest = ours.pop("generated_us"), min(theirs, key=lambda c: theirs[c][2], default=None)
    kernel_us, row = timings[shown].latency_us, key_fields(winner.device, winner.workload)
    torchs = (each for each in theirs.values() if each[0] == "torch")
    row |= figures.fields(workload, device, kernel_us, [*theirs.values()])
    row |= {
        **{name: round(timings[c].latency_us + row["call_us"], 3) for name, c in ours.items()},
        "latency_us": kernel_us,
        "over_torch": (over_torch := Comparison.of(workload, device, kernel_us, torchs)),
        "torch_us": over_torch.rival_us and round(over_torch.rival_us, 3),
        "template": shown.template.name,
        "config": shown.config.to_json(),
        "scratch_bytes": shown.scratch_bytes(workload, device) or 0,
        "vendor": fastest and fastest.template.backend,
        "tflops": round(tflops(row, kernel_us), 4),
        "noise": round(timings[shown].noise + (timings[fastest].noise if fastest else 0), 4),
    }
    return row


def _rivals(
    session: Session, workload: Workload, finalists: Sequence[Candidate], backend: str | None
) -> list[Candidate]:
    """List each vendor template's first finalist, torch, and the baselines that are right."""
    device, plain = session.device, Candidate(plain_template(workload.op), Config())
    firsts = {c.template: c for c in [plain, *finalists[::-1]] if not c.generated}
    vendors = [c for c in firsts.values() if not isinstance(c.template, Baseline)]
    for template in baselines_of(workload.op, [backend] if backend else None):
        for config in template.configs(workload, device):
            try:
                session.verify(Built(candidate := Candidate(template, config), None), workload)
                vendors.append(candidate)
            except TrialError as error:
                logger.warning("{}: {} failed ({}): {}", workload, candidate, error.status, error)
    return [
        c
        for c in vendors
        if backend in (None, c.template.backend)
        and rival_name(c.template.backend, c.template.name, workload, device)
    ]


def summary(rows: Sequence[Row]) -> list[str]:
    """Sum up each kind of workload against the fastest rival, and against torch."""
    kinds: dict[str, list[Row]] = {}
    for row in rows:
        kind = f"{row['op']} {row['dtype']} {row['sparsity']}".removesuffix(f" {DENSE}")
        kinds.setdefault(kind, []).append(row)
    lines = []
    for kind, own in kinds.items():
        found = means(map(figures.comparison, own))
        torchs = means(row["over_torch"] for row in own if row["torch_us"])
        named = {mean.rival for mean in found}
        lines += [f"{kind}: {m}" for m in (*found, *(m for m in torchs if m.rival not in named))]
    return lines
