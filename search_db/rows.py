"""Convert between records and SQL rows."""

import copy
import json
import sqlite3
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tuner.search_db.records import Confirmation, Json, Provenance, Standing, Trial, Winner

_DEVICE = ("target", "name", "arch", "units")
_WORKLOAD = ("op", "shape", "dtype", "sparsity", "options")
KEYS = "target, name, arch, units, op, shape, dtype, sparsity, options"
JOIN_KEYS = "JOIN devices d ON d.id = {0}.device JOIN workloads w ON w.id = {0}.workload"
TRIAL = (
    "backend, template, config, status, source, convention, p.versions,"
    " t.latency_us, error, scratch_bytes, kernel, t.uid, t.created_at"
)
STANDING = "c.created_at AS confirmed_at, c.settled, s.latency_us AS confirmed_us, noise"
JOIN_STANDINGS = (
    "CROSS JOIN confirmations c ON c.id = {} CROSS JOIN standings s ON s.confirmation = c.id"
    " CROSS JOIN trials t ON t.id = s.trial CROSS JOIN provenances p ON p.id = t.provenance"
)


def encode(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def columns(fields: Mapping[str, Any]) -> Json:
    """Encode a device's or a workload's fields as stored. Only known names may reach SQL."""
    if unknown := fields.keys() - {*_DEVICE, *_WORKLOAD}:
        raise KeyError(f"no device or workload has the fields {sorted(unknown)}")
    return {name: encode(v) if isinstance(v, dict) else v for name, v in fields.items()}


def matching(match: Mapping[str, Any]) -> tuple[str, Json]:
    values = columns(match)
    return "WHERE " + " AND ".join(["1", *(f"{name} = :{name}" for name in values)]), values


def as_keys(row: sqlite3.Row) -> tuple[Json, Json]:
    """Decode the device and the workload of a row that starts with `KEYS`."""
    target, name, arch, units, op, shape, dtype, sparsity, options = row[:9]
    return {"target": target, "name": name, "arch": arch, "units": units}, {
        "op": op,
        "shape": json.loads(shape),
        "dtype": dtype,
        "sparsity": sparsity,
        "options": _decoded(options),
    }


def as_winner(row: sqlite3.Row) -> Winner:
    """Decode a winner. The caller adds its standings."""
    return Winner(*as_keys(row), [], row["confirmed_at"], bool(row["settled"]))


def as_confirmation(row: sqlite3.Row) -> Confirmation:
    """Decode a confirmation. The caller adds its standings."""
    about = json.loads(row["measured_by"]), bool(row["settled"]), row["race"], row["confirmed_at"]
    return Confirmation([], *about, json.loads(row["supersedes"] or "null"))


def as_standing(row: sqlite3.Row) -> Standing:
    return Standing(as_trial(row), row["confirmed_us"], row["noise"])


def as_trial(row: sqlite3.Row) -> Trial:
    """Decode a row that ends with `TRIAL`. Reading columns by position takes half the time."""
    backend, template, config, status, source, convention, versions, *rest = row[-13:]
    origin = _provenance(source, convention, versions)
    return Trial(backend, template, _decoded(config), status, origin, *rest)


def _decoded(text: str) -> Any:
    """Parse JSON through a cache, since configs repeat. Each caller gets its own copy."""
    return copy.copy(_parsed(text))


_parsed = lru_cache(maxsize=1 << 14)(json.loads)


@lru_cache(maxsize=1024)
def _provenance(source: str, convention: int, versions: str) -> Provenance:
    return Provenance(source, convention, json.loads(versions))
