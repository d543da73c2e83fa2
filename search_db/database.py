"""Reading and writing the search database."""

import errno
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from tuner.search_db import merging, rows, schema
from tuner.search_db.leaders import Judge, Leader, leading_trials
from tuner.search_db.records import (
    Batch,
    Confirmation,
    Json,
    Mark,
    Standing,
    Trial,
    Winner,
    timestamp,
)
from tuner.search_db.rows import JOIN_KEYS, JOIN_STANDINGS, KEYS, STANDING, TRIAL
from tuner.search_db.schema import DatabaseError, LockedError
from tuner.search_db.summaries import Summary, T, summarise

_WON = (
    "devices d CROSS JOIN workloads w CROSS JOIN winners n ON n.device = d.id AND n.workload = w.id"
)


class Database:
    """Holds one connection, for one thread. Every write is committed before it returns.

    A device is `{target, name, arch, units}`, a workload `{op, shape, dtype, sparsity, options}`.
    """

    def __init__(
        self,
        path: Path,
        write: bool = False,
        *,
        wait_s: float = schema.LOCK_WAIT_S,
        serving: bool = False,
    ) -> None:
        """It waits `wait_s` for another's lock. If `serving`, only winners and misses are used."""
        self.path = path
        with self._explained():
            self._connection = schema.connect(path, write, wait_s, serving)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def check_writable(self) -> None:
        """Raise now what the first write would raise."""
        with self._writing():
            self._connection.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")

    def add_trial(self, device: Json, workload: Json, trial: Trial) -> None:
        self.merge([Batch(device, workload, [trial], [])])

    def add_confirmation(
        self,
        device: Json,
        workload: Json,
        standings: Sequence[Standing],
        versions: Json,
        settled: bool = False,
        supersedes: Iterable[str] | None = None,
    ) -> None:
        """Record a race, winner first. By default it supersedes all that are stored by now."""
        with self._writing():
            if supersedes is None:
                supersedes = merging.known_uids(self._batch(device, workload, 0))
            race = Confirmation([*standings], versions, settled, supersedes=sorted(supersedes))
            # Its trials go along, in case one has been pruned since it was read.
            self._merge(Batch(device, workload, [s.trial for s in standings], [race]))

    def merge(self, batches: Iterable[Batch]) -> int:
        """Add the records that are not here yet, all or none, and count them."""
        with self._writing():
            return sum(map(self._merge, batches))

    def settle(self, device: Json, workload: Json) -> None:
        """Bring back any kernel that the first release let a worse race displace."""
        stored = [winner.standings for winner in self.winners(**device, **workload)]
        if (race := merging.deciding_race(self.batch(device, workload, 0))) and (
            stored != [race.standings]
        ):
            with self._writing():
                self._settle(device, workload)

    def underlay(self, batches: Iterable[Batch]) -> None:
        """From now on read a copy in memory, with these batches added where they are news."""

        def is_news(batch: Batch) -> bool:
            theirs, own = merging.winner_of(batch), self.winners(**batch.device, **batch.workload)
            return not own or bool(theirs and own[0].overlooks(theirs))

        with self._explained():
            self._connection = schema.in_memory(self._connection)
        self.merge(list(filter(is_news, batches)))

    def remove(self, keys: Iterable[tuple[Json, Json]], trials: Iterable[str]) -> None:
        """Drop these workloads' superseded races, and those of these trials that decide nothing."""
        listed, races, needed = "IN (SELECT value FROM json_each(?))", [], set()
        with self._writing():
            for key in keys:  # read under the lock, since a search may have added to them
                self._settle(*key)
                batch = self._batch(*key, 0)
                kept = merging.winner_alone(batch)
                races += [
                    race.uid for race in batch.confirmations if race not in kept.confirmations
                ]
                needed |= {trial.uid for trial in kept.trials}
            run = self._connection.execute
            self._drop_races(f"uid {listed}", [json.dumps(races)])
            # Each deletion looks for rows that refer to it, which takes this index to be quick.
            run("CREATE INDEX pruning ON standings (trial)")
            run(
                f"DELETE FROM trials WHERE uid {listed}"
                " AND id NOT IN (SELECT trial FROM standings)",
                [json.dumps([uid for uid in trials if uid not in needed])],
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

    def trials(self, device: Json, workload: Json) -> list[Trial]:
        """List a workload's trials on a device, oldest first."""
        with self._explained():
            return self._trials(device | workload, "ORDER BY t.created_at, t.id")

    def winners(self, **match: Any) -> list[Winner]:
        """List the winners whose device and workload have the given fields."""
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

    def has_winner(self, **match: Any) -> bool:
        """Whether any device and workload with the given fields have one."""
        where, values = rows.matching(match)
        with self._explained():
            query = f"SELECT 1 FROM {_WON} {where} LIMIT 1"
            return self._connection.execute(query, values).fetchone() is not None

    def tuned_shapes(self, bounds: Mapping[str, tuple[float, float]], **match: Any) -> list[Json]:
        """List the matching shapes that have a winner, and whose sizes are within `bounds`."""
        where, values = rows.matching(match)
        for at, (name, (low, high)) in enumerate(bounds.items()):
            where += f" AND json_extract(shape, :size{at}) BETWEEN :low{at} AND :high{at}"
            values |= {f"size{at}": f"$.{name}", f"low{at}": low, f"high{at}": high}
        query = f"SELECT shape FROM {_WON} {where}"
        with self._explained():
            return [json.loads(shape) for (shape,) in self._connection.execute(query, values)]

    def summaries(
        self,
        wanted: Callable[[Json, Json], bool],
        backend: str,
        describe: Callable[[Json, Json, Trial], T],
    ) -> list[Summary[T]]:
        """Summarise the wanted winners. `backend` names our own side.

        Few kernels win many workloads, so each is described once, by any one of its trials.
        """
        with self._explained():
            return summarise(self._connection, wanted, backend, describe)

    def leaders(
        self, wanted: Callable[[Json, Json], bool], top: int, judge: Judge
    ) -> list[tuple[Json, Json, list[Leader]]]:
        """List the wanted workloads' `top` trials of each backend, and then their failures.

        Finalists come first, then fresh trials, then stale ones. Only a few kernels are judged.
        """
        with self._explained():
            return leading_trials(self._connection, wanted, top, judge)

    def devices(self, **match: Any) -> list[Json]:
        """List the devices that have the given fields."""
        where, values = rows.matching(match)
        query = f"SELECT target, name, arch, units FROM devices {where}"
        with self._explained():
            return list(map(dict, self._connection.execute(query, values)))

    def operators(self) -> list[str]:
        """Name the operators of all its workloads."""
        with self._explained():
            return [op for (op,) in self._connection.execute("SELECT DISTINCT op FROM workloads")]

    def trial_counts(self) -> list[tuple[Json, Json, int]]:
        """List every (device, workload) that has trials, with their number."""
        counts = "(SELECT device, workload, count(*) AS n FROM trials GROUP BY device, workload)"
        return self._counts(f"SELECT {KEYS}, n FROM {counts} t {JOIN_KEYS.format('t')}")

    def misses(self) -> list[tuple[Json, Json, int]]:
        """List every (device, workload) that has missed, with its calls, most first."""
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
        """List every matching (device, workload) that has records after the mark."""
        where, values = rows.matching(match)
        # The index holds the answer for a whole table, and the row ids find a small end of it.
        trials = "trials NOT INDEXED WHERE id > :trial" if since.trial else "trials"
        later = (
            f"SELECT DISTINCT device, workload FROM {trials} UNION"
            " SELECT device, workload FROM confirmations NOT INDEXED WHERE id > :confirmation"
        )
        query = f"SELECT {KEYS} FROM ({later}) t {JOIN_KEYS.format('t')} {where}"
        with self._explained():
            found = self._connection.execute(query, values | since._asdict())
            return list(map(rows.as_keys, found))

    def batch(self, device: Json, workload: Json, most: int | None = None) -> Batch:
        """Read a workload's records. With `most`, read finalists, failures and that many trials."""
        with self._explained():
            return self._batch(device, workload, most)

    def _batch(self, device: Json, workload: Json, most: int | None) -> Batch:
        key = device | workload
        where, values = rows.matching(key)
        query = (
            f"SELECT {STANDING}, c.uid AS race, c.versions AS measured_by, c.supersedes, {TRIAL}"
            f" FROM confirmations n {JOIN_KEYS.format('n')} {JOIN_STANDINGS.format('n.id')}"
            f" {where} AND NOT c.merged ORDER BY c.created_at, c.uid, rank"
        )
        races: dict[str, Confirmation] = {}
        for row in self._connection.execute(query, values):
            if row["race"] not in races:
                races[row["race"]] = rows.as_confirmation(row)
            races[row["race"]].standings.append(rows.as_standing(row))
        if most is None:
            trials = self._trials(key, "ORDER BY t.created_at, t.id")
        else:
            trials = self._trials(key, f"ORDER BY t.id LIMIT {most:d}") if most else []
            trials += self._trials(key, "AND status != 'ok' ORDER BY t.id")
        trials += (standing.trial for race in races.values() for standing in race.standings)
        return Batch(device, workload, [*{t.uid: t for t in trials}.values()], [*races.values()])

    def _trials(self, key: Json, clauses: str) -> list[Trial]:
        where, values = rows.matching(key)
        query = (
            f"SELECT {TRIAL} FROM trials t {JOIN_KEYS.format('t')}"
            f" JOIN provenances p ON p.id = t.provenance {where} {clauses}"
        )
        return [rows.as_trial(row) for row in self._connection.execute(query, values)]

    def _merge(self, batch: Batch) -> int:
        ids, added, matters = self._ids(batch.device, batch.workload), 0, False
        for trial in batch.trials:
            if not self._has("trials", trial.uid):
                self._add_trial(ids, trial)
                added, matters = added + 1, matters or merging.disqualifies(trial)
        for race in batch.confirmations:
            if not self._has("confirmations", race.uid):
                self._add_confirmation(ids, race)
                added, matters = added + 1, True
        if matters:
            self._settle(batch.device, batch.workload)
        return added

    def _settle(self, device: Json, workload: Json) -> None:
        """Make the winner what the records say."""
        ids, own = self._ids(device, workload), "device = :device AND workload = :workload"
        race = merging.deciding_race(self._batch(device, workload, 0))
        self._connection.execute(f"DELETE FROM winners WHERE {own}", ids)
        self._drop_races(f"{own} AND merged", ids)
        if race is not None:
            if not self._has("confirmations", race.uid):
                self._add_confirmation(ids | {"merged": 1}, race)
            self._connection.execute(
                "INSERT INTO winners SELECT device, workload, id FROM confirmations WHERE uid = ?",
                [race.uid],
            )

    def _drop_races(self, where: str, values: Any) -> None:
        chosen, run = f"FROM confirmations WHERE {where}", self._connection.execute
        run(f"DELETE FROM standings WHERE confirmation IN (SELECT id {chosen})", values)
        run(f"DELETE {chosen}", values)

    def _add_trial(self, ids: Json, trial: Trial) -> None:
        origin = vars(trial.provenance) | {"versions": rows.encode(trial.provenance.versions)}
        row = vars(trial) | ids | {"config": rows.encode(trial.config)}
        self._insert("trials", row | {"provenance": self._intern("provenances", origin)})

    def _add_confirmation(self, ids: Json, race: Confirmation) -> None:
        row = vars(race) | ids | {"versions": rows.encode(race.versions)}
        row["supersedes"] = None if race.supersedes is None else rows.encode(race.supersedes)
        del row["standings"]
        number = self._insert("confirmations", row)
        ranked = enumerate(race.standings)
        self._connection.executemany(
            "INSERT INTO standings VALUES (?, ?, (SELECT id FROM trials WHERE uid = ?), ?, ?)",
            [(number, at, s.trial.uid, s.latency_us, s.noise) for at, s in ranked],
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
                sqlite3.SQLITE_BUSY: "another program is holding its lock",
            }.get(code, "check its permissions, or choose another file with --db or TUNER_DB")
            kind = LockedError if code == sqlite3.SQLITE_BUSY else DatabaseError
            raise kind(f"cannot use the database {self.path} ({error}); {fix}") from error
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            raise DatabaseError(
                f"cannot use the database {self.path} ({error.strerror}: {error.filename});"
                " choose another file with --db or TUNER_DB"
            ) from error
