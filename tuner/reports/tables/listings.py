"""The rows and columns of `tuner db`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tuner.candidates import Candidate
from tuner.freshness import is_foreign, is_known_stale, is_stale, recheck
from tuner.ops import OPERATORS, Workload, stored_workload
from tuner.ops.core.workload import format_pairs
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.reports.tables import figures
from tuner.reports.tables.formats import Column, Listing, NamedSizes, Row
from tuner.schedules import GENERATED
from tuner.schedules.device import Device
from tuner.search_db import Database, Trial
from tuner.search_db.leaders import Leader
from tuner.search_db.records import Json
from tuner.stored import readable

Match = Callable[[Json, Json], bool]

WORKLOAD_FIELDS = ("op", "shape", "dtype", "sparsity", "options")
WORKLOAD_COLUMNS = (
    Column("op", "op"),
    Column("shape", "shape"),
    Column("dtype", "dtype"),
    Column(
        "sparsity", lambda r: None if r["sparsity"] == "dense" else r["sparsity"], optional=True
    ),
    Column("options", "options", optional=True),
)
KIND_COLUMNS = tuple(column for column in WORKLOAD_COLUMNS if column.title != "shape")
_STALE = Column("stale", lambda row: "stale" if row["stale"] else None, optional=True)


def describe_kernel(row: Row) -> str:
    knobs = format_pairs(row["config"]) if isinstance(row["config"], dict) else row["config"]
    return f"{row['template']} {knobs}".strip()


_TRAFFIC = Column(
    "traffic MB", lambda row: (row["traffic_bytes"] or 0) / 1e6 or None, "{:.1f}", optional=True
)
BEST = Listing(
    (*WORKLOAD_FIELDS, "device", "backend", "template", "config", "latency_us", "generated_us",
     "vendor_us", "trials", "stale", *figures.FIELDS, "dense_us", "over_dense"),
    (*WORKLOAD_COLUMNS, *figures.COLUMNS, *figures.DENSE_COLUMNS, Column("trials", "trials", "{}"),
     _STALE, Column("winner", describe_kernel)),
    KIND_COLUMNS,
    figures.notes,
)  # fmt: skip
MODEL_BEST = replace(
    BEST,
    fields=(*BEST.fields, "layers"),
    columns=(*BEST.columns[:-1], Column("layers", "layers", optional=True), BEST.columns[-1]),
)
TRIALS = Listing(
    (*WORKLOAD_FIELDS, "device", "backend", "template", "config", "status", "rank", "confirmed_us",
     "latency_us", "scratch_bytes", "traffic_bytes", "synchronisations", "error", "stale",
     "versions", "created_at"),
    (*WORKLOAD_COLUMNS, Column("rank", "rank", "{}"),
     Column("confirmed us", "confirmed_us", "{:.1f}"), Column("trial us", "latency_us", "{:.1f}"),
     Column("status", "status"), _STALE, Column("workspace", "scratch_bytes", "{}", optional=True),
     _TRAFFIC, Column("syncs", "synchronisations", "{}", optional=True),
     Column("config", lambda row: ": ".join(filter(None, (describe_kernel(row), row["error"]))))),
    KIND_COLUMNS,
)  # fmt: skip
MISSES = Listing(
    (*WORKLOAD_FIELDS, "device", "calls"), (Column("calls", "calls", "{}"), *WORKLOAD_COLUMNS)
)


def tflops(row: Row, latency_us: float) -> float:
    return OPERATORS[row["op"]].flops(stored_workload(row)) / latency_us / 1e6


def key_fields(device: Json, workload: Json) -> Row:
    """Start a row, with the shape's sizes back in the operator's order."""
    op, shape = OPERATORS.get(workload["op"]), workload["shape"]
    is_known = op and shape.keys() == set(op.size_names)
    shape = {name: shape[name] for name in op.size_names} if op and is_known else NamedSizes(shape)
    return {**workload, "shape": shape, "device": _device_name(**device)}


def best_rows(database: Database, match: Match) -> list[Row]:
    rows = _winner_rows(database, match)
    add_dense_times(database, rows, rows)
    return sorted(rows, key=row_order)


def add_dense_times(database: Database, rows: Sequence[Row], known: Sequence[Row] = ()) -> None:
    """Give each sparse row its dense workload's time, from the rows `known` or the database."""
    if not (sparse := [(_dense_key(r["device"], r), r) for r in rows if r["sparsity"] != DENSE]):
        return
    twins = {_dense_key(row["device"], row): row for row in known if row["sparsity"] == DENSE}
    lacking = {key for key, _ in sparse} - twins.keys()

    def is_lacking(device: Json, workload: Json) -> bool:
        is_dense = workload["sparsity"] == DENSE
        return is_dense and _dense_key(_device_name(**device), workload) in lacking

    for row in _winner_rows(database, is_lacking) if lacking else ():
        twins[_dense_key(row["device"], row)] = row
    for key, row in sparse:
        figures.add_dense(row, twins.get(key))


