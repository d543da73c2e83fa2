"""`tuner db build`, `tuner db verify`, `tuner db prune` and `tuner bundle`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import flags, terminal
from tuner.database import pruning
from tuner.database.exchange import winners_of
from tuner.freshness import is_known_stale, recheck
from tuner.ops import OPERATORS
from tuner.reports.tables import formats
from tuner.reports.tables.listings import key_fields, row_order
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import MachineError, ToolchainError
from tuner.search.settings import Settings
from tuner.search_db import Database, KernelStore, database_path
from tuner.search_db.bundles import check_folder, declarations
from tuner.search_db.merging import winner_of
from tuner.search_db.records import Batch
from tuner.stored import local_device, local_gpus, readable, with_shipped
from tuner.workloads.filters import Filter

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A new folder, or a bundle to add to.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count what would go.")]


def build(
    *,
    given: flags.Workloads,
    target: flags.AnyTarget = None,
    jobs: flags.Jobs = None,
    path: flags.DatabasePath,
) -> None:
    """Compile the winners that have no kernel yet.

    Those are the imported and the shipped ones. A call would otherwise compile its own.
    """
    wanted = flags.as_filter(given, target)
    if not _built(_winners(path, wanted), path, jobs):
        raise typer.Exit(1)


def bundle(
    *, folder: Folder, wanted: flags.Wanted, jobs: flags.Jobs = None, path: flags.DatabasePath
) -> None:
    """Write winners and kernels for a server.

    With TUNER_DB=DIR it needs no compiler, and no disk that it can write.
    """
    from tuner.database.bundling import write_bundle

    folder = folder.expanduser()
    check_folder(folder)
    batches = _winners(path, wanted)
    with KernelStore(path).in_use():
        is_whole = _built(batches, path, jobs)
        kernels = write_bundle(batches, path, folder)
    recheck((batch.device, batch.workload, trial) for batch in batches for trial in batch.trials)
    if stale := sum(any(map(is_known_stale, b.trials)) for b in batches):
        terminal.note(f"{stale} winners are stale; `tuner db verify` would check and renew them")
    known = {*OPERATORS, *declarations(database_path(folder))}
    if unloaded := sorted({batch.workload["op"] for batch in batches} - known):
        terminal.note(
            f"the bundle lacks the declaration of {', '.join(unloaded)}, which a server without"
            " TVM needs; bundle again with its module in TUNER_PLUGINS"
        )
    terminal.note(
        f"{len(batches)} winners and {kernels} kernels are in {folder};"
        f" serve them with TUNER_DB={folder.absolute()}"
    )
    if not is_whole:
        raise typer.Exit(1)


def verify(
    *,
    given: flags.Workloads,
    target: flags.AnyTarget = None,
    jobs: flags.Jobs = None,
    path: flags.DatabasePath,
    format: flags.Format = "table",
) -> None:
    """Check and time the winners again.

    It renews stale ones, and exits with 1 on a wrong result or a regression beyond noise.
    """
    from tuner.database.verifying import BAD, VERIFIED, verify_winner
    from tuner.search.session import open_session

    formats.parse_format(format)
    wanted = flags.as_filter(given, target)
    path, rows, failures = flags.existing(path), [], 0
    with Database(path) as database:
        winners = [w for w in database.winners() if wanted.matches(w.device, w.workload)]
    winners.sort(key=lambda w: (repr(w.device), row_order(key_fields(w.device, w.workload))))
    terminal.log_to_stderr()
    for stored, own in itertools.groupby(winners, lambda winner: winner.device):
        if (local := local_device(stored)) is None:
            terminal.note(f"{Device(**stored)} is not here, so its winners are left out")
            continue
        with open_session(path, local[0], Settings(jobs=jobs, gpu_index=local[1]), True) as session:
            for workload in filter(None, (readable(winner.workload) for winner in own)):
                try:
                    rows.append(verify_winner(session, path, workload))
                    terminal.note(f"{workload}: {rows[-1]['status']}")
                except ToolchainError:
                    raise
                except RuntimeError as error:
                    verdict = "not checked" if isinstance(error, MachineError) else "failed"
                    terminal.note(f"{workload}: {verdict}: {error}")
                    failures += 1
    if not rows and not failures:
        raise ValueError(f"{path} has no matching winners for this machine")
    formats.write(VERIFIED, rows, format)
    if failures or any(row["status"] in BAD for row in rows):
        raise typer.Exit(1)


def prune(
    *, dry_run: DryRun = False, path: flags.DatabasePath, format: flags.Format = "table"
) -> None:
    """Remove stale trials and unused kernels.

    Every winner keeps serving, and every search resumes as before.
    """
    formats.parse_format(format)
    path = flags.existing(path)
    formats.write(pruning.PRUNED, pruning.prune(path, dry_run, terminal.note), format)


def _winners(path: Path, wanted: Filter) -> list[Batch]:
    """Read the matching winners, including those that are shipped for this machine's GPUs."""
    with with_shipped(path, *(gpu.name for gpu in local_gpus()), wanted=wanted.matches) as database:
        batches = list(winners_of(database, wanted.matches))
    if not batches:
        raise ValueError(f"{path} has no matching winners; run `tuner search` or `tuner db import`")
    return batches


def _built(batches: list[Batch], path: Path, jobs: int | None) -> bool:
    from tuner.database.building import build_winners

    terminal.log_to_stderr()
    builds = build_winners([*filter(None, map(winner_of, batches))], path, Settings(jobs=jobs).jobs)
    terminal.note("\n".join(builds.notes()))
    return not builds.failed
