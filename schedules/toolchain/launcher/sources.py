"""How the launcher is built. setup.py runs this file too, so it imports nothing of ours."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = sorted(FOLDER.glob("*.c"))
FLAGS = ("-O2", "-fvisibility=hidden", "-pthread")


def build_name() -> str:
    """It follows the source, so that a build of other source is never loaded."""
    source = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("*.[ch]")))
    return f"launcher_{hashlib.sha256(source).hexdigest()[:16]}"
