"""Records as JSON Lines. A line stands alone, so files can be joined, sorted and compared."""

from __future__ import annotations

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import IO, Any

from tuner.search_db.records import (
    Batch,
    Confirmation,
    Json,
    Provenance,
    Standing,
    Status,
    Trial,
    timestamp,
)
from tuner.search_db.rows import encode

FORMAT = 1
MOST_BYTES, _MOST_LINE = 1 << 30, 1 << 20
_compact = json.JSONEncoder(separators=(",", ":")).encode

# What each field must be: a type, some types, or the same for an object's fields or a list's items.
_NUMBER, _NONE = (float, int), type(None)
_KEYS: Json = {
    "device": {"target": str, "name": str, "arch": str, "units": int},
    "workload": {"op": str, "dtype": str, "sparsity": str, "options": dict, "shape": dict},
    "created_at": str, "uid": str, "versions": dict,
}  # fmt: skip
_RECORDS: dict[str, Json] = {
    "trial": _KEYS | {
        "backend": str, "template": str, "config": dict, "status": str,
        "latency_us": (*_NUMBER, _NONE), "error": (str, _NONE), "scratch_bytes": (int, _NONE),
        "source": str, "convention": int,
    },
    "confirmation": _KEYS | {
        "settled": bool, "standings": [{"trial": str, "latency_us": _NUMBER, "noise": _NUMBER}],
    },
}  # fmt: skip


def key_text(device: Json, workload: Json) -> str:
    """How a workload's lines start. Batches in its order give a file that is sorted as text."""
    fields = ",".join(f'"{name}":{encode(workload[name])}' for name in _KEYS["workload"])
    return f'{{"device":{encode(device)},"workload":{{{fields}}}'


def lines(batch: Batch) -> list[str]:
    """Of a database's batch, whose objects have sorted keys; oldest first.

    A kernel's name is left out: a table must not say which file to load.
    """
    records: list[Json] = []
    for trial in batch.trials:
        fields = vars(trial) | vars(trial.provenance)
        own = {name: fields[name] for name in _RECORDS["trial"] if name in fields}
        records.append({"created_at": trial.created_at, "record": "trial", **own})
    for race in batch.confirmations:
        standings = [
            {"latency_us": each.latency_us, "noise": each.noise, "trial": each.trial.uid}
            for each in race.standings
        ]
        own = {name: v for name, v in vars(race).items() if v is not None} | {
            "standings": standings
        }
        records.append({"created_at": race.created_at, "record": "confirmation", **own})
    start = key_text(batch.device, batch.workload)
    return sorted(f"{start},{_compact(record | {'format': FORMAT})[1:]}\n" for record in records)


def keys_of(line: str) -> str:
    """The `key_text` of a line that `lines` wrote."""
    return line.partition(',"created_at":')[0]


def read(numbered: Iterable[tuple[str, str]]) -> list[Batch]:
    """The records of some lines, each once, or a `ValueError` that names a line."""
    batches: dict[str, Batch] = {}
    trials: dict[str, tuple[Batch, Trial]] = {}
    races: dict[str, tuple[Batch, Json]] = {}
    places: dict[str, str] = {}
    for place, line in numbered:
        try:
            record = _parsed(line)
            keys = record["device"], record["workload"]
            batch = batches.setdefault(key_text(*keys), Batch(*keys, [], []))
            known: dict[str, Any] = trials if record["record"] == "trial" else races
            entry = batch, _trial(record) if known is trials else record
            first = known.setdefault(record["uid"], entry)
            if first[0] is not batch or first[1] != entry[1]:
                raise ValueError(f"{record['uid']} is also the uid of a different record")
        except (ValueError, RecursionError, OverflowError) as error:
            raise ValueError(f"{place}: {error}") from None
        if known is races:
            places[record["uid"]] = place
    for batch, trial in trials.values():
        batch.trials.append(trial)
    for batch, race in sorted(races.values(), key=lambda r: (r[1]["created_at"], r[1]["uid"])):
        batch.confirmations.append(_confirmation(race, batch, trials, places[race["uid"]]))
    return list(batches.values())


def without_kernels(batch: Batch) -> Batch:
    """As a file would give it."""
    return replace(batch, trials=[replace(trial, kernel=None) for trial in batch.trials])


