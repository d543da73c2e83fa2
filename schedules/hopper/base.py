"""What the Hopper GEMM templates have in common."""

from __future__ import annotations

from typing import ClassVar

from tuner.ops import Operand, Workload
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm import mnk
from tuner.schedules.device import Device
from tuner.schedules.template import C, GeneratedTemplate, is_contiguous
from tuner.schedules.tiling import ceil_div

TILE_K = 64  # one 128-byte swizzle row of 16-bit elements
TMA_ALIGNMENT = 16  # bytes, for a matrix's address and for its row stride
MAX_SIZE = 2**31 - 1024  # TMA coordinates are int32, and a cluster reaches up to 1024 past the edge

# For the estimates, as measured on an H100 SXM under load.
CYCLES_PER_US = 1600
MEMORY_BYTES_PER_US = 2.9e6
L2_BYTES_PER_CYCLE = 48  # into one SM
LOAD_CYCLES = 1300  # from issuing a load to its stage being free again


def launch_us(early_start: bool) -> float:
    return 2 if early_start else 3


def stage_cycles(a_rows: int, b_rows: int) -> tuple[float, float]:
    """The time that one stage takes in the tensor cores, and in reading shared memory."""
    slabs = a_rows // 64
    return slabs * b_rows * 2, slabs * (64 + b_rows) * 1.3


class HopperTemplate(GeneratedTemplate[C]):
    """A 16-bit product whose operands TMA loads."""

    op = "gemm"
    targets = ("cuda",)
    pipeline = "tirx"
    packages = ("apache-tvm", "nvrtc")
    shared_parts: ClassVar = (
        __name__,
        "tuner.schedules.hopper.launch",
        "tuner.schedules.hopper.mainloop",
        "tuner.schedules.hopper.ring",
        "tuner.schedules.hopper.tma",
        "tuner.schedules.hopper.wgmma",
        "tuner.schedules.toolchain.build",
        "tuner.schedules.toolchain.nvrtc",
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        m, n, k = mnk(workload)
        return (
            device.capability == 90
            and workload.dtype in ("fp16", "bf16")
            and n * 2 % TMA_ALIGNMENT == 0
            and k * 2 % TMA_ALIGNMENT == 0
            and max(m, n, k, ceil_div(m, 8) * ceil_div(n, 8)) <= MAX_SIZE  # blocks are int32 too
        )

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if misalignment:
            return False
        if operand.name not in ("x", "w") or operand.shape[0] == 1:
            return is_contiguous(operand.shape, strides)
        row, column = strides
        row_bytes = row * DTYPES[operand.dtype].itemsize
        return column == 1 and operand.shape[1] <= row < 2**31 and row_bytes % TMA_ALIGNMENT == 0

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"
