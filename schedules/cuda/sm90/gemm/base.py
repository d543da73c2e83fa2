"""What the Hopper GEMM templates have in common."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import ClassVar

from tuner.ops import Operand, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import GemmSpec, mnk, spec_of
from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS
from tuner.ops.weights.sparse.format import BLOCK_ROWS, block_of
from tuner.ops.weights.sparse.patterns import step_k
from tuner.schedules.common.gemm import GemmTemplate
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cuda.layouts import ROW_BYTES, TMA_ALIGNMENT
from tuner.schedules.cuda.sm90.base import MAX_SIZE, HopperTemplate
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config
from tuner.schedules.template import C

# Hopper has no fp4 units, but twice an fp4 is a whole number, so fp4 is multiplied as int8.
_MOST_FP4_K = (2**31 - 1) // 12**2
BATCH_COLUMNS = ROW_BYTES // 2  # of a w that is expanded in registers, in one wgmma batch
SHRUNK = 2.0**-48  # see `w_factor`
STACK_ROWS = 64  # each tensor of a stacked w has a multiple of them, so that no box spans two


@dataclass(frozen=True)
class MainloopTraits:
    """How a workload's types shape the main loop and its stages."""

    loaded_bytes: int  # of each row of x in a stage
    w_bytes: int  # of each row of w in a stage
    promotes: bool  # fp8: partial sums are promoted from 14 bits to fp32 every 128 products
    dequantizes: bool  # dense fp4: each stage is rewritten as int8
    in_registers: bool  # sparse fp4: w is dequantised in registers, and x while it is lifted
    blocked: bool  # each stage has block scales of its own
    sparse: bool
    expands: bool  # a low-bit w becomes 16-bit floats in registers
    ggml: bool  # it does so by way of fp32, under scales that are packed too
    out_bytes: int  # of y, for each accumulator; if `is_gated`, for each of one weight

    @property
    def weight_registers(self) -> int:
        """A thread's, for each MMA tile that it expands."""
        return 32 * self.expands + 16 * self.ggml

    def stage_bytes(self, tile_m: int, tile_n: int) -> int:
        """Those of a k-tile, which is one stage unless it is cut into `parts`."""
        return tile_m * self.loaded_bytes + tile_n * self.w_bytes

    def parts(self, tile_m: int) -> int:
        """Stages for a k-tile. Under a block of 256 columns, too few high tiles of x would fit."""
        batches = self.loaded_bytes // ROW_BYTES
        return batches if batches > 2 and tile_m > 64 else 1

    def w_slots(self, stages: int, tile_m: int) -> int:
        """k-tiles of w that are held. Each comes with its first part, and stays until its last."""
        parts = self.parts(tile_m)
        return ceil_div(stages + parts - 1, parts)

    def operand_bytes(self, stages: int, tile_m: int, tile_n: int) -> int:
        x_bytes = stages * self.stage_bytes(tile_m, 0) // self.parts(tile_m)
        return x_bytes + self.w_slots(stages, tile_m) * self.stage_bytes(0, tile_n)

    def shared_bytes(self, stages: int, tile_m: int, tile_n: int) -> int:
        """The shared memory of the stages, with two barriers for each."""
        dequantized = 2 * (tile_m + tile_n) * ROW_BYTES * self.dequantizes
        return self.operand_bytes(stages, tile_m, tile_n) + stages * 16 + dequantized

    def in_flight(self, stages: int, tile_m: int) -> float:
        """k-tiles that are being loaded while a stage is multiplied."""
        return (stages - 1) / self.parts(tile_m)

    def stage_cycles(self, a_rows: int, b_rows: int, warpgroups: int) -> tuple[float, ...]:
        """Cycles that a k-tile takes in the tensor cores, in shared memory and in a warpgroup."""
        mma_tiles = a_rows // 64
        if self.sparse:
            own = b_rows * 0.7 + 220 if self.promotes else 170 + 100 * self.in_registers
            return mma_tiles * b_rows, mma_tiles * (32 + b_rows), mma_tiles / warpgroups * own
        if self.expands:
            batches = mma_tiles * self.loaded_bytes // ROW_BYTES
            issued, own = (190, 200) if self.ggml else (135, 165)
            own += b_rows * 3 // 2  # a warp is held until its batch's last wgmma has begun
            return batches * (b_rows * 2 + 45), batches * issued, batches / warpgroups * own
        multiply, read = mma_tiles * b_rows * 2, mma_tiles * (64 + b_rows) * 1.25
        if self.dequantizes:
            return multiply, read, (a_rows + b_rows) * 2.5 + 150
        return multiply, read, self.promotes * mma_tiles / warpgroups * (b_rows * 2.8 + 120)


