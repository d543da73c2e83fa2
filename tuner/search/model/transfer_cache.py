"""Keep each operator's transfer data in step with the database, whoever writes to it."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tuner.candidates import Candidate
from tuner.ops import Workload, stored_workload
from tuner.schedules import templates_of
from tuner.schedules.device import Device
from tuner.schedules.identity import source_hash
from tuner.schedules.template import GeneratedTemplate
from tuner.search.model.cost_model import MOST_TRIALS
from tuner.search.model.transfer import TransferData
from tuner.search_db import Database
from tuner.search_db.faults import blames_machine
from tuner.search_db.merging import winner_of
from tuner.search_db.records import Batch, Json, Mark

_MOST_WORKLOADS = 4000


def transfer_batches(
    database: Database, keys: Sequence[tuple[Json, Json]], device: Device
) -> Iterator[Batch]:
    """Read these workloads' records, or a sample if there are too many, this device's first."""
    shuffled, own = random.Random(0).sample(keys, len(keys)), device.to_json()
    chosen = sorted(shuffled, key=lambda key: key[0] != own)[:_MOST_WORKLOADS]
    return (database.batch(*key, most=MOST_TRIALS // len(chosen)) for key in chosen)


class TransferCache:
    def __init__(self, database: Database, device: Device) -> None:
        self._database, self._device = database, device
        self._data: dict[str, TransferData] = {}
        self._marks: dict[str, Mark] = defaultdict(Mark)
        self._learnt: set[str] = set()  # trials, by their ids
        self._built: dict[str, set[Candidate]] = defaultdict(set)  # by `_variant`

    def load(self, op: str) -> TransferData:
        """Return an operator's transfer data, updated with all that is stored, stale or not."""
        transfer = self._data.setdefault(op, TransferData(self._device))
        since, self._marks[op] = self._marks[op], self._database.mark()
        keys = self._database.changed(since, op=op, target=self._device.target)
        for batch in transfer_batches(self._database, keys, self._device):
            try:
                # A stored device lacks its sizes of memory, so it borrows this one's.
                device = replace(self._device, **batch.device)
                workload = stored_workload(batch.workload)
                self._learn(transfer, device, workload, batch)
            except (ArithmeticError, TypeError, ValueError):
                continue  # another release's workload, or a table that makes no sense
        return transfer

    def built(self, workload: Workload) -> Iterator[Candidate]:
        """Yield the candidates that earlier trials have left compiled for a workload."""
        for template in templates_of(workload.op):
            if isinstance(template, GeneratedTemplate) and template.applies(workload, self._device):
                yield from self._built[self._variant(template, workload)]

    def _variant(self, template: GeneratedTemplate[Any], workload: Workload) -> str:
        return repr((template.name, template.variant(workload, self._device)))

    def _learn(
        self, transfer: TransferData, device: Device, workload: Workload, batch: Batch
    ) -> None:
        candidates = {
            trial.uid: candidate
            for trial in batch.trials
            if (candidate := Candidate.of(trial)) and candidate.template.op == workload.op
        }
        telling = (trial for trial in batch.trials if not blames_machine(trial.error))
        new = [t for t in telling if t.uid in candidates and t.uid not in self._learnt]
        self._learnt.update(trial.uid for trial in new)
        transfer.add_trials(device, workload, [(candidates[t.uid], t.latency_us) for t in new])
        if winner := winner_of(batch):
            ranking = (candidates.get(standing.trial.uid) for standing in winner.standings)
            transfer.add_winner(device, workload, list(filter(None, ranking)))
        for trial in new * (device == self._device):
            template = candidates[trial.uid].template
            source = trial.provenance.source
            if isinstance(template, GeneratedTemplate) and source == source_hash(template):
                self._built[self._variant(template, workload)].add(candidates[trial.uid])
