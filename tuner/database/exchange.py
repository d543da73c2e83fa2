"""Records out of a database and into another."""

import gzip
import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from tuner.reports.tables import formats, listings
from tuner.reports.tables.formats import Row
from tuner.search_db import Database, exports
from tuner.search_db.merging import winner_alone
from tuner.search_db.records import Batch, Json, Mark
from tuner.search_db.schema import is_sqlite
from tuner.search_db.shipped import file_name
from tuner.stored import readable

STREAM = "-"


def batches_of(database: Database, match: listings.Match) -> Iterator[Batch]:
    """Read each matching workload's records, in the order of an export."""
    return (database.batch(*key) for key in _keys(database, match))


def winners_of(database: Database, match: listings.Match) -> Iterator[Batch]:
    """Read only the records that decide each matching winner, in the order of an export."""
    batches = (database.batch(*key, most=0) for key in _keys(database, match))
    return (winner_alone(batch) for batch in batches if batch.confirmations)


def _keys(database: Database, match: listings.Match) -> list[tuple[Json, Json]]:
    keys = [key for key in database.changed(Mark()) if match(*key)]
    return sorted(keys, key=lambda key: exports.key_text(*key))


def write_lines(batches: Iterable[Batch], name: str) -> int:
    """Export to a file, compressed if its name ends in .gz, or to stdout. Count the records."""
    count = 0
    with _text_file(name) as file:
        for batch in batches:
            file.writelines(lines := exports.lines(batch))
            count += len(lines)
    return count


def write_tables(rows: Sequence[Row], folder: Path) -> list[Path]:
    """Write winners as DEVICE/DTYPE/OP.csv."""

    def place(row: Row) -> Path:
        dtype = row["options"].get("w_dtype", row["dtype"])
        parts = (file_name(str(part)) for part in (row["device"], dtype, row["op"]))
        return folder.joinpath(*parts).with_suffix(".csv")

    written = []
    for path, own in itertools.groupby(sorted(rows, key=place), place):
        with replacing(path) as file, redirect_stdout(io.TextIOWrapper(file, "utf-8")) as text:
            formats.write(listings.BEST, list(own), "csv")
            text.detach()
        written.append(path)
    return written


def read_records(names: Sequence[str]) -> list[Batch]:
    """Read exports and other databases. Every file is checked before any is used."""
    from tuner.search_db import validation

    def lines() -> Iterator[tuple[str, str]]:
        for path in (path for path in paths if path not in databases):
            if path and path.is_dir():
                raise ValueError(f"{path} is a folder; name an export, or a database's file")
            with path.open("rb") if path else sys.stdin.buffer as file:
                yield from validation.numbered_lines(str(path or "stdin"), file)

    paths = [None if name == STREAM else Path(name).expanduser() for name in names]
    databases = [path for path in paths if path and is_sqlite(path)]
    batches = validation.read(lines())
    for path in databases:
        with Database(path) as other:
            batches += map(exports.without_kernels, batches_of(other, lambda *keys: True))
    return [
        replace(batch, workload=known.to_json()) if (known := readable(batch.workload)) else batch
        for batch in batches
    ]


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of any old one only once it is whole."""
    if is_sqlite(path) or path.is_dir():
        raise ValueError(
            f"{path} is a {'folder' if path.is_dir() else 'database'}; name another file"
        )
    if path.exists() and not path.is_file():  # a pipe, or a device
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _text_file(name: str) -> Iterator[IO[str]]:
    if name == STREAM:
        yield sys.stdout
        return
    with ExitStack() as stack:
        file: Any = stack.enter_context(replacing(Path(name).expanduser()))
        # With no name or time, the same records give the same bytes.
        if name.lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))
        yield stack.enter_context(io.TextIOWrapper(file, "utf-8", newline=""))
