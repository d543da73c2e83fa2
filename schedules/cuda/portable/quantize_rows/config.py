"""The knobs of portable row quantisation."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class QuantizeConfig(Config):
    threads_per_row: int = knob(32, 64, 128, 256, 512, 1024)
