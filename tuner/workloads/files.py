"""The text and the JSON of a user's file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

MOST_BYTES = 20 << 20


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a mark. Other encodings differ only in text we ignore."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder, and not a file")
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES >> 20} MiB, the most that is read")
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text; save a spreadsheet as CSV")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def json_values(path: Path, text: str) -> list[Any]:
    """One, or several in a row as in JSON Lines."""
    values, at, skip = [], 0, json.decoder.WHITESPACE.match  # type: ignore[attr-defined]
    try:
        while (at := skip(text, at).end()) < len(text):
            value, at = json.JSONDecoder().raw_decode(text, at)
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    return values
