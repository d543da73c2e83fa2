"""How a tool's `main` is run, and how it runs other processes."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import typer

from tuner.cli import terminal


def run(main: Callable[..., None]) -> None:
    """Run a tool. Bad input gives one line and the status 2, as in `tuner` itself."""
    try:
        typer.run(main)
    except (ValueError, OSError) as error:
        terminal.note(f"error: {error}")
        sys.exit(2)


def python_output(*arguments: str, **environment: str) -> str:
    """Run a fresh interpreter, and return what it prints."""
    command, variables = [sys.executable, *arguments], os.environ | environment
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"python {' '.join(arguments)} failed: {done.stderr}")
    return done.stdout


def start_up_s(*arguments: str) -> float:
    """Return the median time of a `tuner` command, from its start to its end."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        python_output("-m", "tuner", *arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
