"""The knobs of row quantisation on a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class CpuQuantizeConfig(Config):
    parallel: str = knob("none", "rows", "groups")  # what the threads divide between them
