"""How long Linux has kept a process's threads waiting for a core."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_WAKING_S = 1e-4  # the longest that a thread takes to start on a core that is idle


class Waits(NamedTuple):
    """Totals over a process's threads. They stay zero under a kernel that keeps no such count."""

    seconds: float
    turns: int  # times that a thread was given a core

    @classmethod
    def of(cls, process: int | str = "self") -> Waits:
        nanoseconds = turns = 0
        for path in Path(f"/proc/{process}/task").glob("*/schedstat"):
            with suppress(OSError):  # the thread has ended
                _, waited, count = map(int, path.read_bytes().split())
                nanoseconds, turns = nanoseconds + waited, turns + count
        return cls(nanoseconds / 1e9, turns)

    def lost_since(self, earlier: Waits) -> float:
        """The seconds that other work has taken from the threads."""
        return max(self.seconds - earlier.seconds - _WAKING_S * (self.turns - earlier.turns), 0)
