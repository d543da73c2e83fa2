"""What the CPU's matrix products have in common."""

from tuner.schedules.common.gemm import GemmTemplate
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.device import Device
from tuner.schedules.template import C


def memory_us(traffic: int, device: Device) -> float:
    """Estimate the time of so much traffic. One core cannot keep the bus busy."""
    return float(traffic / (28e3 * device.units**0.7))


class CpuGemmTemplate(CpuTemplate[C], GemmTemplate[C]):
    pipeline = "stack"
