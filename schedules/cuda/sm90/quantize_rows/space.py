"""Row quantisation on Hopper, which reads x once and keeps each group in registers."""

from typing import Any

from tuner.ops import Workload, operators_of
from tuner.ops.fused_quantize.op import FusedQuantize
from tuner.ops.quantize_rows.op import QuantizeRows
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.schedules.device import Device
from tuner.schedules.generic.cuda.config import GroupsConfig
from tuner.schedules.generic.cuda.space import HopperLoops


class HopperQuantizeRows(HopperLoops):
    lifts_in_place = True

    def applies(self, workload: Workload, device: Device) -> bool:
        """Codes are packed or lifted from whole vectors."""
        spec = QuantizeSpec.of(workload)
        is_plain = not spec.lifts and spec.out_dtype != "fp4"
        return super().applies(workload, device) and (is_plain or self.alignment(workload))


class HopperFusedQuantize(HopperLoops):
    """For what the generic kernels do slowly or not at all: lifting, and groups after a norm."""

    takes_groups, lifts_in_place = True, True

    def applies(self, workload: Workload, device: Device) -> bool:
        return (
            ("lift" in workload.options or not self.operator.is_by_rows(workload))
            and "residual" not in workload.options
            and self._group_threads(workload) <= 32
            and self.alignment(workload)
            and super().applies(workload, device)
        )

    def flaw(self, config: Any, workload: Workload, device: Device) -> str | None:
        if config.threads_per_row < self._group_threads(workload):
            return "a group's vectors must be in neighbouring threads"
        return super().flaw(config, workload, device)

    def _group_threads(self, workload: Workload) -> int:
        return int(workload.options.get("group_size", 0)) // self.lanes(workload)


TEMPLATES = [
    kind(op, "rows", GroupsConfig, f"hopper.{op.name}", "one pass, with each group in registers")
    for kind, family in ((HopperQuantizeRows, QuantizeRows), (HopperFusedQuantize, FusedQuantize))
    for op in operators_of(family)
]
