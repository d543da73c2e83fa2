"""How a search runs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tuner.schedules import TEMPLATES
from tuner.schedules.template import Template

_SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_SECONDS |= {"h": 3600, "hr": 3600, "hour": 3600}
_PART = r"(\d+\.?\d*|\.\d+)\s*([a-z]+|$)\s*"


@dataclass(frozen=True)
class Settings:
    # For each workload, counting those already in the database. None leaves it to `Budget`.
    trials: int | None = None
    stop_early: bool = True
    time_budget_s: float | None = None  # for this run, over all its workloads
    in_order: bool = False  # a time budget serves the workloads as listed, and not longest first
    backends: frozenset[str] | None = None  # None: all
    templates: frozenset[str] | None = None  # by name, among those backends'; None: all
    seed: int = 0
    jobs: int | None = None  # compiler processes; None: by the number of cores
    gpu_index: int = 0
    patience_s: float = 20  # how long a kernel may run, beyond what its size explains

    def __post_init__(self) -> None:
        limits = {"trials": (1, 10**6), "seed": (0, 2**63 - 1), "jobs": (1, 1024)}
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            if value is None and name != "seed":
                continue
            if isinstance(value, bool) or not isinstance(value, int):
                raise TypeError(f"{name} must be an int, not {value!r}")
            if not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")

    def takes(self, template: Template[Any]) -> bool:
        """Return whether the search may try a template."""
        return (self.backends is None or template.backend in self.backends) and (
            self.templates is None or template.name in self.templates
        )


def parse_templates(patterns: Sequence[str]) -> frozenset[str] | None:
    """Return the templates that the names match, in any case and with `*`. None means all."""
    names: set[str] = set()
    for pattern in patterns:
        if not (found := {n for n in TEMPLATES if fnmatchcase(n.lower(), pattern.lower())}):
            raise ValueError(f"--template {pattern!r} names no template; `tuner ops` lists them")
        names |= found
    return frozenset(names) or None


def parse_duration(text: str) -> float:
    """Parse `90`, `90s`, `1.5m`, `2 minutes` or `1h30m` into seconds."""
    lowered = text.strip().lower()
    seconds = math.nan
    if len(lowered) < 64 and not re.sub(_PART, "", lowered):
        seconds = sum(
            float(number) * _SECONDS.get(unit, _SECONDS.get(unit.removesuffix("s"), math.nan))
            for number, unit in re.findall(_PART, lowered)
        )
    if not seconds > 0:
        raise ValueError(f"time budget {text!r} must be a duration above zero, such as 90s or 5m")
    return seconds
