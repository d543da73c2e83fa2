"""What the Hopper GEMM templates have in common."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from tuner.ops import Operand, Workload
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm import mnk
from tuner.ops.gemm_options import GemmSpec, spec_of
from tuner.schedules.device import Device
from tuner.schedules.gemm_base import GemmTemplate
from tuner.schedules.template import C, is_contiguous
from tuner.schedules.tiling import ceil_div

ROW_BYTES = 128  # of a row of a stage, as wgmma reads it: the width of the widest swizzle
TMA_ALIGNMENT = 16  # bytes, for a matrix's address and for its row stride
MAX_SIZE = 2**31 - 1024  # TMA coordinates are int32, and a cluster reaches up to 1024 past the edge

# For the estimates, as measured on an H100 SXM under load.
CYCLES_PER_US = 1600
MEMORY_BYTES_PER_US = 2.9e6
L2_BYTES_PER_CYCLE = 48  # into one SM
LOAD_CYCLES = 1650  # from issuing a load to its stage being free again


@dataclass(frozen=True)
class Pipeline:
    """What a workload's types make of the stages between TMA and wgmma."""

    step_k: int  # values of K in a stage
    loaded_bytes: int  # of each row of a stage
    promotes: bool  # fp8: each stage's sums leave the tensor cores' 14 bits for fp32
    widens: bool  # fp4: each stage is rewritten as int8
    blocked: bool  # each stage brings its scales
    out_bytes: int

    def shared_bytes(self, stages: int, tile_m: int, tile_n: int) -> int:
        """Two barriers go with each stage."""
        scales = (tile_m + 4) * 4 * self.blocked
        widened = 2 * (tile_m + tile_n) * ROW_BYTES * self.widens
        return stages * ((tile_m + tile_n) * self.loaded_bytes + 16 + scales) + widened

    def stage_cycles(self, a_rows: int, b_rows: int, warpgroups: int) -> tuple[float, ...]:
        """What one stage takes in the tensor cores, in shared memory, and in one warpgroup."""
        slabs = a_rows // 64
        multiply, read = slabs * b_rows * 2, slabs * (64 + b_rows) * 1.3
        if self.widens:
            return multiply, read, (a_rows + b_rows) * 2.5 + 150
        return multiply, read, self.promotes * slabs / warpgroups * (b_rows * 2.8 + 120)


@cache
def pipeline_for(spec: GemmSpec) -> Pipeline:
    widens = spec.dtype == "fp4"
    return Pipeline(
        step_k=ROW_BYTES // DTYPES[spec.dtype].itemsize,
        loaded_bytes=ROW_BYTES // DTYPES[spec.dtype].per_element,
        promotes=spec.dtype == "fp8" and not spec.fast_accum,
        widens=widens,
        blocked=spec.blocked,
        out_bytes=DTYPES[spec.out_dtype].itemsize,
    )


def pipeline_of(workload: Workload) -> Pipeline:
    return pipeline_for(spec_of(workload))


def usable_sms(sms: int, cluster: int) -> int:
    """Clusters do not cross GPCs, whose leftover SMs fit none of more than two blocks."""
    return sms if cluster <= 2 else max(int(sms * 0.92), 1)


def launch_us(early_start: bool) -> float:
    return 2 if early_start else 3


class HopperTemplate(GemmTemplate[C]):
    """A product on tensor cores, of operands whose rows lie on multiples of 16 bytes."""

    targets = ("cuda",)
    pipeline = "tirx"
    packages = ("apache-tvm", "nvrtc")
    shared_parts: ClassVar = (
        __name__,
        "tuner.ops.expressions",
        "tuner.schedules.gemm_base",
        "tuner.schedules.hopper.finish",
        "tuner.schedules.hopper.launch",
        "tuner.schedules.hopper.operands",
        "tuner.schedules.toolchain.build",
        "tuner.schedules.toolchain.nvrtc",
    )
    ring_parts: ClassVar = tuple(
        f"tuner.schedules.hopper.{name}"
        for name in ("block_scales", "mainloop", "ring", "tma", "wgmma", "widening")
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        (m, n, k), spec = mnk(workload), spec_of(workload)
        return (
            device.capability == 90
            and (spec.dtype != "fp32" or spec.allow_tf32)
            and n * DTYPES[spec.out_dtype].bits % (8 * TMA_ALIGNMENT) == 0
            and k * DTYPES[spec.dtype].bits % (8 * TMA_ALIGNMENT) == 0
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

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"
