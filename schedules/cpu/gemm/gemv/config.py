"""The knobs of the CPU GEMM for a few rows."""

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class GemvConfig(Config):
    tile_m: int = knob(1, 2, 4, 8)
    tile_n: int = knob(1, 2, 4)  # rows of w, each a stream from memory
    vectors: int = knob(1, 2, 4)  # of accumulators, for each pair of rows
    prefetch: int = knob(0, 4096, 8192, 16384)  # bytes ahead, in all the streams together
