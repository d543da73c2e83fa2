"""A template with a config: the link between live templates and the trials that are stored."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.ops import Workload
from tuner.ops.core.workload import format_pairs
from tuner.schedules import GENERATED, TEMPLATES
from tuner.schedules.device import Device
from tuner.schedules.identity import source_hash
from tuner.schedules.knobs import Config
from tuner.schedules.template import GeneratedTemplate, KernelFunction, Template, VendorTemplate
from tuner.schedules.toolchain.loader import load_kernel
from tuner.schedules.versions import template_versions
from tuner.search_db import Standing, Trial, Winner


@dataclass(frozen=True)
class Candidate:
    template: Template[Any]
    config: Config

    @classmethod
    def of(cls, trial: Trial) -> Candidate | None:
        """A stored trial's template and config, if today's templates and knobs still have them."""
        template = TEMPLATES.get(trial.template)
        if template is None or template.backend != trial.backend:
            return None
        try:
            return cls(template, template.config_type.from_json(trial.config))
        except ValueError:
            return None

    @property
    def generated(self) -> bool:
        return self.template.backend == GENERATED

    def accepts(self, workload: Workload, device: Device) -> bool:
        return self.template.op == workload.op and self.template.accepts(
            self.config, workload, device
        )

    def serves(self, workload: Workload, tuned: Workload, device: Device) -> bool:
        """Whether the kernel that was built for `tuned` also computes `workload`."""
        template = self.template
        if workload != tuned and template.plans_each_shape(workload, device):
            return False
        if not self.accepts(workload, device):
            return False
        if isinstance(template, GeneratedTemplate):
            return template.variant(workload, device) == template.variant(tuned, device)
        return workload.settings == tuned.settings

    def scratch_bytes(self, workload: Workload, device: Device) -> int | None:
        return self.template.scratch_bytes(self.config, workload, device)

    def kernel_name(self, workload: Workload, device: Device) -> str | None:
        """A hash of all that goes into the binary; None for a vendor's kernel."""
        template = self.template
        if not isinstance(template, GeneratedTemplate):
            return None
        recipe = [
            template.name,
            template.convention,
            source_hash(template),
            template_versions(template),
            self.config.to_json(),
            template.variant(workload, device),
            device.arch,
        ]
        return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]

    def load(self, workload: Workload, device: Device, library: Path | None) -> KernelFunction:
        """The function to call: from its built library, or the vendor's."""
        if isinstance(self.template, VendorTemplate):
            return self.template.bind(self.config, workload, device)
        assert library is not None and isinstance(self.template, GeneratedTemplate)
        return self.template.adapted(load_kernel(library, device.target), workload)

    def __str__(self) -> str:
        return f"{self.template.name} {format_pairs(self.config.to_json())}".rstrip()


def verified_kernel(trial: Trial, workload: Workload) -> str | None:
    """The name of the kernel that was verified. It serves, stale or not, while it can be called."""
    template = TEMPLATES.get(trial.template)
    is_callable = (
        isinstance(template, GeneratedTemplate)
        and template.op == workload.op
        and trial.provenance.convention == template.convention
    )
    return trial.kernel if is_callable else None


def best_standing(winner: Winner, generated: bool) -> Standing | None:
    """The first of our kernels, or of the vendors'."""
    return next((s for s in winner.standings if (s.trial.backend == GENERATED) == generated), None)
