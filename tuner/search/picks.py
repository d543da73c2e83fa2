"""The few configs that a workload would borrow, chosen with no trial of its own."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.plugins import load_plugins
from tuner.schedules import GENERATED, templates_of
from tuner.schedules.device import Device
from tuner.search.model.transfer import TransferData
from tuner.search.model.transfer_cache import TransferCache
from tuner.search.space import SearchSpace, Table
from tuner.stored import lending_table, with_shipped

PICKS = 3


def picks(table: Table, transfer: TransferData) -> dict[Candidate, str]:
    """The nearest winner of this architecture and the cost model's best, each with its origin.

    Each template's best comes before any second: far from its trials, the model ranks templates
    worse than it ranks one template's configs.
    """
    if not (candidates := list(table.rows)):
        return {}
    ranked = [candidates[row] for row in np.argsort(transfer.predicted(table), kind="stable")]
    firsts: dict[str, Candidate] = {}
    for candidate in ranked:
        firsts.setdefault(candidate.template.name, candidate)
    found = {}
    for (device, tuned), candidate in transfer.neighbours(table.workload):
        if device.arch == table.device.arch and candidate.template.name in firsts:
            found[candidate] = f"{tuned} on {device}"
            break
    for candidate in (*firsts.values(), *ranked[:PICKS]):
        found.setdefault(candidate, "the cost model")
    return dict([*found.items()][:PICKS])


def picks_from(database: Path, workload: Workload, device: Device) -> dict[Candidate, str]:
    load_plugins()
    space = SearchSpace(templates_of(workload.op, [GENERATED]), workload, device)
    return picks(space.table, _transfer(database, workload.op, device))


@lru_cache(8)
def _transfer(path: Path, op: str, device: Device) -> TransferData:
    card = lending_table(op, device) or ""
    with with_shipped(path, card, wanted=lambda _, workload: workload["op"] == op) as database:
        return TransferCache(database, device).load(op)
