"""`tuner db`."""

from pathlib import Path
from typing import Annotated

from tuner.cli import flags, models, terminal
from tuner.reports.tables import formats, listings
from tuner.reports.tables.pivot import by_sparsity
from tuner.schedules import parse_backends
from tuner.search_db import Database
from tuner.search_db.location import misses_path
from tuner.stored import is_named, known_devices, with_shipped
from tuner.workloads.filters import Filter

Pivot = Annotated[
    flags.Text, flags.flag("--pivot", "sparsity", "Each pattern's speed-up over dense.")
]
Top = Annotated[int, flags.flag("--top", "N", "Configs of each backend.", min=1)]


def best(
    *,
    wanted: flags.Wanted,
    model: models.Chosen,
    backend: flags.Backends = None,
    pivot: Pivot = None,
    path: flags.DatabasePath,
    format: flags.Format = "table",
) -> None:
    """List the winners, and each generated kernel beside its rival.

    --shape may give only some sizes (m=64). --backend keeps the workloads that it wins.
    """
    backends = parse_backends(backend, "--backend")
    if pivot is not None and pivot.strip().lower() != "sparsity":
        raise ValueError(f"--pivot takes sparsity, not {pivot!r}")
    with with_shipped(path, wanted.device, wanted=model.reads(wanted)) as database:
        rows, _ = models.best_rows(database, wanted, model)
        rows = [row for row in rows if backends is None or row["backend"] in backends]
    if pivot is None:
        listing = listings.MODEL_BEST if model.model else listings.BEST
        _print(listing, rows, format, path, wanted, f"winners; `{model.search}` makes some")
        return
    listing, rows = by_sparsity(rows)
    _print(listing, rows, format, path, wanted, "sparse winners; search with --sparsity dense,2:4")
    if any(row["dense_us"] is None for row in rows):
        terminal.note(
            "some shapes have no dense winner to compare with; search with --sparsity dense"
        )


def show(
    *, wanted: flags.Wanted, top: Top = 3, path: flags.DatabasePath, format: flags.Format = "table"
) -> None:
    """List a workload's top configs and its failures."""
    with with_shipped(path, wanted.device, wanted=wanted.matches) as database:
        rows = listings.trial_rows(database, wanted.matches, top)
    _print(
        listings.TRIALS, rows, format, path, wanted, "trials; `tuner db best` lists what is tuned"
    )


def misses(wanted: flags.Wanted, path: flags.DatabasePath, format: flags.Format = "table") -> None:
    """List the calls that had no tuned kernel.

    --shape may give only some sizes (m=64).
    """
    path = misses_path(path)
    with Database(path) as database:
        rows = listings.miss_rows(database, wanted.matches)
    _print(listings.MISSES, rows, format, path, wanted, "misses")


def _print(
    listing: formats.Listing,
    rows: list[formats.Row],
    format: str,
    path: Path,
    wanted: Filter,
    what: str,
) -> None:
    formats.write(listing, rows, format)
    if not rows:
        state = "has no matching" if path.exists() else "does not exist yet, so it has no"
        terminal.note(f"{path} {state} {what}")
        devices = known_devices(path) if wanted.device else set()
        if devices and not any(is_named(own.to_json(), wanted.device) for own in devices):
            names = "; ".join(sorted(map(str, devices)))
            terminal.note(f"no device has {wanted.device!r} in its name; there are: {names}")
