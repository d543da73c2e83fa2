"""`tuner ops` and `tuner doctor`."""

import typer

from tuner.cli import flags
from tuner.ops import OPERATORS
from tuner.ops.core.operator import defaults_of
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing
from tuner.schedules import baselines_of, templates_of

_FIELDS = ("op", "sizes", "dtypes", "options", "summary", "templates", "needs")


def ops(format: flags.Format = "table") -> None:
    """List the operators and their templates."""
    rows = [
        {
            "op": op.name,
            "sizes": list(op.size_names),
            "dtypes": list(op.dtype_names()),
            "options": defaults_of(op.options),
            "summary": op.summary,
            "templates": [t.name for t in (*templates_of(op.name), *baselines_of(op.name))],
            "needs": {t.name: "+".join(t.needs) for t in templates_of(op.name) if t.needs},
        }
        for op in OPERATORS.values()
    ]
    columns = [*(Column(name, name) for name in _FIELDS[:-2]), Column("templates", _templates)]
    formats.write(Listing(_FIELDS, columns), rows, format)


def _templates(row: formats.Row) -> str:
    """List the templates, each with the features that it needs of a device."""
    needs = row["needs"]
    return " ".join(f"{t}({needs[t]})" if t in needs else t for t in row["templates"])


def doctor(path: flags.DatabasePath, format: flags.Format = "table") -> None:
    """Check this machine, and say how to fix it.

    It exits with 1 if something is missing that this machine's default target needs.
    """
    from tuner.reports.doctor import DOCTOR, doctor_rows

    formats.parse_format(format)
    rows = doctor_rows(path)
    formats.write(DOCTOR, rows, format)
    if any(row["status"] == "missing" for row in rows):
        raise typer.Exit(1)
