"""`tuner db`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import flags, terminal
from tuner.reports import formats, listings
from tuner.reports.filters import Filter
from tuner.schedules import parse_backends
from tuner.search_db import Database
from tuner.search_db.location import misses_path

Target = Annotated[str | None, typer.Option(metavar="cuda|cpu", help="Default: both.")]
DeviceName = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Part of a name, such as h100.")
]
Top = Annotated[int, typer.Option(metavar="N", min=1, help="Configs of each backend.")]


def best(
    context: typer.Context,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    dtype: flags.Dtypes = None,
    option: flags.Options = None,
    target: Target = None,
    device: DeviceName = None,
    backend: flags.Backends = None,
    db: flags.Db = None,
    format: flags.Format = "table",
) -> None:
    """List the winners, generated beside vendor.

    --shape may give only some sizes (m=64). --backend keeps the workloads that it wins.
    """
    wanted = Filter.parse(op, shape, dtype, option, target, device)
    backends, path = parse_backends(backend, "--backend"), flags.chosen_database(context, db)
    with Database(path) as database:
        rows = listings.best_rows(database, wanted.matches)
    rows = [row for row in rows if backends is None or row["backend"] in backends]
    _print(listings.BEST, rows, format, path, "winners; `tuner search -op gemm` makes some")


def show(
    context: typer.Context,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    dtype: flags.Dtypes = None,
    option: flags.Options = None,
    target: Target = None,
    device: DeviceName = None,
    top: Top = 3,
    db: flags.Db = None,
    format: flags.Format = "table",
) -> None:
    """List a workload's top configs and its failures."""
    wanted = Filter.parse(op, shape, dtype, option, target, device)
    path = flags.chosen_database(context, db)
    with Database(path) as database:
        rows = listings.trial_rows(database, wanted.matches, top)
    _print(listings.TRIALS, rows, format, path, "trials; `tuner db best` lists what is tuned")


def misses(context: typer.Context, db: flags.Db = None, format: flags.Format = "table") -> None:
    """List the calls that had no tuned kernel."""
    path = misses_path(flags.chosen_database(context, db))
    with Database(path) as database:
        _print(listings.MISSES, listings.miss_rows(database), format, path, "misses")


def _print(
    listing: formats.Listing, rows: list[formats.Row], format: str, path: Path, what: str
) -> None:
    formats.write(listing, rows, format)
    if not rows:
        state = "has no matching" if path.exists() else "does not exist yet, so it has no"
        terminal.note(f"{path} {state} {what}")
