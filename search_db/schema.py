"""The file format, its migrations, and how a file is opened."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

APPLICATION_ID = 0x54495254  # "TIRT"
_SQLITE_MAGIC = b"SQLite format 3\0"
LOCK_WAIT_S = 300
_OLDEST = 2  # the first version that was released; it stores winners and misses as they are now

# Each step brings a file to its version; the first starts from an empty file. A later change of
# the schema is a new step.
MIGRATIONS: dict[int, tuple[str, ...]] = {
    2: (
        """CREATE TABLE devices (
            id INTEGER PRIMARY KEY,
            target TEXT NOT NULL, name TEXT NOT NULL, arch TEXT NOT NULL, units INTEGER NOT NULL,
            UNIQUE (target, name, arch, units))""",
        """CREATE TABLE workloads (
            id INTEGER PRIMARY KEY,
            op TEXT NOT NULL, dtype TEXT NOT NULL, sparsity TEXT NOT NULL,
            options TEXT NOT NULL, shape TEXT NOT NULL,
            UNIQUE (op, dtype, sparsity, options, shape))""",
        """CREATE TABLE provenances (
            id INTEGER PRIMARY KEY,
            source TEXT NOT NULL, convention INTEGER NOT NULL, versions TEXT NOT NULL,
            UNIQUE (source, convention, versions))""",
        """CREATE TABLE trials (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            device INTEGER NOT NULL REFERENCES devices,
            workload INTEGER NOT NULL REFERENCES workloads,
            provenance INTEGER NOT NULL REFERENCES provenances,
            backend TEXT NOT NULL, template TEXT NOT NULL, config TEXT NOT NULL,
            status TEXT NOT NULL, latency_us REAL, error TEXT, scratch_bytes INTEGER, kernel TEXT,
            created_at TEXT NOT NULL,
            CHECK ((status = 'ok') = (latency_us IS NOT NULL)))""",
        "CREATE INDEX trials_by_workload ON trials (device, workload)",
        """CREATE TABLE confirmations (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            device INTEGER NOT NULL REFERENCES devices,
            workload INTEGER NOT NULL REFERENCES workloads,
            versions TEXT NOT NULL,
            created_at TEXT NOT NULL, settled INTEGER NOT NULL DEFAULT 0)""",
        "CREATE INDEX confirmations_by_workload ON confirmations (device, workload)",
        """CREATE TABLE standings (
            confirmation INTEGER NOT NULL REFERENCES confirmations,
            rank INTEGER NOT NULL,
            trial INTEGER NOT NULL REFERENCES trials,
            latency_us REAL NOT NULL, noise REAL NOT NULL,
            PRIMARY KEY (confirmation, rank)) WITHOUT ROWID""",
        """CREATE TABLE winners (
            device INTEGER NOT NULL REFERENCES devices,
            workload INTEGER NOT NULL REFERENCES workloads,
            confirmation INTEGER NOT NULL REFERENCES confirmations,
            PRIMARY KEY (device, workload)) WITHOUT ROWID""",
        """CREATE TABLE misses (
            device INTEGER NOT NULL REFERENCES devices,
            workload INTEGER NOT NULL REFERENCES workloads,
            calls INTEGER NOT NULL, last_at TEXT NOT NULL,
            PRIMARY KEY (device, workload)) WITHOUT ROWID""",
    ),
    3: (
        "ALTER TABLE confirmations ADD COLUMN supersedes TEXT",
        # No race: the standings of several, kept only while they are the winner's.
        "ALTER TABLE confirmations ADD COLUMN merged INTEGER NOT NULL DEFAULT 0",
        "DROP TRIGGER IF EXISTS keep_winner",  # release 0.1 chose winners with it
        "CREATE INDEX winners_by_confirmation ON winners (confirmation)",  # for deleting a race
    ),
}


class DatabaseError(ValueError):
    """A database cannot be used. The message names the file, which is left as it was."""


class LockedError(DatabaseError):
    """Another program has held a database's lock for longer than we would wait."""


def connect(path: Path, write: bool, wait_s: float, serving: bool) -> sqlite3.Connection:
    """Open a database at the current version.

    A reader never changes the file's contents: a missing file reads as empty, and an older one is
    migrated in memory. The journal stays in rollback mode, since WAL works neither on a read-only
    mount nor over NFS. A `serving` process needs only winners and misses, and so neither copies nor
    migrates a file that has those as they are now.
    """
    if write:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.exists():
        return _migrated(_open(":memory:"), path)
    if path.exists() and not path.is_file():
        raise DatabaseError(f"{path} is not a regular file; choose another with --db or TUNER_DB")
    # `rw` falls back to reading on a read-only mount, and can undo a killed writer's transaction.
    connection = _open(f"{path.absolute().as_uri()}?mode={'rwc' if write else 'rw'}", wait_s)
    try:
        if _version(connection, path) >= (_OLDEST if serving else max(MIGRATIONS)):
            return connection
        if write:
            return _migrated(connection, path)
        return _migrated(in_memory(connection), path)
    except BaseException:
        connection.close()
        raise


def in_memory(connection: sqlite3.Connection) -> sqlite3.Connection:
    """Copy a database into memory, and close the original connection."""
    copy = _open(":memory:")
    connection.backup(copy)
    connection.close()
    return copy


def is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Take the write lock at once: upgrading a read lock later would fail instead of waiting."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def _open(uri: str, wait_s: float = 0) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, timeout=wait_s, isolation_level=None, uri=True)
    connection.row_factory = sqlite3.Row
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
    owner, version, objects = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes a file of one byte for an empty database, and would overwrite it.
    too_short = path.exists() and 0 < path.stat().st_size < len(_SQLITE_MAGIC)
    if too_short or (owner != APPLICATION_ID and (owner or version or objects)):
        raise not_a_database(path)
    if version > max(MIGRATIONS):
        raise DatabaseError(
            f"{path} has schema version {version}, newer than this release's {max(MIGRATIONS)};"
            " upgrade tir-tuner, or choose another file with --db or TUNER_DB"
        )
    if 0 < version < _OLDEST:
        raise DatabaseError(
            f"{path} has schema version {version}, which no release reads;"
            " move it aside, or choose another file with --db or TUNER_DB"
        )
    return int(version)


def not_a_database(path: Path) -> DatabaseError:
    return DatabaseError(
        f"{path} is not a tir-tuner database; choose another file with --db or TUNER_DB"
    )


def _migrated(connection: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    with transaction(connection):
        # Read again under the lock: another process may have migrated the file meanwhile.
        for version in range(max(_version(connection, path) + 1, _OLDEST), max(MIGRATIONS) + 1):
            for statement in MIGRATIONS[version]:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {max(MIGRATIONS)}")
    return connection
