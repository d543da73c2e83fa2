"""Winners in brief. A listing has tens of thousands, too many to read as whole records."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from tuner.search_db import rows
from tuner.search_db.records import Json, Trial

T = TypeVar("T")


class Summary(NamedTuple, Generic[T]):
    """A workload's latest race: the kernel that won it, and each side's first."""

    device: Json
    workload: Json
    trials: int
    winner: T
    winner_us: float
    ours: T | None
    our_us: float | None
    their_us: float | None


_WINNERS = f"SELECT {rows.KEYS}, confirmation FROM winners n {rows.JOIN_KEYS.format('n')}"
_TRIAL = f"SELECT {rows.TRIAL} FROM trials t JOIN provenances p ON p.id = provenance WHERE t.id = ?"
_FIRST = """
    LEFT JOIN standings {side} ON {side}.confirmation = c.id AND {side}.rank = (
        SELECT rank FROM standings s CROSS JOIN trials t ON t.id = s.trial
        WHERE s.confirmation = c.id AND t.backend {test} :backend ORDER BY rank LIMIT 1)"""
_SUMMARIES = f"""
    SELECT c.id,
        (SELECT count(*) FROM trials t WHERE t.device = c.device AND t.workload = c.workload),
        ours.latency_us, theirs.latency_us,
        o.id, o.backend, o.template, o.config, o.provenance,
        v.id, v.backend, v.template, v.config, v.provenance
    FROM json_each(:races) race CROSS JOIN confirmations c ON c.id = race.value
    {_FIRST.format(side="ours", test="=")} {_FIRST.format(side="theirs", test="!=")}
    LEFT JOIN trials o ON o.id = ours.trial
    LEFT JOIN trials v ON v.id = theirs.trial AND (ours.rank IS NULL OR theirs.rank < ours.rank)
    WHERE o.id IS NOT NULL OR v.id IS NOT NULL"""


def summarise(
    connection: sqlite3.Connection,
    wanted: Callable[[Json, Json], bool],
    backend: str,
    describe: Callable[[Trial], T],
) -> list[Summary[T]]:
    known: dict[tuple[object, ...], T] = {}

    def kernel(trial: int, key: tuple[object, ...]) -> T:
        if key not in known:
            known[key] = describe(rows.as_trial(connection.execute(_TRIAL, [trial]).fetchone()))
        return known[key]

    chosen = {
        row[-1]: keys
        for row in connection.execute(_WINNERS)
        if wanted(*(keys := rows.as_keys(row)))
    }
    found = []
    for row in connection.execute(_SUMMARIES, {"races": json.dumps([*chosen]), "backend": backend}):
        race, trials, our_us, their_us, our_trial = row[:5]
        ours = None if our_trial is None else kernel(our_trial, row[5:9])
        they_won = row[9] is not None
        winner, winner_us = (kernel(row[9], row[10:]), their_us) if they_won else (ours, our_us)
        assert winner is not None
        found.append(Summary(*chosen[race], trials, winner, winner_us, ours, our_us, their_us))
    return found
