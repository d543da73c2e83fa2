"""The knobs of gating on a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class CpuGatingConfig(Config):
    parallel: bool = knob(False, True)
