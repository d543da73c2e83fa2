"""`tuner db export` and `tuner db import`."""

import itertools
import os
from pathlib import Path
from typing import Annotated

import typer

from tuner.candidates import Candidate
from tuner.cli import flags, terminal
from tuner.database import exchange
from tuner.reports.tables import listings
from tuner.reports.tables.filters import Filter
from tuner.search_db import Database
from tuner.stored import readable, with_shipped

Place = Annotated[
    str, typer.Argument(metavar="FILE", help="JSON Lines; .gz compresses; - is stdout.")
]
Files = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Exports or databases; - is stdin.")
]
Kind = Annotated[
    str | None,
    typer.Option(
        "--format", metavar="jsonl|csv", help="csv fills a folder with tables of winners."
    ),
]
Winners = Annotated[bool, typer.Option("--winners", help="Only what decides each winner.")]


def export(
    context: typer.Context,
    file: Place,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    dtype: flags.Dtypes = None,
    sparsity: flags.Sparsities = None,
    option: flags.Options = None,
    target: flags.AnyTarget = None,
    device: flags.DeviceName = None,
    winners: Winners = False,
    db: flags.Db = None,
    format: Kind = None,
) -> None:
    """Write trials and winners as text that merges."""
    wanted = Filter.parse(op, shape, dtype, option, target, device, sparsity)
    path, place = flags.chosen_database(context, db), Path(file).expanduser()
    is_folder = place.is_dir() or file.endswith(os.sep)
    kind = (format or ("csv" if is_folder else "jsonl")).strip().lower()
    if kind not in ("jsonl", "json", "csv"):
        raise ValueError(f"unknown format {format!r}; use jsonl or csv")
    if place.suffix.lower() == ".csv" or (kind == "csv" and (file == "-" or place.is_file())):
        raise ValueError(
            "CSV tables go in a folder; for one table, use `tuner db best --format csv`"
        )
    with with_shipped(path if device else flags.existing(path), wanted.device) as database:
        if kind == "csv":
            if not (rows := listings.best_rows(database, wanted.matches)):
                raise ValueError(f"{path} has no matching winners, so nothing was written")
            terminal.note(f"{len(exchange.write_tables(rows, place))} tables written in {place}")
            return
        batches = (exchange.winners_of if winners else exchange.batches_of)(
            database, wanted.matches
        )
        if (first := next(batches, None)) is None:
            raise ValueError(f"{path} has no matching records, so nothing was written")
        count = exchange.write_lines(itertools.chain([first], batches), file)
    terminal.note(f"{count} records written to {'stdout' if file == '-' else place}")


def import_(context: typer.Context, files: Files, db: flags.Db = None) -> None:
    """Merge exports into the database.

    Nothing changes unless every line is sound, and nothing is stored twice.
    """
    batches, path = exchange.read_records(files), flags.chosen_database(context, db)
    with Database(path, write=True) as database:
        added = database.merge(batches)
    total = sum(len(batch.trials) + len(batch.confirmations) for batch in batches)
    unknown = sum(
        sum(Candidate.of(t) is None for t in batch.trials)
        if readable(batch.workload)
        else len(batch.trials)
        for batch in batches
    )
    if unknown:
        terminal.note(f"{unknown} trials fit no template here; they are kept, and never run")
    terminal.note(f"{added} records added to {path}, {total - added} there already")
