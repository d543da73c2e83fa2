"""`tuner bench`."""

from typing import Annotated

import typer

from tuner.cli import flags, terminal
from tuner.ops import OPERATORS, stored_workload
from tuner.ops.core.parsing import parse_pairs
from tuner.reports.tables import formats, layout
from tuner.reports.tables.listings import add_dense_times, key_fields, row_order
from tuner.schedules import GENERATED, TEMPLATES
from tuner.schedules.device import find_device
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.search.settings import Settings

Knobs = Annotated[
    flags.Texts, flags.flag("--knob", "NAME=VALUE", "Override a knob, such as early_start=false.")
]


def bench(
    *,
    given: flags.Workloads,
    target: flags.Target = None,
    knob: Knobs = None,
    path: flags.DatabasePath,
    format: flags.Format = "table",
) -> None:
    """Time the generated winners beside their rivals.

    It verifies and times this device's tuned workloads again, and stores nothing.
    """
    format = formats.parse_format(format)
    wanted = flags.as_filter(given)
    knobs = parse_pairs(knob or (), "knob")
    ours = [template for template in TEMPLATES.values() if template.backend == GENERATED]
    known = {k.name for template in ours for k in template.config_type.knobs()}
    for name in knobs.keys() - known:
        raise ValueError(f"no template has a knob {name!r}; known: {', '.join(sorted(known))}")
    device = find_device(target)

    from tuner.reports.bench import BENCH, bench_row, summary
    from tuner.search.session import open_session

    terminal.log_to_stderr()
    rows = []
    with open_session(path, device, Settings(), write=False) as session:
        winners = [
            winner
            for winner in session.database.winners(**device.to_json())
            if winner.workload["op"] in OPERATORS and wanted.matches(winner.device, winner.workload)
        ]
        if not winners:
            raise ValueError(
                f"{path} has no matching winners for {device}; run `tuner search` first"
            )
        for winner in sorted(winners, key=lambda w: row_order(key_fields(w.device, w.workload))):
            try:
                rows.append(bench_row(session, winner, knobs))
            except ToolchainError:
                raise
            except RuntimeError as error:
                terminal.note(f"{stored_workload(winner.workload)}: failed: {error}")
        add_dense_times(session.database, rows, rows)
    formats.write(BENCH, rows, format)
    for line in summary(rows):
        if format == "table":
            print("\n".join(layout.wrapped(line, layout.width())))
        else:
            terminal.note(line)
    if len(rows) < len(winners):
        raise typer.Exit(1)
