"""`tuner explain`, `tuner profile` and `tuner report`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.candidates import Candidate
from tuner.cli import flags, models, terminal
from tuner.ops import Workload, get_operator
from tuner.ops.core.parsing import parse_pairs, parse_size, split_list
from tuner.reports.tables import formats
from tuner.schedules.device import Device, find_device
from tuner.search.settings import Settings
from tuner.search_db import Database, database_path
from tuner.stored import named_device, with_shipped
from tuner.workloads.entries import Request
from tuner.workloads.listing import list_workloads

Source = Annotated[
    bool, typer.Option("--source", help="Print the TensorIR and the generated code.")
]
Output = Annotated[Path, flags.flag("-o --output", "FILE", "The page to write.")]
Against = Annotated[
    flags.Text, flags.flag("--against", "OTHER_DB", "List gains and regressions over its winners.")
]


def explain(
    *,
    given: flags.Workloads,
    target: flags.Target = None,
    device: flags.DeviceName = None,
    source: Source = False,
    path: flags.DatabasePath,
    format: flags.Format = "table",
) -> None:
    """Say which kernel a workload runs, and why.

    It gives the rivals, the share of the roofline and what bounds it. With --device, that is on a
    stored device, which need not be here.
    """
    from tuner.reports import explanation
    from tuner.runtime.lookup import Lookup

    format = formats.parse_format(format)
    if source and format not in ("table", "json"):
        raise ValueError("--source is for --format table or json")
    hardware = named_device(path, device, target) if device else find_device(target)
    lookup, rows = Lookup(path), []
    for workload in _workloads(hardware, given):
        row, offer = explanation.explain(lookup, workload, hardware)
        if format == "table":
            explanation.write_text(row, workload)
        texts = explanation.sources(offer, workload, hardware) if source else {}
        if format == "table":
            print(*(f"# {title}\n\n{text}\n\n" for title, text in texts.items()), sep="", end="")
        rows.append(row | {"source": texts})
    if format != "table":
        fields = (*explanation.EXPLAINED.fields, *["source"] * source)
        flat = [name for name in fields if format == "json" or name != "rivals"]
        formats.write(formats.Listing(flat, explanation.EXPLAINED.columns), rows, format)


def profile(
    *,
    given: flags.Workloads,
    target: flags.Target = None,
    path: flags.DatabasePath,
    format: flags.Format = "table",
) -> None:
    """Run a workload's kernel under Nsight Compute.

    It is the kernel that `tuner explain` names, and TUNER_BACKENDS chooses another.
    """
    from tuner.reports import nsight
    from tuner.runtime.lookup import Lookup
    from tuner.runtime.misses import search_command
    from tuner.search.session import open_session

    formats.parse_format(format)
    ncu, rows = nsight.find_ncu(), []
    if (device := find_device(target)).target != "cuda":
        raise ValueError("Nsight Compute profiles NVIDIA GPUs only; for a CPU, use `tuner explain`")
    lookup = Lookup(path)
    with open_session(path, device, Settings(jobs=1), write=False) as session:
        for workload in _workloads(device, given):
            offer = lookup.serving(workload, device)
            if not offer or not (candidate := Candidate.of(offer.standing.trial)):
                raise ValueError(
                    f"{workload} is not tuned; run `{search_command(workload, device)}`"
                )
            rows += nsight.profile(ncu, session.build(candidate, workload), workload, device)
    formats.write(nsight.PROFILED, rows, format)


def report(
    *,
    output: Output = Path("report.html"),
    against: Against = None,
    wanted: flags.Wanted,
    model: models.Chosen,
    m: flags.Rows = None,
    path: flags.DatabasePath,
) -> None:
    """Write the database as one HTML page.

    With --model, it opens with where the time goes in that model's steps, of --m tokens each.
    """
    from tuner.database.exchange import replacing
    from tuner.reports.comparison import compared
    from tuner.reports.html.page import page

    if m and not model.model:
        raise ValueError("--m is for --model; to filter by rows, give --shape m=64")
    changes, tokens = None, [parse_size("m", word, word) for word in split_list(m or (), "--m")]
    with with_shipped(path, wanted.device, wanted=model.reads(wanted)) as database:
        rows, winners = models.best_rows(database, wanted, model)
        times = [step for own in winners for step in own.steps(tokens)]
        if not (rows or times):
            raise ValueError(f"{path} has no matching winners; `{model.search}` makes some")
        if against is not None:
            with Database(flags.existing(database_path(against))) as other:
                changes = compared(rows, models.best_rows(other, wanted, model, quiet=True)[0])
            terminal.note(changes[1])
        with replacing(output.expanduser()) as file:
            file.write(page(database, wanted.matches, rows, changes, times).encode())
    terminal.note(f"{len(rows)} winners are in {output}")


def _workloads(device: Device, given: flags.WorkloadFlags) -> list[Workload]:
    ops, shapes, dtypes, sparsities, options = given
    if not ops and not shapes:
        raise ValueError("name a workload, such as -op gemm --shape 64x4096x4096")
    request = Request(
        device.target,
        list(map(get_operator, split_list(ops or ["gemm"], "-op"))),
        dtypes=split_list(dtypes or (), "--dtype"),
        sparsities=split_list(sparsities or (), "--sparsity"),
        options=parse_pairs(options or (), "option"),
    )
    return list_workloads(request, shapes or ())
