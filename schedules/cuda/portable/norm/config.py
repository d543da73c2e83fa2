"""The knobs of the portable row reductions."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class PortableRowsConfig(Config):
    threads_per_row: int = knob(32, 64, 128, 256, 512, 1024)
