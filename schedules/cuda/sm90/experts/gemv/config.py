"""The knobs of Hopper's experts for a few tokens."""

from dataclasses import dataclass

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS
from tuner.schedules.cuda.sm90.gemm.gemv.config import LOAD_BYTES
from tuner.schedules.knobs import Config, knob

TILE = 16  # columns of a block's result, and rows of w in a warp's chunk


@dataclass(frozen=True)
class ExpertsGemvConfig(Config):
    warps: int = knob(2, 4, 8, 16)  # they split a gate, its up and K between them
    down_warps: int = knob(4, 8, 16)  # they split a token's slots and K
    loads: int = knob(2, 4, 8)  # of 16 bytes, that a thread has in flight for each of its two rows
    evict_w: bool = knob(False, True)  # w is the first to leave L2
    early_start: bool = knob(False, True)  # programmatic dependent launch

    def span(self, spec: ExpertsSpec) -> int:
        """The columns of a chunk."""
        if spec.low_bit:
            return self.loads * BLOCK_COLUMNS * 4 // spec.low_bit.bits
        return self.loads * LOAD_BYTES // DTYPES[spec.w_dtype].itemsize

    def registers(self, spec: ExpertsSpec) -> int:
        """About as many as a thread needs."""
        if not (format := spec.low_bit):
            return 8 * self.loads + 48
        each = 2 * format.bits + 2 + format.groups * (1 + format.zero_points) + 1
        return self.span(spec) // BLOCK_COLUMNS * each + 56
