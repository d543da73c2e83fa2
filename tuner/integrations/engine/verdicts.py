"""The times of earlier races, kept so that every rank and every restart makes the same choices."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from loguru import logger
from platformdirs import user_cache_path

# By size, then for each of its cases, the microseconds of each side. Ours has none if it is wrong.
Times = dict[str, list[dict[str, float]]]


class Verdicts:
    """They lie beside the database or, if that cannot be written, in the user's cache."""

    def __init__(self, database: Path, setting: object) -> None:
        """`setting` is all else that times depend on, such as the card and the engine's version."""
        self._folders = database.with_name(f"{database.name}.races"), user_cache_path("tir-tuner")
        self._setting = setting
        self.raced = 0

    def times(self, contenders: object, race: Callable[[], Times]) -> Times:
        """If several processes race at once, all take the times of the first to finish."""
        name = hashlib.sha256(repr((self._setting, contenders)).encode()).hexdigest()[:32]
        paths = [folder / f"race-{name}.json" for folder in self._folders]
        if (known := _read(paths)) is not None:
            return known
        times, self.raced = race(), self.raced + 1
        if not any(_publish(path, times) for path in paths):
            logger.warning("{} cannot be written, so the next start will race again", paths[0])
        return _read(paths) or times


def _read(paths: list[Path]) -> Times | None:
    for path in paths:
        try:
            return {
                size: [{way: float(us) for way, us in case.items()} for case in cases]
                for size, cases in json.loads(path.read_bytes()).items()
            }
        except OSError:
            continue
        except (AttributeError, TypeError, ValueError):
            logger.warning("{} is damaged, so its race is run again", path)
            with suppress(OSError):
                path.unlink()
    return None


def _publish(path: Path, times: Times) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            json.dump(times, file)
            file.flush()
            os.chmod(file.name, 0o644)
            os.link(file.name, path)
    except OSError:
        return False
    return True
