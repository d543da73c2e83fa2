"""What goes to stderr: log lines and the progress bar."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.search.outcomes import Progress

_PIPED_EVERY_S = 10
_TELLING = 8  # workloads, or a quarter of all, before their pace says anything


def note(text: str) -> None:
    print(text, file=sys.stderr)


def log_to_stderr() -> None:
    """Log plain lines to whatever `sys.stderr` then is, so that they clear the progress bar."""
    from loguru import logger

    logger.remove()
    logger.add(lambda line: note(line.rstrip()), level="INFO", format="{message}")


class Forecast:
    """Estimates the time left from the later half of the run: its start waits for compilers."""

    def __init__(self, total: int) -> None:
        self._total, self._marks = total, deque([(0.0, 0.0)])

    def seconds_left(self, progress: Progress, elapsed_s: float) -> float | None:
        marks, least = self._marks, min(self._total / 4, _TELLING)
        marks.append((elapsed_s, progress.worked))
        while marks[1][0] < elapsed_s / 2 and progress.worked - marks[1][1] >= least:
            marks.popleft()
        estimates = [] if progress.seconds_left is None else [progress.seconds_left]
        since_s, before = marks[0]
        if (worked := progress.worked - before) >= least:
            estimates.append((elapsed_s - since_s) / worked * (self._total - progress.done))
        return min(estimates, default=None)


def describe(progress: Progress, seconds_left: float | None) -> str:
    """Describe the best time so far against its rival, and the time left."""
    parts = [*filter(None, [str(progress.comparison)])]
    if seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(seconds_left))} left")
    return ", ".join(parts)


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[Progress], None]]:
    """Show a live bar in a terminal, or else log the same words every few seconds."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(None),
        bars.TextColumn("{task.fields[state]}"),
    )
    started = logged = time.monotonic()
    forecast = Forecast(total)
    # Drawn only between trials: a thread that redraws would disturb a CPU kernel's timing.
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("starting", total=total, state="")

        def show(progress: Progress) -> None:
            nonlocal logged
            now = time.monotonic()
            left = forecast.seconds_left(progress, now - started)
            name, state = str(progress.workload), describe(progress, left)
            bar.update(task, completed=progress.done, description=name, state=state, refresh=True)
            if not console.is_terminal and state and now - logged > _PIPED_EVERY_S:
                logged = now
                note(f"[{progress.done / total:.0%}] {name}: {state}")

        yield show
