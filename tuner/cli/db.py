"""`tuner db`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import flags, terminal
from tuner.reports.tables import formats, listings
from tuner.reports.tables.filters import Filter
from tuner.reports.tables.pivot import by_sparsity
from tuner.schedules import parse_backends
from tuner.search_db import Database
from tuner.search_db.location import misses_path
from tuner.stored import with_shipped

Pivot = Annotated[
    str | None, typer.Option(metavar="sparsity", help="Each pattern's speed-up over dense.")
]
Top = Annotated[int, typer.Option(metavar="N", min=1, help="Configs of each backend.")]


def best(
    context: typer.Context,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    dtype: flags.Dtypes = None,
    sparsity: flags.Sparsities = None,
    option: flags.Options = None,
    target: flags.AnyTarget = None,
    device: flags.DeviceName = None,
    backend: flags.Backends = None,
    pivot: Pivot = None,
    db: flags.Db = None,
    format: flags.Format = "table",
) -> None:
    """List the winners, and each generated kernel beside its rival.

    --shape may give only some sizes (m=64). --backend keeps the workloads that it wins.
    """
    wanted = Filter.parse(op, shape, dtype, option, target, device, sparsity)
    backends, path = parse_backends(backend, "--backend"), flags.chosen_database(context, db)
    if pivot is not None and pivot.strip().lower() != "sparsity":
        raise ValueError(f"--pivot takes sparsity, not {pivot!r}")
    with with_shipped(path, wanted.device) as database:
        rows = listings.best_rows(database, wanted.matches)
        rows = [row for row in rows if backends is None or row["backend"] in backends]
    if pivot is None:
        _print(listings.BEST, rows, format, path, "winners; `tuner search -op gemm` makes some")
        return
    listing, rows = by_sparsity(rows)
    _print(listing, rows, format, path, "sparse winners; search with --sparsity dense,2:4")
    if any(row["dense_us"] is None for row in rows):
        terminal.note(
            "some shapes have no dense winner to compare with; search with --sparsity dense"
        )


def show(
    context: typer.Context,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    dtype: flags.Dtypes = None,
    sparsity: flags.Sparsities = None,
    option: flags.Options = None,
    target: flags.AnyTarget = None,
    device: flags.DeviceName = None,
    top: Top = 3,
    db: flags.Db = None,
    format: flags.Format = "table",
) -> None:
    """List a workload's top configs and its failures."""
    wanted = Filter.parse(op, shape, dtype, option, target, device, sparsity)
    path = flags.chosen_database(context, db)
    with with_shipped(path, wanted.device) as database:
        rows = listings.trial_rows(database, wanted.matches, top)
    _print(listings.TRIALS, rows, format, path, "trials; `tuner db best` lists what is tuned")


def misses(
    context: typer.Context,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    dtype: flags.Dtypes = None,
    sparsity: flags.Sparsities = None,
    option: flags.Options = None,
    target: flags.AnyTarget = None,
    device: flags.DeviceName = None,
    db: flags.Db = None,
    format: flags.Format = "table",
) -> None:
    """List the calls that had no tuned kernel.

    --shape may give only some sizes (m=64).
    """
    wanted = Filter.parse(op, shape, dtype, option, target, device, sparsity)
    path = misses_path(flags.chosen_database(context, db))
    with Database(path) as database:
        rows = listings.miss_rows(database, wanted.matches)
    _print(listings.MISSES, rows, format, path, "misses")


def _print(
    listing: formats.Listing, rows: list[formats.Row], format: str, path: Path, what: str
) -> None:
    formats.write(listing, rows, format)
    if not rows:
        state = "has no matching" if path.exists() else "does not exist yet, so it has no"
        terminal.note(f"{path} {state} {what}")
