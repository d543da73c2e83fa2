"""What the Hopper templates that reduce rows have in common."""

from __future__ import annotations

from tuner.ops import Operand, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.common.norm import RowsTemplate
from tuner.schedules.common.tiling import extents
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.base import HopperTemplate
from tuner.schedules.device import Device
from tuner.schedules.template import C


class VectorRows(HopperTemplate[C], RowsTemplate[C]):
    """For contiguous rows that are multiples of 16 bytes."""

    def applies(self, workload: Workload, device: Device) -> bool:
        rows, width = extents(workload)
        whole = width * DTYPES[workload.dtype].itemsize % 16 == 0
        return super().applies(workload, device) and whole and max(rows * 8, width) <= base.MAX_SIZE

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return misalignment == 0 and super().takes_layout(operand, strides, misalignment)
