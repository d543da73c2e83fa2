"""A bundle: a folder with a database of winners, their kernels, and a file that says so."""

import json
import os
from pathlib import Path

from tuner.search_db.location import FILE_NAME
from tuner.search_db.records import Json
from tuner.search_db.schema import DatabaseError

FORMAT, MANIFEST = 2, "bundle.json"


def bundle_format(database: Path) -> object:
    """Return the format in the manifest, or None if the database is not in a bundle."""
    try:
        version = json.loads(database.with_name(MANIFEST).read_bytes())["tir-tuner bundle"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return version if database.name == FILE_NAME else None


def check_format(database: Path) -> None:
    """Raise if the database is in a bundle that this release cannot read."""
    if (version := bundle_format(database)) not in (None, *range(1, FORMAT + 1)):
        raise DatabaseError(
            f"{database.parent} is a bundle of format {version}, and this release reads up to"
            f" {FORMAT}; upgrade tir-tuner"
        )


def check_folder(folder: Path) -> None:
    """Raise if a bundle there would overwrite anything else."""
    database = folder / FILE_NAME
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; a bundle is a folder")
    check_format(database)
    for path in (database, folder / MANIFEST):
        if path.exists() and bundle_format(database) is None:
            raise ValueError(f"{path} is there already, and is no bundle's; choose another folder")


def declarations(database: Path) -> Json:
    """The declared operators of a bundle, by name. Format 1 has none."""
    check_format(database)
    if bundle_format(database) is None:
        return {}
    return dict(json.loads(database.with_name(MANIFEST).read_bytes()).get("operators", {}))


def begin(folder: Path, versions: Json, operators: Json) -> Path:
    """Make a folder a bundle, and return its database's path. A server may be reading it."""
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    operators = {**declarations(folder / FILE_NAME), **operators}
    manifest = {"tir-tuner bundle": FORMAT, "versions": versions, "operators": operators}
    partial = folder / f"{MANIFEST}.{os.getpid()}.partial"
    partial.write_text(json.dumps(manifest) + "\n")
    partial.replace(folder / MANIFEST)
    return folder / FILE_NAME
