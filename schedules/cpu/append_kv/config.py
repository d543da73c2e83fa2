"""The knobs of writing to a paged cache on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class AppendConfig(Config):
    parallel: bool = knob(False, True)
