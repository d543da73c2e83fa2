"""`tuner bench`."""

import typer

from tuner.cli import flags, terminal
from tuner.ops import OPERATORS
from tuner.reports import formats
from tuner.reports.filters import Filter
from tuner.reports.listings import key_fields, row_order, stored_workload
from tuner.schedules.device import find_device
from tuner.schedules.toolchain.errors import ToolchainError
from tuner.search.settings import Settings


def bench(
    context: typer.Context,
    op: flags.Ops = None,
    shape: flags.Shapes = None,
    dtype: flags.Dtypes = None,
    option: flags.Options = None,
    target: flags.Target = None,
    db: flags.Db = None,
    format: flags.Format = "table",
) -> None:
    """Time the generated winners beside the vendor's.

    It verifies and times this device's tuned workloads again, and stores nothing.
    """
    format = formats.parse_format(format)
    wanted = Filter.parse(op, shape, dtype, option)
    device, path = find_device(target), flags.chosen_database(context, db)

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
                rows.append(bench_row(session, winner))
            except ToolchainError:
                raise
            except RuntimeError as error:
                terminal.note(f"{stored_workload(winner.workload)}: failed: {error}")
    formats.write(BENCH, rows, format)
    for line in summary(rows):
        if format == "table":
            print(line)
        else:
            terminal.note(line)
    if len(rows) < len(winners):
        raise typer.Exit(1)
