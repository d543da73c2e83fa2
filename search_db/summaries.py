"""Summaries of winners. A listing has tens of thousands, too many to read as whole records."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from tuner.search_db import rows
from tuner.search_db.records import Json, Trial

T = TypeVar("T")


class Summary(NamedTuple, Generic[T]):
    """A workload's latest race: the kernel that won it, and each side's times."""

    device: Json
    workload: Json
    trials: int
    winner: T
    winner_us: float
    ours: T | None
    our_us: float | None
    theirs: list[tuple[str, str, float]]  # the backend, name and time of each other template


_WINNERS = f"SELECT {rows.KEYS}, confirmation FROM winners n {rows.JOIN_KEYS.format('n')}"
_TRIAL = f"SELECT {rows.TRIAL} FROM trials t JOIN provenances p ON p.id = provenance WHERE t.id = ?"
_SUMMARIES = """
    SELECT c.id,
        (SELECT count(*) FROM trials t WHERE t.device = c.device AND t.workload = c.workload),
        first.latency_us, ours.latency_us,
        o.id, o.backend, o.template, o.config, o.provenance,
        v.id, v.backend, v.template, v.config, v.provenance
    FROM json_each(:races) race CROSS JOIN confirmations c ON c.id = race.value
    CROSS JOIN standings first ON first.confirmation = c.id
        AND first.rank = (SELECT min(rank) FROM standings WHERE confirmation = c.id)
    LEFT JOIN standings ours ON ours.confirmation = c.id AND ours.rank = (
        SELECT rank FROM standings s CROSS JOIN trials t ON t.id = s.trial
        WHERE s.confirmation = c.id AND t.backend = :backend ORDER BY rank LIMIT 1)
    LEFT JOIN trials o ON o.id = ours.trial
    LEFT JOIN trials v ON v.id = first.trial AND first.rank IS NOT ours.rank
    WHERE o.id IS NOT NULL OR v.id IS NOT NULL"""
# Beside `min`, SQLite gives the other columns of the row that has the least rank.
_THEIRS = """
    SELECT s.confirmation, t.backend, t.template, s.latency_us, min(s.rank)
    FROM json_each(:races) race CROSS JOIN standings s ON s.confirmation = race.value
    CROSS JOIN trials t ON t.id = s.trial WHERE t.backend != :backend
    GROUP BY s.confirmation, t.template"""


def summarise(
    connection: sqlite3.Connection,
    wanted: Callable[[Json, Json], bool],
    backend: str,
    describe: Callable[[Json, Json, Trial], T],
) -> list[Summary[T]]:
    known: dict[tuple[object, ...], T] = {}

    def kernel(race: int, trial: int, key: tuple[object, ...]) -> T:
        if key not in known:
            found = rows.as_trial(connection.execute(_TRIAL, [trial]).fetchone())
            known[key] = describe(*chosen[race], found)
        return known[key]

    winners = ((row[-1], rows.as_keys(row)) for row in connection.execute(_WINNERS))
    chosen: dict[int, tuple[Json, Json]] = {n: keys for n, keys in winners if wanted(*keys)}
    asked = {"races": json.dumps([*chosen]), "backend": backend}
    theirs = defaultdict(list)
    for row in connection.execute(_THEIRS, asked):
        theirs[row[0]].append(row[1:4])
    found = []
    for row in connection.execute(_SUMMARIES, asked):
        race, trials, winner_us, our_us, our_trial = row[:5]
        ours = None if our_trial is None else kernel(race, our_trial, row[5:9])
        winner = ours if row[9] is None else kernel(race, row[9], row[10:])
        assert winner is not None
        found.append(Summary(*chosen[race], trials, winner, winner_us, ours, our_us, theirs[race]))
    return found
