"""The tables that come with the package: exports, each named after its device."""

from __future__ import annotations

import itertools
import json
import os
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from tuner.search_db import exports
from tuner.search_db.merging import winner_of
from tuner.search_db.records import Batch, Json, Winner

FOLDER, SUFFIX = Path(__file__).with_name("tables"), ".jsonl.gz"


@dataclass(frozen=True)
class Entry:
    """A workload of a table. A call needs few of them, so each is read only when asked for."""

    device: Json
    workload: Json
    lines: list[tuple[str, str]]

    @cached_property
    def batch(self) -> Batch:
        return exports.read(self.lines)[0]

    @cached_property
    def winner(self) -> Winner | None:
        return winner_of(self.batch)


def file_name(text: str) -> str:
    """Stored text as one safe part of a path."""
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")[:100] or "unnamed"


def shipped(device_name: str) -> list[Entry]:
    """The workloads of the devices with this in their name.

    TUNER_TABLES names another folder of tables, or is `none`.
    """
    chosen = os.environ.get("TUNER_TABLES", "").strip()
    if chosen.lower() == "none" or not device_name:
        return []
    folder = Path(chosen).expanduser() if chosen else FOLDER
    if chosen and not folder.is_dir():
        raise ValueError(f"TUNER_TABLES is {chosen!r}; it must be a folder, or none")
    files = sorted(folder.glob(f"*{file_name(device_name)}*{SUFFIX}"))
    return [entry for path in files for entry in _table(path)]


@cache
def _table(path: Path) -> list[Entry]:
    with path.open("rb") as file:
        lines = exports.numbered_lines(str(path), file)
        groups = itertools.groupby(lines, lambda numbered: exports.keys_of(numbered[1]))
        try:
            return [Entry(**json.loads(keys + "}"), lines=list(own)) for keys, own in groups]
        except (json.JSONDecodeError, TypeError):
            raise ValueError(f"{path} is not as `tuner db export` wrote it") from None
