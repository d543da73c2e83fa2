"""The text and the JSON of a user's file."""

import json
import re
from pathlib import Path
from typing import Any

from tuner.search_db.text import as_text

MOST_BYTES = 20 << 20
_NOT_SPACE = re.compile(r"[^ \t\n\r]")


def read_text(path: Path) -> str:
    if path.is_dir():
        raise ValueError(f"{path} is a folder, and not a file")
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES >> 20} MiB, the most that is read")
    text = as_text(str(path), data)
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def json_values(path: Path, text: str) -> list[Any]:
    """Parse one JSON value, or several in a row as in JSON Lines."""
    values, at = [], 0
    try:
        while start := _NOT_SPACE.search(text, at):
            value, at = json.JSONDecoder().raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    return values