@dataclass(frozen=True)
class MainloopConfig(Config):
    """What a main loop reads of its kernel's config."""

    tile_m: int
    tile_n: int
    stages: int
    swapped: ClassVar[bool] = False  # w is wgmma's first operand, so the accumulators hold y.T

    @property
    def rows(self) -> int:
        """The height of the accumulator tile, as wgmma lays it out."""
        return self.tile_n if self.swapped else self.tile_m

    @property
    def overlaps(self) -> bool:
        """Whether registers hold the fp8 partial accumulators of two stages."""
        raise NotImplementedError


def is_gated(spec: GemmSpec) -> bool:
    """Whether w is two weights in blocks, whose rows cannot be interleaved as they are loaded."""
    return spec.in_blocks and spec.w_parts == 2


@cache
def traits_for(spec: GemmSpec) -> MainloopTraits:
    dequantizes = spec.x_dtype == "fp4" and not spec.sparse
    loaded_bytes = ROW_BYTES // (1 + dequantizes)
    w_bytes = block_of(spec.x_dtype).nbytes // BLOCK_ROWS if spec.sparse else loaded_bytes
    if spec.low_bit:
        loaded_bytes, w_bytes = 2 * BLOCK_COLUMNS, spec.low_bit.nbytes // BLOCK_ROWS
    if spec.ggml:
        columns = max(spec.ggml.step, BLOCK_COLUMNS)
        loaded_bytes, w_bytes = 2 * columns, columns // spec.ggml.step * spec.ggml.words * 4
    itemsize = DTYPES[spec.out_dtype].itemsize
    return MainloopTraits(
        loaded_bytes=loaded_bytes,
        w_bytes=w_bytes,
        promotes=spec.x_dtype == "fp8" and not spec.fast_accum,
        dequantizes=dequantizes,
        in_registers=spec.x_dtype == "fp4" and spec.sparse,
        blocked=spec.blocked,
        sparse=spec.sparse,
        expands=bool(spec.expanded),
        ggml=bool(spec.ggml),
        out_bytes=itemsize if is_gated(spec) else epilogue_of(spec).narrowed(itemsize),
    )


def w_factor(spec: GemmSpec) -> float:
    """What the main loop multiplies an expanded w by, and the epilogue divides by.

    A code that is read as a subnormal needs only one FMA. Its scale must then grow so much that it
    would overflow, unless the values are `SHRUNK`, for which only bf16 has the range. Every scale
    in fp16 then fits. One in bf16 or fp32 may not, so other formats cannot do this.
    """
    has_small_scales = spec.ggml and spec.ggml.d_bytes == 2
    return SHRUNK if spec.x_dtype == "bf16" and has_small_scales else 1.0


@lru_cache(64)
def steps_of(workload: Workload) -> int:
    """Count the k-tiles."""
    spec, k = spec_of(workload), mnk(workload)[2]
    columns = spec.pattern.lifted_k(k, spec.x_dtype) if spec.sparse else k
    step = traits_for(spec).loaded_bytes // 2 if spec.expanded else step_k(spec.x_dtype)
    return ceil_div(columns, step)


def traits_of(workload: Workload) -> MainloopTraits:
    return traits_for(spec_of(workload))


class HopperGemmTemplate(HopperTemplate[C], GemmTemplate[C]):
    """A product on tensor cores, of operands whose rows lie on multiples of 16 bytes."""

    needs: ClassVar[tuple[str, ...]] = ("pdl", "tma", "cluster", "wgmma")

    takes_stacks = True
    sparse: ClassVar[bool] = False  # whether it is for sparse weights, or for dense ones
    low_bit: ClassVar[bool] = False  # likewise

    def applies(self, workload: Workload, device: Device) -> bool:
        (m, n, k), spec = mnk(workload), spec_of(workload)
        return (
            super().applies(workload, device)
            and (spec.sparse, bool(spec.expanded)) == (self.sparse, self.low_bit)
            and spec.x_dtype == spec.w_dtype
            and (spec.x_dtype != "fp8" or device.has("fp8"))
            and (not spec.ggml or spec.x_dtype != "fp32")
            and (spec.w_parts == 1 or n % 16 == 0)
            and not any(rows % STACK_ROWS for rows in spec.stack)
            and (spec.x_dtype != "fp4" or k <= _MOST_FP4_K)
            and (spec.x_dtype != "fp32" or spec.allow_tf32)
            and n * traits_for(spec).out_bytes % TMA_ALIGNMENT == 0
            and k * DTYPES[spec.x_dtype].bits % (8 * TMA_ALIGNMENT) == 0
            and max(m, n, k, ceil_div(m, 8) * ceil_div(n, 8)) <= MAX_SIZE  # blocks are int32 too
        )

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.name not in ("x", "w", "w_odd") or len(strides) != 2 or operand.shape[0] == 1:
            return super().takes_layout(operand, strides, misalignment)
        row, column = strides
        row_bytes = row * DTYPES[operand.dtype].itemsize
        is_aligned = misalignment == row_bytes % TMA_ALIGNMENT == 0
        return is_aligned and column == 1 and operand.shape[1] <= row < 2**31
