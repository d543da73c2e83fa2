"""Reading and writing the search database."""

from __future__ import annotations

import errno
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from tuner.search_db import rows, schema
from tuner.search_db.records import (
    Batch,
    Confirmation,
    Json,
    Mark,
    Standing,
    Trial,
    Winner,
    new_id,
    timestamp,
)
from tuner.search_db.rows import JOIN_KEYS, JOIN_STANDINGS, KEYS, STANDING, TRIAL
from tuner.search_db.schema import DatabaseError
from tuner.search_db.summaries import Summary, T, summarise


class Database:
    """One connection, for one thread. Every write is committed before it returns.

    A device is `{target, name, arch, units}`, a workload `{op, shape, dtype, sparsity, options}`.
    """

    def __init__(self, path: Path, write: bool = False) -> None:
        self.path = path
        with self._explained():
            self._connection = schema.connect(path, write)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def check_writable(self) -> None:
        """Raise now what the first write would raise."""
        with self._writing():
            self._connection.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")

    def add_trial(self, device: Json, workload: Json, trial: Trial) -> None:
        with self._writing():
            self._add_trial(self._ids(device, workload), trial)

    def add_confirmation(
        self,
        device: Json,
        workload: Json,
        standings: Sequence[Standing],
        versions: Json,
        settled: bool = False,
    ) -> None:
        """Record a head-to-head run, winner first, as the workload's latest."""
        with self._writing():
            ids = self._ids(device, workload)
            # Later than all that it supersedes, even what came from a machine with a fast clock.
            (latest,) = self._connection.execute(
                "SELECT max(at) FROM (SELECT created_at AS at FROM trials"
                " WHERE device = :device AND workload = :workload UNION ALL"
                " SELECT created_at FROM winners n JOIN confirmations c ON c.id = n.confirmation"
                " WHERE n.device = :device AND n.workload = :workload)",
                ids,
            ).fetchone()
            now = timestamp()
            if latest is not None and latest >= now:
                now = timestamp(datetime.fromisoformat(latest) + timedelta(microseconds=1))
            self._add_confirmation(
                ids, Confirmation([*standings], versions, settled, new_id(), now)
            )

    def merge(self, batches: Iterable[Batch]) -> int:
        """Add the records that are not here yet, all or none, and count them."""
        added = 0
        with self._writing():
            for batch in batches:
                ids = self._ids(batch.device, batch.workload)
                for trial in batch.trials:
                    if not self._has("trials", trial.uid):
                        self._add_trial(ids, trial)
                        added += 1
                for confirmation in batch.confirmations:
                    if not self._has("confirmations", confirmation.uid):
                        self._add_confirmation(ids, confirmation)
                        added += 1
        return added

    def underlay(self, batches: Iterable[Batch]) -> None:
        """From now on read a copy in memory, with these wherever the file has no winner."""
        with self._explained():
            self._connection = schema.in_memory(self._connection)
        self.merge([b for b in batches if not self.winners(**b.device, **b.workload)])

    def remove(self, trials: Iterable[str]) -> None:
        """Drop superseded confirmations, and these trials unless a winner ranks them."""
        old = "NOT IN (SELECT confirmation FROM winners)"
        with self._writing():
            run = self._connection.execute
            run(f"DELETE FROM standings WHERE confirmation {old}")
            run(f"DELETE FROM confirmations WHERE id {old}")
            # Each deletion looks for rows that refer to it, which takes this index to be quick.
            run("CREATE INDEX pruning ON standings (trial)")
            run(
                "DELETE FROM trials WHERE uid IN (SELECT value FROM json_each(?))"
                " AND id NOT IN (SELECT trial FROM standings)",
                [json.dumps([*trials])],
            )
            run("DROP INDEX pruning")
        with self._explained():
            self._connection.execute("VACUUM")

    def forget_misses(self, keys: Iterable[tuple[Json, Json]]) -> None:
        with self._writing():
            for key in keys:
                self._connection.execute(
                    "DELETE FROM misses WHERE device = :device AND workload = :workload",
                    self._ids(*key),
                )

    def add_misses(self, misses: Iterable[tuple[Json, Json, int]]) -> None:
        """Add calls, given as (device, workload, count), that no winner served."""
        with self._writing():
            for device, workload, calls in misses:
                self._connection.execute(
                    "INSERT INTO misses VALUES (:device, :workload, :calls, :now)"
                    " ON CONFLICT (device, workload)"
                    " DO UPDATE SET calls = calls + :calls, last_at = :now",
                    self._ids(device, workload) | {"calls": calls, "now": timestamp()},
                )

    def trials(self, device: Json, workload: Json, most: int | None = None) -> list[Trial]:
        """A workload's trials on a device, oldest first; or the first `most` that were stored."""
        where, values = rows.matching(device | workload)
        query = (
            f"SELECT {TRIAL} FROM trials t {JOIN_KEYS.format('t')}"
            f" JOIN provenances p ON p.id = t.provenance {where}"
            f" ORDER BY {f't.id LIMIT {most:d}' if most else 't.created_at, t.id'}"
        )
        with self._explained():
            return [rows.as_trial(row) for row in self._connection.execute(query, values)]

    def winners(self, **match: Any) -> list[Winner]:
        """The latest confirmations whose device and workload have the given fields."""
        where, values = rows.matching(match)
        query = (
            f"SELECT {KEYS}, c.id, {STANDING}, {TRIAL}"
            f" FROM winners n {JOIN_KEYS.format('n')} {JOIN_STANDINGS.format('n.confirmation')}"
            f" {where} ORDER BY c.id, rank"
        )
        winners: dict[int, Winner] = {}
        with self._explained():
            for row in self._connection.execute(query, values):
                if row["id"] not in winners:
                    winners[row["id"]] = rows.as_winner(row)
                winners[row["id"]].standings.append(rows.as_standing(row))
        return list(winners.values())

    def tuned_shapes(self, bounds: Mapping[str, tuple[float, float]], **match: Any) -> list[Json]:
        """The shapes of the matching workloads that have a winner, with each size in its bounds."""
        where, values = rows.matching(match)
        for at, (name, (low, high)) in enumerate(bounds.items()):
            where += f" AND json_extract(shape, :size{at}) BETWEEN :low{at} AND :high{at}"
            values |= {f"size{at}": f"$.{name}", f"low{at}": low, f"high{at}": high}
        query = (
            "SELECT shape FROM devices d CROSS JOIN workloads w"
            f" CROSS JOIN winners n ON n.device = d.id AND n.workload = w.id {where}"
        )
        with self._explained():
            return [json.loads(shape) for (shape,) in self._connection.execute(query, values)]

    def summaries(
        self, wanted: Callable[[Json, Json], bool], backend: str, describe: Callable[[Trial], T]
    ) -> list[Summary[T]]:
        """The wanted winners in brief, with `backend` as ours.

        Few kernels win many workloads, so each is described once, by any one of its trials.
        """
        with self._explained():
            return summarise(self._connection, wanted, backend, describe)

    def trial_counts(self) -> list[tuple[Json, Json, int]]:
        """Every (device, workload) that has trials, with their number."""
        counts = "(SELECT device, workload, count(*) AS n FROM trials GROUP BY device, workload)"
        return self._counts(f"SELECT {KEYS}, n FROM {counts} t {JOIN_KEYS.format('t')}")

    def misses(self) -> list[tuple[Json, Json, int]]:
        """Every (device, workload) that has missed, with its calls, most first."""
        return self._counts(
            f"SELECT {KEYS}, calls AS n FROM misses m {JOIN_KEYS.format('m')} ORDER BY n DESC"
        )

    def mark(self) -> Mark:
        last = ", ".join(
            f"(SELECT coalesce(max(id), 0) FROM {t})" for t in ("trials", "confirmations")
        )
        with self._explained():
            return Mark(*self._connection.execute(f"SELECT {last}").fetchone())

    def changed(self, since: Mark, **match: Any) -> list[tuple[Json, Json]]:
        """Every matching (device, workload) that has later records."""
        where, values = rows.matching(match)
        # The index holds the answer for a whole table, and the row ids find a small end of it.
        trials = "trials NOT INDEXED WHERE id > :trial" if since.trial else "trials"
        later = (
            f"SELECT DISTINCT device, workload FROM {trials} UNION"
            " SELECT device, workload FROM confirmations NOT INDEXED WHERE id > :confirmation"
        )
        query = f"SELECT {KEYS} FROM ({later}) t {JOIN_KEYS.format('t')} {where}"
        with self._explained():
            return list(
                map(rows.as_keys, self._connection.execute(query, values | since._asdict()))
            )

    def batch(self, device: Json, workload: Json, most: int | None = None) -> Batch:
        """A workload's records; with `most`, that many trials and the winning race's own."""
        where, values = rows.matching(device | workload)
        query = (
            f"SELECT {STANDING}, c.uid AS race, c.versions AS measured_by, {TRIAL}"
            f" FROM {'winners' if most else 'confirmations'} n {JOIN_KEYS.format('n')}"
            f" {JOIN_STANDINGS.format('n.confirmation' if most else 'n.id')} {where}"
            " ORDER BY c.created_at, c.uid, rank"
        )
        races: dict[str, Confirmation] = {}
        with self._explained():
            for row in self._connection.execute(query, values):
                if row["race"] not in races:
                    about = json.loads(row["measured_by"]), bool(row["settled"]), row["race"]
                    races[row["race"]] = Confirmation([], *about, row["confirmed_at"])
                races[row["race"]].standings.append(rows.as_standing(row))
        finalists = (standing.trial for race in races.values() for standing in race.standings)
        trials = {trial.uid: trial for trial in (*self.trials(device, workload, most), *finalists)}
        return Batch(device, workload, list(trials.values()), list(races.values()))

    def _add_trial(self, ids: Json, trial: Trial) -> None:
        origin = vars(trial.provenance) | {"versions": rows.encode(trial.provenance.versions)}
        row = vars(trial) | ids | {"config": rows.encode(trial.config)}
        self._insert("trials", row | {"provenance": self._intern("provenances", origin)})

    def _add_confirmation(self, ids: Json, race: Confirmation) -> None:
        row = vars(race) | ids | {"versions": rows.encode(race.versions)}
        del row["standings"]
        number = self._insert("confirmations", row)
        self._connection.executemany(
            "INSERT INTO standings VALUES (?, ?, (SELECT id FROM trials WHERE uid = ?), ?, ?)",
            [
                (number, at, s.trial.uid, s.latency_us, s.noise)
                for at, s in enumerate(race.standings)
            ],
        )

    def _has(self, table: str, uid: str) -> bool:
        found = self._connection.execute(f"SELECT 1 FROM {table} WHERE uid = ?", (uid,))
        return found.fetchone() is not None

    def _counts(self, query: str) -> list[tuple[Json, Json, int]]:
        with self._explained():
            return [(*rows.as_keys(row), row["n"]) for row in self._connection.execute(query)]

    def _ids(self, device: Json, workload: Json) -> dict[str, int]:
        return {
            "device": self._intern("devices", rows.columns(device)),
            "workload": self._intern("workloads", rows.columns(workload)),
        }

    def _intern(self, table: str, row: Json) -> int:
        where = " AND ".join(f"{name} = :{name}" for name in row)
        found = self._connection.execute(f"SELECT id FROM {table} WHERE {where}", row).fetchone()
        return int(found[0]) if found else self._insert(table, row)

    def _insert(self, table: str, row: Json) -> int:
        names, values = ", ".join(row), ", ".join(f":{name}" for name in row)
        cursor = self._connection.execute(f"INSERT INTO {table} ({names}) VALUES ({values})", row)
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._explained(), schema.transaction(self._connection):
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn what SQLite and the file system raise into errors that name the file and the fix."""
        try:
            yield
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise schema.not_a_database(self.path) from error
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                number = errno.ENOSPC if code == sqlite3.SQLITE_FULL else errno.EIO
                raise OSError(number, str(error), str(self.path)) from error
            fix = {
                sqlite3.SQLITE_CORRUPT: "it is damaged: restore a copy, or move it aside",
                sqlite3.SQLITE_BUSY: "another program has held its lock for minutes",
            }.get(code, "check its permissions, or choose another file with --db or TUNER_DB")
            raise DatabaseError(f"cannot use the database {self.path} ({error}); {fix}") from error
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            raise DatabaseError(
                f"cannot use the database {self.path} ({error.strerror}: {error.filename});"
                " choose another file with --db or TUNER_DB"
            ) from error
