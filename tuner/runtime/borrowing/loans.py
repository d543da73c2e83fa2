"""Borrowed configs that have been checked on this machine.

They are kept in the user's cache, and never in a database, which holds only measurements.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

import tuner
from tuner.candidates import Candidate
from tuner.ops import Workload
from tuner.ops.core.workload import format_shape
from tuner.runtime.lookup import nearest
from tuner.schedules import TEMPLATES
from tuner.schedules.device import Device
from tuner.schedules.versions import package_version
from tuner.search_db import KernelStore
from tuner.search_db.records import Json

_DAMAGE = OSError, LookupError, TypeError, ValueError  # a damaged loan counts as absent


@dataclass(frozen=True)
class Loan:
    checked: Workload
    candidate: Candidate | None = None  # None if no config passed the check
    library: Path | None = None
    origin: str = ""
    beats_torch: bool = False


class Loans:
    """The loans for one database's misses on one device."""

    def __init__(self, database: Path, device: Device) -> None:
        self.database, self.device = database, device
        self._root = user_cache_path("tir-tuner") / "borrowed"
        self.store = KernelStore(self._root / "built")

    def find(self, workload: Workload) -> Loan | None:
        """The nearest one that takes these sizes. It reaches as far as a winner does."""
        saved = dict(self._saved(workload))
        for checked in nearest(workload, [own.shape for own in saved]):
            loan = self._loan(checked, saved[checked])
            if loan and (
                not loan.candidate or loan.candidate.serves(workload, checked, self.device)
            ):
                return loan
        return None

    def check_writable(self, workload: Workload) -> None:
        folder = self._folder(workload)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise OSError(f"{self._root} cannot be written; XDG_CACHE_HOME chooses another place")
        self.store.check_writable()

    def add(self, loan: Loan) -> None:
        candidate, folder = loan.candidate, self._folder(loan.checked)
        content = {
            "shape": loan.checked.shape,
            "template": candidate and candidate.template.name,
            "config": candidate and candidate.config.to_json(),
            "origin": loan.origin,
            "beats_torch": loan.beats_torch,
        }
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{uuid.uuid4().hex}.partial"
        partial.write_text(json.dumps(content))
        partial.replace(folder / f"{format_shape(loan.checked.shape)}.json")

    def _saved(self, workload: Workload) -> Iterator[tuple[Workload, Json]]:
        for path in self._folder(workload).glob("*.json"):
            with suppress(*_DAMAGE):
                saved = json.loads(path.read_text())
                yield workload.resized(saved["shape"]), saved

    def _loan(self, checked: Workload, saved: Json) -> Loan | None:
        """This reads its whole kernel. One that has changed since its check counts as absent."""
        with suppress(*_DAMAGE):
            if saved["template"] is None:
                return Loan(checked)
            template = TEMPLATES[saved["template"]]
            candidate = Candidate(template, template.config_type.from_json(saved["config"]))
            if library := self.store.find(candidate.kernel_name(checked, self.device)):
                return Loan(checked, candidate, library, saved["origin"], saved["beats_torch"])
        return None

    def _folder(self, workload: Workload) -> Path:
        kind = workload.to_json() | {"shape": None}
        versions = tuner.__version__, package_version("torch")
        key = [str(self.database), self.device.to_json(), kind, versions]
        return (
            self._root / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
        )
