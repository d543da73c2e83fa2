"""What the templates that read a quantised weight have in common."""

from tuner.ops import Workload
from tuner.ops.quant_gemv.reference import X_GROUP, X_WORDS, format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.tiling import ceil_div


def panels_and_steps(workload: Workload) -> tuple[int, int]:
    shape = workload.shape
    return ceil_div(shape["n"], PANEL), ceil_div(shape["k"], format_of(workload).step)


def rounded_x_bytes(workload: Workload) -> int:
    """The scratch bytes that x takes once it is quantised to int8."""
    groups = panels_and_steps(workload)[1] * format_of(workload).step // X_GROUP
    return workload.shape["m"] * groups * X_WORDS * 4
