"""Where the database is."""

import os
from pathlib import Path

FILE_NAME = "tuner.db"


def database_path(given: str | os.PathLike[str] | None = None) -> Path:
    """Use `given`, else TUNER_DB, else the user's data folder. A folder means its tuner.db."""
    text = os.fspath(given or os.environ.get("TUNER_DB", ""))
    if not text:
        from platformdirs import user_data_path

        return user_data_path("tir-tuner") / FILE_NAME
    path = Path(os.path.realpath(os.path.expanduser(text)))
    return path / FILE_NAME if text.endswith(os.sep) or os.path.isdir(path) else path


def misses_path(database: Path) -> Path:
    """Return the database that counts misses: TUNER_MISSES, else the one that serves."""
    return database_path(os.environ.get("TUNER_MISSES") or database)
