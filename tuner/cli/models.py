"""`--model` for the commands that read a database."""

import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NamedTuple

from tuner.cli import flags, terminal
from tuner.ops import get_operator, operators_of
from tuner.ops.core.parsing import split_list
from tuner.ops.formulas.base import FormulaOperator
from tuner.reports.tables import listings
from tuner.reports.tables.formats import Row
from tuner.schedules.device import Device
from tuner.search_db import Database
from tuner.search_db.records import Mark
from tuner.workloads.entries import Request, needs_conversion, parse_ways
from tuner.workloads.filters import Filter
from tuner.workloads.listing import check_model_flags, model_entries

if TYPE_CHECKING:
    from tuner.reports.models import ModelWinners

Name = Annotated[flags.Text, flags.flag("--model", "NAME", "Only what this model calls.")]


class ModelFlags(NamedTuple):
    model: Name = None
    layers: flags.Layers = None
    tp: flags.Ranks = 1
    via: flags.Via = None

    @property
    def search(self) -> str:
        """A command that would tune what is asked for."""
        return f"tuner search {f'--model {shlex.quote(self.model)}' if self.model else '-op gemm'}"

    def reads(self, wanted: Filter) -> listings.Match:
        """What `best_rows` looks at. For a model, that is all of a device's winners."""
        return (wanted.with_dense if self.model is None else Filter()).matches


Chosen = Annotated[ModelFlags, ModelFlags]


def best_rows(
    database: Database, wanted: Filter, given: ModelFlags, quiet: bool = False
) -> "tuple[list[Row], list[ModelWinners]]":
    """List the matching winners. For a model, also set it beside those of each device."""
    names = [] if given.model is None else [given.model]
    check_model_flags(names, given.layers, given.tp, given.via)
    if given.model is None:
        return listings.best_rows(database, wanted.matches), []
    from tuner.reports.models import ModelWinners

    on_devices = Filter(target=wanted.target, device=wanted.device).matches
    every, fused = listings.best_rows(database, on_devices), operators_of(FormulaOperator)
    is_compiled = {row["op"] for row in every} & {op.name for op in fused}  # tracing is slow
    is_converted = needs_conversion(wanted.dtypes, wanted.sparsities)  # traced only on request
    request = Request(
        wanted.target or "cpu",
        list(map(get_operator, sorted(wanted.ops))),
        dtypes=sorted(wanted.dtypes),
        sparsities=sorted(wanted.sparsities),
        options={name: str(v) for own in wanted.options.values() for name, v in own.items()},
        layers=split_list(given.layers or (), "--layers"),
        tp=given.tp,
        via=parse_ways(given.via) or (() if is_compiled and not is_converted else ("patch",)),
    )
    devices = {Device(**key[0]) for key in database.changed(Mark()) if on_devices(*key)}
    if not devices:  # a mistyped model must still be refused
        list(model_entries(request, given.model))
    winners = [ModelWinners(request, given.model, d, every) for d in sorted(devices, key=str)]
    for line in dict.fromkeys([*request.notes, *(own.coverage() for own in winners)] * (not quiet)):
        terminal.note(line)
    places = {str(device): device.to_json() for device in devices}
    rows = (row for own in winners for row in own.rows())
    # The types say what the model's weights are, and its other calls keep their own.
    matches = replace(wanted, dtypes=frozenset(), sparsities=frozenset()).matches
    kept = (row for row in rows if matches(places[row["device"]], row))
    return sorted(kept, key=listings.row_order), winners
