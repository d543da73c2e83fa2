"""What the CPU's matrix products have in common."""

from __future__ import annotations

from typing import ClassVar

from tuner.ops import Operand
from tuner.schedules.device import Device
from tuner.schedules.common.gemm import GemmTemplate
from tuner.schedules.template import C, is_contiguous


def memory_us(traffic: int, device: Device) -> float:
    """A rough time, since one core cannot keep the bus busy."""
    return float(traffic / (28e3 * device.units**0.7))


class CpuGemmTemplate(GemmTemplate[C]):
    targets, packages = ("cpu",), ("apache-tvm",)
    pipeline = "stack"
    shared_parts: ClassVar = (
        __name__,
        "tuner.ops.tir.expressions",
        "tuner.ops.gemm.declaration",
        "tuner.schedules.common.edges",
        "tuner.schedules.common.gemm",
        "tuner.schedules.toolchain.build",
        "tuner.schedules.toolchain.linker",
        "tuner.schedules.toolchain.stack",
    )

    def takes_matrix(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return is_contiguous(operand.shape, strides)
