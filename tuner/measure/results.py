"""What passes between the driver and the measuring worker."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.candidates import Candidate
from tuner.schedules.toolchain.errors import MachineError

TIMING_METHOD = "2"  # stored with every time; raise it when times stop being comparable
RETAKING_S = 30  # the most that one trial or race spends on samples that other work disturbs


@dataclass(frozen=True)
class Built:
    """A candidate that is ready to run."""

    candidate: Candidate
    library: Path | None  # None for a vendor's kernel


@dataclass(frozen=True)
class Timing:
    latency_us: float
    noise: float  # half the width of the median's 95% confidence interval, relative to it

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        """By median and quartiles, so that a lucky or an unlucky sample moves neither."""
        median = statistics.median(samples)
        if len(samples) < 2:
            return cls(median, 0.0)
        low, _, high = statistics.quantiles(samples, method="inclusive")
        return cls(median, 1.57 * (high - low) / math.sqrt(len(samples)) / median)


class WrongResultError(RuntimeError):
    """A kernel's output differs from the reference, or it wrote where it must not."""


class TooBigError(MachineError):
    """A workload's operands and reference do not fit in memory."""
