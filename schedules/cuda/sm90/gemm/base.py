"""What the Hopper GEMM templates have in common."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import ClassVar

from tuner.ops import Operand, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import GemmSpec, mnk, spec_of
from tuner.ops.weights.sparse.format import BLOCK_ROWS, block_of
from tuner.ops.weights.sparse.patterns import step_k
from tuner.schedules.common.gemm import GemmTemplate
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cuda.layouts import ROW_BYTES, TMA_ALIGNMENT
from tuner.schedules.cuda.sm90.base import MAX_SIZE, HopperTemplate
from tuner.schedules.device import Device
from tuner.schedules.template import C, is_contiguous

# Hopper has no fp4 units, but twice an fp4 is a whole number, so fp4 is multiplied as int8.
_MOST_FP4_K = (2**31 - 1) // 12**2


@dataclass(frozen=True)
class MainloopTraits:
    """What a workload's types make of the stages between TMA and wgmma."""

    loaded_bytes: int  # of each row of x in a stage
    w_bytes: int  # likewise
    promotes: bool  # fp8: sums leave the tensor cores' 14 bits for fp32 after 128 products
    dequantizes: bool  # dense fp4: each stage is rewritten as int8
    in_registers: bool  # sparse fp4: w is widened there, and x while it is lifted
    blocked: bool  # each stage brings its scales
    sparse: bool
    out_bytes: int  # of y, for each accumulator

    def stage_bytes(self, tile_m: int, tile_n: int) -> int:
        return tile_m * self.loaded_bytes + tile_n * self.w_bytes

    def shared_bytes(self, stages: int, tile_m: int, tile_n: int) -> int:
        """Two barriers go with each stage."""
        scales = (tile_m + 4) * 4 * self.blocked
        dequantized = 2 * (tile_m + tile_n) * ROW_BYTES * self.dequantizes
        return stages * (self.stage_bytes(tile_m, tile_n) + 16 + scales) + dequantized

    def stage_cycles(self, a_rows: int, b_rows: int, warpgroups: int) -> tuple[float, ...]:
        """What one stage takes in the tensor cores, in shared memory, and in one warpgroup."""
        mma_tiles = a_rows // 64
        if self.sparse:
            own = b_rows * 0.7 + 220 if self.promotes else 170 + 100 * self.in_registers
            return mma_tiles * b_rows, mma_tiles * (32 + b_rows), mma_tiles / warpgroups * own
        multiply, read = mma_tiles * b_rows * 2, mma_tiles * (64 + b_rows) * 1.25
        if self.dequantizes:
            return multiply, read, (a_rows + b_rows) * 2.5 + 150
        return multiply, read, self.promotes * mma_tiles / warpgroups * (b_rows * 2.8 + 120)


@cache
def traits_for(spec: GemmSpec) -> MainloopTraits:
    dequantizes = spec.x_dtype == "fp4" and not spec.sparse
    loaded_bytes = ROW_BYTES // (1 + dequantizes)
    return MainloopTraits(
        loaded_bytes=loaded_bytes,
        w_bytes=block_of(spec.x_dtype).nbytes // BLOCK_ROWS if spec.sparse else loaded_bytes,
        promotes=spec.x_dtype == "fp8" and not spec.fast_accum,
        dequantizes=dequantizes,
        in_registers=spec.x_dtype == "fp4" and spec.sparse,
        blocked=spec.blocked,
        sparse=spec.sparse,
        out_bytes=epilogue_of(spec).narrowed(DTYPES[spec.out_dtype].itemsize),
    )


@lru_cache(64)
def steps_of(workload: Workload) -> int:
    """Stages that cover K."""
    spec, k = spec_of(workload), mnk(workload)[2]
    return ceil_div(
        spec.pattern.lifted_k(k, spec.x_dtype) if spec.sparse else k, step_k(spec.x_dtype)
    )


def traits_of(workload: Workload) -> MainloopTraits:
    return traits_for(spec_of(workload))


def load_cycles(x_bytes: int, x_sharers: int, w_bytes: int, w_sharers: int) -> float:
    """For L2 to deliver a stage under multicast; fitted to measured trials.

    x costs a third of what w does, byte for byte: w comes cold from memory, and x does not.
    """
    return float(x_bytes / x_sharers / 3 + w_bytes / w_sharers**0.75) / 33


class HopperGemmTemplate(HopperTemplate[C], GemmTemplate[C]):
    """A product on tensor cores, of operands whose rows lie on multiples of 16 bytes."""

    needs: ClassVar[tuple[str, ...]] = ("pdl", "tma", "cluster", "wgmma")

    sparse: ClassVar[bool] = False  # whether it is for sparse weights, or for dense ones

    def applies(self, workload: Workload, device: Device) -> bool:
        (m, n, k), spec = mnk(workload), spec_of(workload)
        return (
            super().applies(workload, device)
            and spec.sparse == self.sparse
            and spec.x_dtype == spec.w_dtype
            and (spec.x_dtype != "fp4" or k <= _MOST_FP4_K)
            and (spec.x_dtype != "fp32" or spec.allow_tf32)
            and n * traits_for(spec).out_bytes % TMA_ALIGNMENT == 0
            and k * DTYPES[spec.x_dtype].bits % (8 * TMA_ALIGNMENT) == 0
            and max(m, n, k, ceil_div(m, 8) * ceil_div(n, 8)) <= MAX_SIZE  # blocks are int32 too
        )

    def takes_matrix(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if misalignment:
            return False
        if operand.name not in ("x", "w") or operand.shape[0] == 1:
            return is_contiguous(operand.shape, strides)
        row, column = strides
        row_bytes = row * DTYPES[operand.dtype].itemsize
        return column == 1 and operand.shape[1] <= row < 2**31 and row_bytes % TMA_ALIGNMENT == 0
