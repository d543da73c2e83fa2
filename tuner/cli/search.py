"""`tuner search`."""

import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli import flags, terminal
from tuner.cli.flags import Text, Texts, flag
from tuner.cluster.hosts import Host, local_hosts
from tuner.ops import Workload, get_operator
from tuner.ops.core.parsing import parse_pairs, parse_size, split_list
from tuner.reports.tables import formats, listings
from tuner.schedules import parse_backends
from tuner.schedules.device import Device, cpu_device, find_device, parse_target
from tuner.search.budget import GENERATED_TRIALS
from tuner.search.settings import Settings, parse_duration, parse_templates
from tuner.search_db import Database
from tuner.workloads.entries import Request, parse_ways
from tuner.workloads.filters import Filter
from tuner.workloads.listing import list_workloads
from tuner.workloads.missed import forget_misses, missed_workloads, served_misses
from tuner.workloads.models.presets import PRESETS, find_preset

if TYPE_CHECKING:
    from tuner.search.outcomes import Outcome

_TRIALS = f"""For each workload, earlier runs' included. Default: {GENERATED_TRIALS} of ours and
every vendor config, or fewer once nearby workloads are tuned."""
_MODELS = f"{', '.join(PRESETS)}; a config.json, its folder or a hub id; a GGUF file. Repeats."
Trials = Annotated[int | None, flag("--trials", "N", _TRIALS)]
TimeBudget = Annotated[Text, flag("--time-budget", "TIME", "For this run, such as 90s or 5m.")]
Seed = Annotated[int, flag("--seed", "N", "For the search's choices and the test data.")]
Models = Annotated[Texts, flag("--model", "NAME", _MODELS)]
Files = Annotated[Texts, flag("--workloads", "FILE", "CSV or JSON. Repeats.")]
Square = Annotated[bool, typer.Option("--square", help="M = N = K, at each of --m.")]
Ray = Annotated[Text, flag("--ray", "ADDRESS", "A Ray cluster to search on, or local.")]
Misses = Annotated[
    bool, typer.Option("--misses", help="What calls have found no kernel for, costliest first.")
]
Templates = Annotated[
    Texts, flag("--template", "LIST", "Only these, such as hopper.gemv or 'cpu.*'.")
]
Threads = Annotated[
    int | None, flag("--threads", "N", "For CPU kernels. Default: torch's number.", min=1, max=1024)
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only list the workloads.")]


def search(
    *,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    model: Models = None,
    files: Files = None,
    misses: Misses = False,
    square: Square = False,
    m: flags.Rows = None,
    layers: flags.Layers = None,
    tp: flags.Ranks = 1,
    via: flags.Via = None,
    dtype: flags.Dtypes = None,
    sparsity: flags.Sparsities = None,
    option: flags.Options = None,
    target: flags.Target = None,
    trials: Trials = None,
    time_budget: TimeBudget = None,
    backend: flags.Backends = None,
    template: Templates = None,
    threads: Threads = None,
    seed: Seed = 0,
    jobs: flags.Jobs = None,
    ray: Ray = None,
    dry_run: DryRun = False,
    path: flags.DatabasePath,
    format: flags.Format = "table",
) -> None:
    """Tune workloads and store the winners.

    With -op alone, it tunes the operator's default shapes. Run it again to resume.
    """
    started = time.monotonic()
    formats.parse_format(format)
    settings = Settings(
        trials=trials,
        time_budget_s=None if time_budget is None else parse_duration(time_budget),
        backends=parse_backends(backend, "--backend"),
        templates=parse_templates(split_list(template or (), "--template")),
        seed=seed,
        jobs=jobs,
        in_order=misses,
    )
    request = Request(
        "cpu" if target is None else parse_target(target),
        list(map(get_operator, split_list(op or (), "-op"))),
        [parse_size("m", word, word) for word in split_list(m or (), "--m")],
        split_list(dtype or (), "--dtype"),
        split_list(sparsity or (), "--sparsity"),
        parse_pairs(option or (), "option"),
        split_list(layers or (), "--layers"),
        tp,
        parse_ways(via),
    )
    sources = shape or (), square, _model_names(model or []), files or ()
    # Bad input is refused before torch is imported to look for a GPU.
    if misses and (model or files or square or m or layers or tp > 1 or via):
        raise ValueError("--misses is a list of its own; only -op, --shape and the like narrow it")
    narrowed = Filter.parse(op, shape, dtype, option, sparsities=sparsity) if misses else None
    workloads = [] if misses else list_workloads(request, *sources)
    with ExitStack() as stack:
        cluster = None
        if ray is not None and not dry_run:
            from tuner.cluster.ray_hosts import open_cluster

            cluster = stack.enter_context(open_cluster(ray))
        found = request.target if target else cluster.target if cluster else find_device().target
        if threads and found != "cpu":
            raise ValueError("--threads is for CPU kernels; add --target cpu")
        here = partial(cpu_device, threads) if threads else partial(find_device, found)
        if narrowed:
            device = None if cluster else here()
            workloads = missed_workloads(path, found, narrowed, terminal.note, device)
        elif found != request.target:
            request = replace(request, target=found, notes=[], refusals=[])
            workloads = list_workloads(request, *sources)
        for line in dict.fromkeys([*request.notes, *request.refusals]):
            terminal.note(line)
        if dry_run or not workloads:
            listing = formats.Listing(listings.WORKLOAD_FIELDS, listings.WORKLOAD_COLUMNS)
            formats.write(listing, [workload.to_json() for workload in workloads], format)
            raise typer.Exit(int(bool(request.refusals)))
        hosts = cluster.hosts(found, threads) if cluster else local_hosts(found)
        outcomes = _run(workloads, hosts, None if hosts else here(), path, settings, started)
    if misses:
        forget_misses(path, served_misses(path))

    from tuner.search.outcomes import summary

    keys = {_key(d.to_json(), o.workload.to_json()) for d, own in outcomes.items() for o in own}
    with Database(path) as database:
        rows = listings.best_rows(database, lambda *key: _key(*key) in keys)
    formats.write(listings.BEST, rows, format)
    everything = [outcome for own in outcomes.values() for outcome in own]
    lines = summary(everything, time.monotonic() - started)
    terminal.note("\n".join(lines) + f"; the database is {path}")
    if request.refusals or any(outcome.is_bad for outcome in everything):
        raise typer.Exit(1)


def _run(
    workloads: list[Workload],
    hosts: Sequence[Host],
    device: Device | None,
    path: Path,
    settings: Settings,
    started: float,
) -> "dict[Device, list[Outcome]]":
    """Search in this process if there is a `device`, or else share the work between hosts."""
    from tuner.cluster import driver
    from tuner.search import sweep

    terminal.log_to_stderr()
    with terminal.progress_bar(len(workloads)) as show:
        if device is None:
            return driver.search(workloads, hosts, path, settings, show, started)
        return {device: sweep.search(workloads, device, path, settings, show, started)}


def _key(*parts: object) -> str:
    return json.dumps(parts, sort_keys=True)


def _model_names(given: list[str]) -> list[str]:
    """A path may hold a comma, so only a list of presets is split."""
    lists = (n.split(",") if all(map(find_preset, n.split(","))) else [n] for n in given)
    return [name for names in lists for name in names]
