"""The tables that come with the package: exports, each named after its device."""

import gzip
import itertools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

from tuner.search_db import exports
from tuner.search_db.merging import winner_of
from tuner.search_db.records import Batch, Json, Winner

FOLDER, SUFFIX = Path(__file__).with_name("tables"), ".jsonl.gz"


@dataclass(frozen=True)
class Entry:
    """Holds one workload of a table. A call needs few, so each is decoded only when asked for."""

    device: Json
    workload: Json
    read: Callable[[], list[Batch]]

    @cached_property
    def batch(self) -> Batch:
        return self.read()[0]

    @cached_property
    def winner(self) -> Winner | None:
        return winner_of(self.batch)


def file_name(text: str) -> str:
    """Turn stored text into one safe part of a path."""
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")[:100] or "unnamed"


def shipped(device_name: str) -> list[Entry]:
    """List the shipped workloads of the devices that have this text in their name."""
    files = _files(f"*{file_name(device_name)}*") if device_name else []
    return [entry for path in files for entry in _table(path)]


def shipped_devices() -> list[Json]:
    return [entry.device for path in _files("*") for entry in _table(path)[:1]]


def _files(pattern: str) -> list[Path]:
    """TUNER_TABLES names another folder of tables, or is `none`."""
    chosen = os.environ.get("TUNER_TABLES", "").strip()
    if chosen.lower() == "none":
        return []
    folder = Path(chosen).expanduser() if chosen else FOLDER
    if chosen and not folder.is_dir():
        raise ValueError(f"TUNER_TABLES is {chosen!r}; it must be a folder, or none")
    return sorted(folder.glob(pattern + SUFFIX))


@cache
def _table(path: Path) -> list[Entry]:
    read: Callable[[list[tuple[str, str]]], list[Batch]] = _decode
    if path.parent == FOLDER:
        text = gzip.decompress(path.read_bytes()).decode()
        lines = [(path.name, line) for line in text.splitlines()]
    else:
        from tuner.search_db import validation

        with path.open("rb") as file:
            lines, read = list(validation.numbered_lines(str(path), file)), validation.read
    groups = itertools.groupby(lines, lambda numbered: exports.keys_of(numbered[1]))
    try:
        return [Entry(**json.loads(k + "}"), read=partial(read, list(own))) for k, own in groups]
    except (json.JSONDecodeError, TypeError):
        raise ValueError(f"{path} is not as `tuner db export` wrote it") from None


def _decode(lines: list[tuple[str, str]]) -> list[Batch]:
    """The package's own tables need no validation, so serving does not import pydantic."""
    return exports.decode((place, json.loads(line)) for place, line in lines)
