"""What the Hopper templates that reduce rows have in common."""

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.common.tiling import extents
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.device import Device
from tuner.schedules.template import C, FamilyTemplate


class VectorRows(base.HopperTemplate[C], FamilyTemplate[C]):
    """A template for contiguous rows that are multiples of 16 bytes."""

    def applies(self, workload: Workload, device: Device) -> bool:
        rows, width = extents(workload)
        whole = width * DTYPES[workload.dtype].itemsize % 16 == 0
        return super().applies(workload, device) and whole and max(rows * 8, width) <= base.MAX_SIZE
