"""The knobs of writing to a paged cache on a GPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class AppendConfig(Config):
    row_threads: int = knob(8, 16, 32, 64, 128)  # that share one head of a token
    block_rows: int = knob(1, 2, 4, 8)
    vectors: bool = knob(False, True)  # 16 bytes at a time, in rows that are aligned
    early_start: bool = knob(False, True)  # programmatic dependent launch
