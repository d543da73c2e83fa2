"""The knobs of row quantisation on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class QuantizeConfig(Config):
    parallel: str = knob("none", "rows", "groups")  # what the threads divide between them
