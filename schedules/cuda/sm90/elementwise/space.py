"""The space of the elementwise operators on Hopper, which move 16 bytes at a time."""

from tuner.ops import Operand, Workload, get_operator, operators_of
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.elementwise.op import Elementwise
from tuner.schedules.common.elementwise import ElementwiseTemplate
from tuner.schedules.common.tiling import ceil_div, extents, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.base import HopperTemplate
from tuner.schedules.cuda.sm90.elementwise.config import ElementwiseConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


def _vectors(workload: Workload) -> float:
    """Count the 16-byte vectors in a row."""
    return extents(workload)[1] * DTYPES[workload.dtype].itemsize / 16


class HopperElementwise(HopperTemplate[ElementwiseConfig], ElementwiseTemplate[ElementwiseConfig]):
    summary = "rows that are multiples of 16 bytes: vector loads, all ahead of the arithmetic"

    def applies(self, workload: Workload, device: Device) -> bool:
        (rows, width), vectors = extents(workload), _vectors(workload)
        fits = max(width, rows * vectors) <= base.MAX_SIZE - 2048
        return super().applies(workload, device) and vectors.is_integer() and fits

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        apart = strides[0] if len(strides) == 2 and operand.shape[0] > 1 else 0
        aligned = misalignment == apart * DTYPES[operand.dtype].itemsize % 16 == 0
        return aligned and apart < 2**31 and super().takes_layout(operand, strides, misalignment)

    def features(self, config: ElementwiseConfig, workload: Workload, device: Device) -> Features:
        vectors = extents(workload)[0] * int(_vectors(workload))
        per_sm = ceil_div(ceil_div(vectors, config.threads * config.vectors), device.units)
        op = get_operator(self.op)
        own_flops = op.flops(workload) / vectors * per_sm * config.threads * config.vectors
        memory_us = op.traffic(workload) / base.MEMORY_BYTES_PER_US
        busy_us = slowest(own_flops / 128 / base.CYCLES_PER_US, memory_us, per_sm / 40)
        estimate_us = base.launch_us(config.early_start) + busy_us
        return {"blocks_per_sm": per_sm, "estimate_us": estimate_us}


TEMPLATES = [HopperElementwise(op.name) for op in operators_of(Elementwise)]
