"""What the CPU's matrix products have in common."""

from __future__ import annotations

from tuner.ops import Operand
from tuner.schedules.common.gemm import GemmTemplate
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.device import Device
from tuner.schedules.template import C, is_contiguous


def memory_us(traffic: int, device: Device) -> float:
    """A rough time, since one core cannot keep the bus busy."""
    return float(traffic / (28e3 * device.units**0.7))


class CpuGemmTemplate(CpuTemplate[C], GemmTemplate[C]):
    pipeline = "stack"

    def takes_matrix(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return is_contiguous(operand.shape, strides)