def numbered_lines(name: str, file: IO[bytes]) -> Iterator[tuple[str, str]]:
    """The lines that are not blank, of UTF-8 or UTF-16, compressed or not."""
    raw: Any = io.BufferedReader(file)
    size, is_empty = 0, True
    try:
        raw = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
        for number, line in enumerate(iter(lambda: text.readline(_MOST_LINE), ""), 1):
            if len(line) == _MOST_LINE or (size := size + len(line)) > MOST_BYTES:
                raise ValueError(f"{name} is over 1 GiB, or has a line of 1 MiB; split it")
            if line := line.strip().lstrip("\ufeff"):
                is_empty = False
                yield f"{name}, line {number}", line
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name} is damaged, or is not text ({error})") from None
    if is_empty:
        raise ValueError(f"{name} is empty")


def _parsed(line: str) -> Json:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        record = error
    if not isinstance(record, dict) or type(record.get("format")) is not int:
        problem = f" ({record.msg})" if isinstance(record, json.JSONDecodeError) else ""
        raise ValueError(f"this is not a whole JSON line of `tuner db export`{problem}")
    if record["format"] > FORMAT:
        raise ValueError(
            f"its format is {record['format']}, newer than {FORMAT}; upgrade tir-tuner"
        )
    if (kind := str(record.get("record"))) not in _RECORDS:
        raise ValueError(f"record must be {' or '.join(_RECORDS)}")
    optional = {"supersedes": [str]} if record.get("supersedes") is not None else {}
    record = _checked(record, _RECORDS[kind] | {"record": str} | optional, "")
    device, workload = record["device"], record["workload"]
    if not re.fullmatch(r"cuda sm_\d{2,3}|cpu .*", f"{device['target']} {device['arch']}"):
        raise ValueError("device must have the target cpu, or cuda and an arch such as sm_90")
    if not all(
        type(size) is int and size > 0 for size in (device["units"], *workload["shape"].values())
    ):
        raise ValueError("sizes and units must be whole numbers above zero")
    for value in (*workload["options"].values(), *record["versions"].values()):
        _checked(value, (str, bool, *_NUMBER), "each option and version")
    moment = datetime.fromisoformat(record["created_at"])
    if moment.tzinfo is None or moment.year >= datetime.max.year:
        raise ValueError("created_at must be a time with its zone")
    return {**record, "created_at": timestamp(moment.astimezone(UTC))}


def _checked(value: Any, kind: Any, name: str) -> Any:
    """Without any fields that are not asked for."""
    if isinstance(kind, dict):
        fields, prefix = _checked(value, dict, name), name and f"{name}."
        return {n: _checked(fields.get(n), k, prefix + n) for n, k in kind.items()}
    if isinstance(kind, list):
        return [_checked(item, kind[0], name) for item in _checked(value, list, name)]
    if type(value) not in (kinds := kind if isinstance(kind, tuple) else (kind,)):
        raise ValueError(f"{name} must be {kinds[0].__name__}, not {encode(value)[:60]}")
    if type(value) in _NUMBER and not (math.isfinite(value) and 0 <= value < 2**63):
        raise ValueError(f"{name} is {value}; it must be finite, and not negative")
    if name.endswith("latency_us") and value is not None and value < 1e-3:
        raise ValueError(f"{name} is {value}; it must be a nanosecond or more")
    if isinstance(value, str):
        value.encode()  # half of a surrogate pair cannot be stored
    return value


def _trial(record: Json) -> Trial:
    if record["status"] not in list(Status):
        raise ValueError(f"status must be one of {', '.join(Status)}")
    if (record["status"] == Status.OK) != (record["latency_us"] is not None):
        raise ValueError("a trial has a latency_us if, and only if, its status is ok")
    own = {name: record[name] for name in Trial.__dataclass_fields__ if name in record}
    origin = Provenance(record["source"], record["convention"], record["versions"])
    return Trial(**own, provenance=origin)


def _confirmation(
    record: Json, batch: Batch, trials: Mapping[str, tuple[Batch, Trial]], place: str
) -> Confirmation:
    standings = []
    for entry in record["standings"]:
        owner, trial = trials.get(entry["trial"], (None, None))
        if trial is None or owner is not batch or trial.latency_us is None:
            raise ValueError(
                f"{place}: it ranks {entry['trial']!r}, which is no successful trial of its"
                " workload in these files"
            )
        standings.append(Standing(trial, entry["latency_us"], entry["noise"]))
    if not standings:
        raise ValueError(f"{place}: a confirmation needs standings")
    own: Json = {name: record.get(name) for name in Confirmation.__dataclass_fields__}
    return replace(Confirmation(**own), standings=standings)
