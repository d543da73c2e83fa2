"""Records as JSON Lines. A line stands alone, so files can be joined, sorted and compared."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tuner.search_db.records import Batch, Confirmation, Json, Provenance, Standing, Trial
from tuner.search_db.rows import encode

FORMAT = 1
_compact = json.JSONEncoder(separators=(",", ":")).encode
_WORKLOAD_FIELDS = ("op", "dtype", "sparsity", "options", "shape")
_TRIAL_FIELDS = (
    "uid", "versions", "backend", "template", "config", "status", "latency_us", "error",
    "scratch_bytes", "source", "convention",
)  # fmt: skip


def key_text(device: Json, workload: Json) -> str:
    """Return how a workload's lines start. Sorting batches by it gives a file sorted as text."""
    fields = ",".join(f'"{name}":{encode(workload[name])}' for name in _WORKLOAD_FIELDS)
    return f'{{"device":{encode(device)},"workload":{{{fields}}}'


def lines(batch: Batch) -> list[str]:
    """Encode a database's batch, whose objects have sorted keys, oldest record first.

    A kernel's name is left out: a table must not say which file to load.
    """
    records: list[Json] = []
    for trial in batch.trials:
        fields = vars(trial) | vars(trial.provenance)
        own = {name: fields[name] for name in _TRIAL_FIELDS}
        records.append({"created_at": trial.created_at, "record": "trial", **own})
    for race in batch.confirmations:
        standings = [
            {"latency_us": each.latency_us, "noise": each.noise, "trial": each.trial.uid}
            for each in race.standings
        ]
        own = {name: v for name, v in vars(race).items() if v is not None}
        own["standings"] = standings
        records.append({"created_at": race.created_at, "record": "confirmation", **own})
    start = key_text(batch.device, batch.workload)
    return sorted(f"{start},{_compact(record | {'format': FORMAT})[1:]}\n" for record in records)


def keys_of(line: str) -> str:
    """Return the `key_text` of a line that `lines` wrote."""
    return line.partition(',"created_at":')[0]


def decode(records: Iterable[tuple[str, Json]]) -> list[Batch]:
    """Group parsed lines, each given with its place, into batches. A repeated line counts once.

    The fields are taken on trust: `validation.read` checks them first in a file from outside.
    """
    batches: dict[str, Batch] = {}
    trials: dict[str, tuple[Batch, Trial]] = {}
    races: dict[str, tuple[Batch, Json]] = {}
    places: dict[str, str] = {}
    for place, record in records:
        keys, uid = (record["device"], record["workload"]), record["uid"]
        batch = batches.setdefault(key_text(*keys), Batch(*keys, [], []))
        known: dict[str, Any] = trials if record["record"] == "trial" else races
        entry = batch, _trial(record) if known is trials else record
        first = known.setdefault(uid, entry)
        if first[0] is not batch or first[1] != entry[1]:
            raise ValueError(f"{place}: {uid} is also the uid of a different record")
        if known is races:
            places[uid] = place
    for batch, trial in trials.values():
        batch.trials.append(trial)
    for batch, race in sorted(races.values(), key=lambda r: (r[1]["created_at"], r[1]["uid"])):
        batch.confirmations.append(_confirmation(race, batch, trials, places[race["uid"]]))
    return list(batches.values())


def without_kernels(batch: Batch) -> Batch:
    """Drop the kernels' names, as an export does."""
    return replace(batch, trials=[replace(trial, kernel=None) for trial in batch.trials])


def _trial(record: Json) -> Trial:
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
    own: Json = {name: record.get(name) for name in Confirmation.__dataclass_fields__}
    return replace(Confirmation(**own), standings=standings)
