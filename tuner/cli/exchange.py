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
from tuner.search_db import Database
from tuner.stored import readable, with_shipped

Place = Annotated[
    str, typer.Argument(metavar="FILE", help="JSON Lines; .gz compresses; - is stdout.")
]
Files = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Exports or databases; - is stdin.")
]
Kind = Annotated[
    flags.Text, flags.flag("--format", "jsonl|csv", "csv fills a folder with tables of winners.")
]
Winners = Annotated[bool, typer.Option("--winners", help="Only what decides each winner.")]


def export(
    *,
    file: Place,
    wanted: flags.Wanted,
    winners: Winners = False,
    path: flags.DatabasePath,
    format: Kind = None,
) -> None:
    """Write trials and winners as text that merges."""
    place = Path(file).expanduser()
    is_folder = place.is_dir() or file.endswith(os.sep)
    kind = (format or ("csv" if is_folder else "jsonl")).strip().lower()
    if kind not in ("jsonl", "json", "csv"):
        raise ValueError(f"unknown format {format!r}; use jsonl or csv")
    if place.suffix.lower() == ".csv" or (kind == "csv" and (file == "-" or place.is_file())):
        raise ValueError(
            "CSV tables go in a folder; for one table, use `tuner db best --format csv`"
        )
    source = path if wanted.device else flags.existing(path)
    with with_shipped(source, wanted.device, wanted=wanted.with_dense.matches) as database:
        if kind == "csv":
            if not (rows := listings.best_rows(database, wanted.matches)):
                raise ValueError(f"{path} has no matching winners, so nothing was written")
            terminal.note(f"{len(exchange.write_tables(rows, place))} tables written in {place}")
            return
        read = exchange.winners_of if winners else exchange.batches_of
        batches = read(database, wanted.matches)
        if (first := next(batches, None)) is None:
            raise ValueError(f"{path} has no matching records, so nothing was written")
        count = exchange.write_lines(itertools.chain([first], batches), file)
    terminal.note(f"{count} records written to {'stdout' if file == '-' else place}")


def import_(files: Files, path: flags.DatabasePath) -> None:
    """Merge exports into the database.

    Nothing changes unless every line is sound, and nothing is stored twice.
    """
    batches = exchange.read_records(files)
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
        terminal.note(
            f"{unknown} trials fit no template here; they are kept, but do not run without one"
        )
    terminal.note(f"{added} records added to {path}, {total - added} there already")
