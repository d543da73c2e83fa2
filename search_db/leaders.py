"""Each workload's leading trials. A database has millions of others, which are not read whole."""

import json
import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any, NamedTuple

from tuner.search_db import rows
from tuner.search_db.records import Json, Trial

Keys = tuple[Json, Json]  # a device and a workload
Judge = Callable[[list[tuple[Json, Json, Trial]]], Iterable[bool]]  # whether each trial is stale
_Brief = tuple[Any, ...]  # a trial's id and latency, and from there on what identifies its kernel
_Verdicts = dict[tuple[Any, ...], bool]  # whether each kernel is stale

_SEARCHED = f"""
    SELECT {rows.KEYS}, t.device, t.workload FROM (SELECT DISTINCT device, workload FROM trials) t
    {rows.JOIN_KEYS.format("t")}"""
_BRIEFS = """
    SELECT id, latency_us, backend, template, config, provenance FROM trials
    WHERE device = ? AND workload = ? ORDER BY latency_us, created_at, id"""
_FINALISTS = """
    SELECT trial, latency_us FROM winners n JOIN standings s ON s.confirmation = n.confirmation
    WHERE device = ? AND workload = ? ORDER BY rank"""
_TRIALS = f"""
    SELECT t.id, {rows.TRIAL} FROM json_each(?) asked CROSS JOIN trials t ON t.id = asked.value
    CROSS JOIN provenances p ON p.id = t.provenance"""


class Leader(NamedTuple):
    trial: Trial
    is_stale: bool
    rank: int | None = None  # in the winner's race, from 1
    confirmed_us: float | None = None


class _Searched:
    """One workload's trials, in brief."""

    def __init__(self, cursor: sqlite3.Cursor, keys: Keys, ids: tuple[int, int]) -> None:
        ranked = enumerate(cursor.execute(_FINALISTS, ids), 1)
        self.keys, self.places = keys, {trial: (rank, us) for rank, (trial, us) in ranked}
        by_backend: dict[str | None, list[_Brief]] = defaultdict(list)
        for brief in cursor.execute(_BRIEFS, ids):
            by_backend[None if brief[1] is None else brief[2]].append(brief)
        self._failures = by_backend.pop(None, [])
        self._timed = [*by_backend.values()]

    def leading(self, top: int, stale: _Verdicts) -> list[_Brief]:
        """A kernel that has no verdict yet counts as fresh."""

        def order(brief: _Brief) -> tuple[float, bool, float]:
            return self.places.get(brief[0], (math.inf,))[0], stale.get(brief[2:], False), brief[1]

        found = []
        for briefs in self._timed:
            finalists = [brief for brief in briefs if brief[0] in self.places]
            fresh = islice((brief for brief in briefs if not stale.get(brief[2:])), top)
            found += sorted(dict.fromkeys(chain(finalists, fresh, briefs[:top])), key=order)[:top]
        return sorted(found, key=order) + self._failures


def leading_trials(
    connection: sqlite3.Connection, wanted: Callable[[Json, Json], bool], top: int, judge: Judge
) -> list[tuple[Json, Json, list[Leader]]]:
    cursor = connection.cursor()
    cursor.row_factory = None

    def read(ids: Iterable[int]) -> dict[int, Trial]:
        return {row[0]: rows.as_trial(row) for row in cursor.execute(_TRIALS, [json.dumps([*ids])])}

    every = ((rows.as_keys(row), row[9:]) for row in connection.execute(_SEARCHED))
    searched = [_Searched(cursor, keys, ids) for keys, ids in every if wanted(*keys)]
    stale: _Verdicts = {}
    shown = {own: own.leading(top, stale) for own in searched}
    asked, depth = shown, top
    while asked:  # where stale trials give way to others, those are judged next, ever more at once
        new = {b[2:]: (own, b[0]) for own in asked for b in asked[own] if b[2:] not in stale}
        trials = read(trial for _, trial in new.values())
        stale.update(zip(new, judge([(*o.keys, trials[t]) for o, t in new.values()]), strict=True))
        changed = [own for own in asked if any(stale[brief[2:]] for brief in asked[own])]
        shown = shown | {own: own.leading(top, stale) for own in changed}
        depth *= 4
        unsure = (own for own in changed if any(brief[2:] not in stale for brief in shown[own]))
        asked = {own: own.leading(depth, stale) for own in unsure}
    trials = read(brief[0] for briefs in shown.values() for brief in briefs)
    return [
        (*own.keys, [Leader(trials[b[0]], stale[b[2:]], *own.places.get(b[0], ())) for b in briefs])
        for own, briefs in shown.items()
    ]
