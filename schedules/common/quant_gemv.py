"""What the templates that read a quantised weight have in common."""

from __future__ import annotations

from tuner.ops import Operand, Workload
from tuner.ops.quant_gemv.reference import X_GROUP, X_WORDS, format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.template import C, GeneratedTemplate, is_contiguous


def panels_and_steps(workload: Workload) -> tuple[int, int]:
    shape = workload.shape
    return ceil_div(shape["n"], PANEL), ceil_div(shape["k"], format_of(workload).step)


def rounded_x_bytes(workload: Workload) -> int:
    """Of scratch, for x as the declaration keeps it."""
    groups = panels_and_steps(workload)[1] * format_of(workload).step // X_GROUP
    return workload.shape["m"] * groups * X_WORDS * 4


class QuantTemplate(GeneratedTemplate[C]):
    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return is_contiguous(operand.shape, strides)
