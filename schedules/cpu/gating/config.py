"""The knobs of gating on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class GatingConfig(Config):
    parallel: bool = knob(False, True)
