"""The knobs of the portable elementwise operators."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class PortableElementwiseConfig(Config):
    threads: int = knob(128, 256, 512)
    values: int = knob(1, 2, 4, 8)  # for each thread
