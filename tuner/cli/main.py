"""The `tuner` command: its subcommands, and how errors become exit statuses."""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import tuner
from tuner.cli import bench, db, exchange, flags, info, inspect, search, terminal, upkeep
from tuner.plugins import load_plugins
from tuner.schedules.toolchain.checks import ONLY_SERVES, needs_tuning_half
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.workers.process import YOUNG_OBJECTS

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_KEPT = "finished trials are kept, and the same command resumes"

_STYLE: dict[str, Any] = {
    "add_completion": False,
    "rich_markup_mode": None,  # Rich's help would take longer to import than all the rest
    "pretty_exceptions_enable": False,
    "context_settings": {"help_option_names": ["-h", "--help"]},
}
app = typer.Typer(**_STYLE)
db_app = typer.Typer(help="Inspect, exchange and maintain the search database.", **_STYLE)
app.add_typer(db_app, name="db")
for command in (
    search.search, bench.bench, inspect.explain, inspect.profile, inspect.report, upkeep.bundle,
    info.ops, info.doctor,
):  # fmt: skip
    app.command()(flags.expanded(command))
for subcommand in (
    db.best, db.show, db.misses, exchange.export, exchange.import_, upkeep.build, upkeep.verify,
    upkeep.prune,
):  # fmt: skip
    db_app.command(subcommand.__name__.rstrip("_"))(flags.expanded(subcommand))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tir-tuner {tuner.__version__}")
        raise typer.Exit


@app.callback()
def root(
    db: flags.Db = None,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    """Search for the fastest kernels of LLM operators, and inspect the results."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if arguments is None:  # a process of our own, where a long listing would go half on collecting
        gc.set_threshold(YOUNG_OBJECTS)
        atexit.register(gc.freeze)  # or the exit spends a third of a second collecting torch
    given = list(sys.argv[1:] if arguments is None else arguments)
    words = [word for word in given if word != "--debug"]  # accepted anywhere
    if words in ([], ["db"]):
        words.append("--help")
    try:
        load_plugins()
        status = app(words, prog_name="tuner", standalone_mode=False) or 0
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        status = INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if "--debug" in given:
            raise
        status, message = _explain(error)
        terminal.note(f"error: {' '.join(message.split())}")
    if status == INTERRUPTED:
        terminal.note(f"interrupted; {_KEPT}")
    return int(status)


def _explain(error: Exception) -> tuple[int, str]:
    if hasattr(error, "format_message"):  # a usage error, whose class Typer does not export
        return BAD_INPUT, f"{error.format_message()} (see --help)"
    if isinstance(error, ValueError | ToolchainError):
        return BAD_INPUT, str(error)
    if needs_tuning_half(error):
        return BAD_INPUT, ONLY_SERVES
    if isinstance(error, OSError):
        message = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            return FAILED, f"{message}; free some space: {_KEPT}"
        return BAD_INPUT, message
    return FAILED, f"{type(error).__name__}: {error} (--debug shows the traceback)"
