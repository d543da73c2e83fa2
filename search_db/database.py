"""Reading and writing the search database."""

from __future__ import annotations

import errno
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from tuner.search_db import schema
from tuner.search_db.records import Json, Provenance, Standing, Trial, Winner, new_id, timestamp
from tuner.search_db.schema import DatabaseError

_DEVICE = ("target", "name", "arch", "units")
_WORKLOAD = ("op", "shape", "dtype", "sparsity", "options")
_KEYS = "target, name, arch, units, op, shape, dtype, sparsity, options"
_JOIN_KEYS = "JOIN devices d ON d.id = {0}.device JOIN workloads w ON w.id = {0}.workload"
_TRIAL = (
    "t.uid, backend, template, config, status, t.latency_us, error, scratch_bytes, kernel,"
    " t.created_at, source, convention, p.versions"
)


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
            origin = vars(trial.provenance) | {"versions": _encode(trial.provenance.versions)}
            row = vars(trial) | self._ids(device, workload) | {"config": _encode(trial.config)}
            self._insert("trials", row | {"provenance": self._intern("provenances", origin)})

    def add_confirmation(
        self, device: Json, workload: Json, standings: Sequence[Standing], versions: Json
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
            row = {"uid": new_id(), "versions": _encode(versions), "created_at": now, **ids}
            confirmation = self._insert("confirmations", row)
            self._connection.executemany(
                "INSERT INTO standings VALUES (?, ?, (SELECT id FROM trials WHERE uid = ?), ?, ?)",
                [
                    (confirmation, rank, s.trial.uid, s.latency_us, s.noise)
                    for rank, s in enumerate(standings)
                ],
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

    def trials(self, device: Json, workload: Json) -> list[Trial]:
        """A workload's trials on a device, oldest first."""
        where, values = _where(device | workload)
        query = (
            f"SELECT {_TRIAL} FROM trials t {_JOIN_KEYS.format('t')}"
            f" JOIN provenances p ON p.id = t.provenance {where} ORDER BY t.created_at, t.id"
        )
        with self._explained():
            return [_trial(row) for row in self._connection.execute(query, values)]

    def winners(self, with_standings: bool = True, **match: Any) -> list[Winner]:
        """The latest confirmations whose device and workload have the given fields."""
        where, values = _where(match)
        if not with_standings:
            query = f"SELECT {_KEYS} FROM winners n {_JOIN_KEYS.format('n')} {where}"
            with self._explained():
                return [Winner(*_keys(r), [], "") for r in self._connection.execute(query, values)]
        query = (
            f"SELECT {_KEYS}, {_TRIAL}, c.id, c.created_at AS confirmed_at,"
            " s.latency_us AS confirmed_us, noise"
            f" FROM winners n {_JOIN_KEYS.format('n')}"
            " CROSS JOIN confirmations c ON c.id = n.confirmation"
            " CROSS JOIN standings s ON s.confirmation = c.id CROSS JOIN trials t ON t.id = s.trial"
            f" CROSS JOIN provenances p ON p.id = t.provenance {where} ORDER BY c.id, rank"
        )
        winners: dict[int, Winner] = {}
        with self._explained():
            for row in self._connection.execute(query, values):
                if row["id"] not in winners:
                    winners[row["id"]] = Winner(*_keys(row), [], row["confirmed_at"])
                standing = Standing(_trial(row), row["confirmed_us"], row["noise"])
                winners[row["id"]].standings.append(standing)
        return list(winners.values())

    def trial_counts(self) -> list[tuple[Json, Json, int]]:
        """Every (device, workload) that has trials, with their number."""
        counts = "(SELECT device, workload, count(*) AS n FROM trials GROUP BY device, workload)"
        return self._counts(f"SELECT {_KEYS}, n FROM {counts} t {_JOIN_KEYS.format('t')}")

    def misses(self) -> list[tuple[Json, Json, int]]:
        """Every (device, workload) that has missed, with its calls, most first."""
        return self._counts(
            f"SELECT {_KEYS}, calls AS n FROM misses m {_JOIN_KEYS.format('m')} ORDER BY n DESC"
        )

    def _counts(self, query: str) -> list[tuple[Json, Json, int]]:
        with self._explained():
            return [(*_keys(row), row["n"]) for row in self._connection.execute(query)]

    def _ids(self, device: Json, workload: Json) -> dict[str, int]:
        return {
            "device": self._intern("devices", _columns(device)),
            "workload": self._intern("workloads", _columns(workload)),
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


def _encode(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _columns(fields: Mapping[str, Any]) -> Json:
    """Fields of a device or a workload as they are stored. Only known names may reach SQL."""
    if unknown := fields.keys() - {*_DEVICE, *_WORKLOAD}:
        raise KeyError(f"no device or workload has the fields {sorted(unknown)}")
    return {name: _encode(v) if isinstance(v, dict) else v for name, v in fields.items()}


def _where(match: Mapping[str, Any]) -> tuple[str, Json]:
    values = _columns(match)
    return "WHERE " + " AND ".join(["1", *(f"{name} = :{name}" for name in values)]), values


def _keys(row: sqlite3.Row) -> tuple[Json, Json]:
    workload = {name: row[name] for name in _WORKLOAD}
    workload |= {name: json.loads(row[name]) for name in ("shape", "options")}
    return {name: row[name] for name in _DEVICE}, workload


def _trial(row: sqlite3.Row) -> Trial:
    return Trial(
        backend=row["backend"],
        template=row["template"],
        config=json.loads(row["config"]),
        status=row["status"],
        provenance=Provenance(row["source"], row["convention"], json.loads(row["versions"])),
        latency_us=row["latency_us"],
        error=row["error"],
        scratch_bytes=row["scratch_bytes"],
        kernel=row["kernel"],
        uid=row["uid"],
        created_at=row["created_at"],
    )
