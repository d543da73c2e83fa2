"""What the scheduled templates of `quantize_rows` have in common."""

from tuner.ops import Workload
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.device import Device
from tuner.schedules.template import C, GeneratedTemplate


def group_counts(workload: Workload) -> tuple[int, int]:
    """How many groups there are in all, and the values in one. Ungrouped, a row is one group."""
    m, k = workload.shape.values()
    size = QuantizeSpec.of(workload).group_size or k
    return m * ceil_div(k, size), size


class QuantizeTemplate(GeneratedTemplate[C]):
    op = "quantize_rows"

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        given = not QuantizeSpec.of(workload).computes_scale  # one kernel takes either layout
        return {**super().variant(workload, device), "scale": given}
