"""The knobs of portable gating."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class GatingConfig(Config):
    threads: int = knob(32, 128)
