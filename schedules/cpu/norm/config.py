"""The knobs of the row reductions on a CPU."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class RowsConfig(Config):
    vectors: int = knob(1, 2, 4, 8)  # each has partial totals of its own
    parallel: bool = knob(False, True)  # over rows, or over parts of a lone vector
    prefetch: bool = knob(False, True)  # of the next row
