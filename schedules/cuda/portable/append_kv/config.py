"""The knobs of writing to a paged cache on a GPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class AppendConfig(Config):
    row_threads: int = knob(16, 32, 64, 128)  # that share one head of a token
    block_rows: int = knob(1, 2, 4, 8)
