"""Temporary folders that are removed even when their process is killed."""

import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Its input ends when this process does. Workers die at the same time, and may write once more.
_JANITOR = 'read _; command -p rm -rf -- "$1" || { command -p sleep 1; command -p rm -rf -- "$1"; }'


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A small process of its own removes the folder if this one cannot."""
    folder = tempfile.mkdtemp(prefix="tuner-")
    with subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, "tuner-janitor", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of reach of a signal to our group
    ) as janitor:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            janitor.kill()  # a forked child may hold its input open