def _winner_rows(database: Database, match: Match) -> list[Row]:
    kernels: list[tuple[tuple[Json, Json, Trial], Row]] = []

    def describe(device: Json, workload: Json, trial: Trial) -> Row:
        kernels.append(((device, workload, trial), kernel_fields(trial)))
        return kernels[-1][1]

    rows, races = [], database.summaries(match, GENERATED, describe)
    recheck(stored for stored, _ in kernels)
    for (_, _, trial), kernel in kernels:
        kernel["stale"] = is_known_stale(trial)
    for race in races:
        row = key_fields(race.device, race.workload)
        row |= figures.fields(_unchecked(row), _device(**race.device), race.our_us, race.theirs)
        row |= race.winner
        row["stale"] = row["stale"] or bool(race.ours and race.ours["stale"])
        row["latency_us"], row["trials"] = _rounded(race.winner_us), race.trials
        rows.append(row)
    return rows


def _unchecked(row: Row) -> Workload:
    """Rebuild a row's workload without validation, which would double a listing's time."""
    sizes, settings = tuple(row["shape"].items()), tuple(row["options"].items())
    return Workload(row["op"], sizes, row["dtype"], row["sparsity"], settings)


def _dense_key(device: str, workload: Json) -> str:
    """Make a key that a sparse workload shares with the dense one that it would replace."""
    options = sorted(pair for pair in workload["options"].items() if pair[0] != "lifted")
    sizes = sorted(workload["shape"].items())
    return repr((device, workload["op"], workload["dtype"], sizes, options))


def trial_rows(database: Database, match: Match, top: int) -> list[Row]:
    """List each workload's `top` trials of each backend, finalists first, then its failures."""

    def judge(trials: list[tuple[Json, Json, Trial]]) -> list[bool]:
        recheck(trials)
        return [is_stale(trial) for _, _, trial in trials]

    rows: list[Row] = []
    searched = [(key_fields(d, w), d, w, own) for d, w, own in database.leaders(match, top, judge)]
    for keys, device, stored, leaders in sorted(searched, key=lambda own: row_order(own[0])):
        workload, place = readable(stored), _device(**device)
        rows += (keys | _trial_fields(leader, workload, place) for leader in leaders)
    return rows


def _trial_fields(leader: Leader, workload: Workload | None, device: Device) -> Row:
    """Today's template gives the traffic and the synchronisations, if it states them."""
    trial, counts = leader.trial, None
    candidate = Candidate.of(trial)
    if candidate and workload and candidate.template.op == workload.op:
        counts = candidate.template.counts(candidate.config, workload, device)
    return _kernel_fields(trial, candidate) | {
        "status": trial.status,
        "rank": leader.rank,
        "confirmed_us": _rounded(leader.confirmed_us),
        "latency_us": _rounded(trial.latency_us),
        "scratch_bytes": trial.scratch_bytes,
        "traffic_bytes": counts and counts.traffic_bytes,
        "synchronisations": counts and counts.synchronisations,
        "error": trial.error,
        "stale": leader.is_stale and not is_foreign(trial),
        "versions": trial.provenance.versions,
        "created_at": trial.created_at,
    }


def miss_rows(database: Database, match: Match) -> list[Row]:
    rows = [key_fields(d, w) | {"calls": n} for d, w, n in database.misses() if match(d, w)]
    return sorted(rows, key=lambda row: row["device"])


def row_order(row: Row) -> tuple[Any, ...]:
    kind = (row["device"], row["op"], row["dtype"], row["sparsity"], format_pairs(row["options"]))
    return *kind, list(row["shape"].values())


def row_key(row: Row) -> str:
    """Name a row's workload on its device."""
    return repr(row_order(row))


def kernel_fields(trial: Trial) -> Row:
    """Describe a trial's kernel, with the knobs in their template's order if it still has them."""
    return _kernel_fields(trial, Candidate.of(trial))


def _kernel_fields(trial: Trial, candidate: Candidate | None) -> Row:
    config = candidate.config.to_json() if candidate else trial.config
    return {"backend": trial.backend, "template": trial.template, "config": config}


_device = cache(Device)


@cache
def _device_name(**device: Any) -> str:
    return str(Device(**device))


def _rounded(latency_us: float | None) -> float | None:
    return None if latency_us is None else round(latency_us, 3)
