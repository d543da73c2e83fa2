"""What the Hopper templates that reduce rows have in common."""

from __future__ import annotations

from typing import ClassVar

from tuner.ops import Operand, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.device import Device
from tuner.schedules.cuda.sm90.gemm import base
from tuner.schedules.common.norm import RowsTemplate
from tuner.schedules.template import C
from tuner.schedules.common.tiling import extents


class VectorRows(RowsTemplate[C]):
    """For contiguous rows that are multiples of 16 bytes."""

    family = "hopper"
    targets = ("cuda",)
    pipeline = "tirx"
    packages = ("apache-tvm", "nvrtc")
    shared_parts: ClassVar = (
        __name__,
        "tuner.schedules.cuda.collective.block_reduce",
        "tuner.schedules.cuda.ptx.vectors",
        *RowsTemplate.shared_parts,
        *base.HopperTemplate.shared_parts,
    )

    def applies(self, workload: Workload, device: Device) -> bool:
        rows, width = extents(workload)
        whole = width * DTYPES[workload.dtype].itemsize % 16 == 0
        return device.capability == 90 and whole and max(rows * 8, width) <= base.MAX_SIZE

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return misalignment == 0 and super().takes_layout(operand, strides, misalignment)

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"
