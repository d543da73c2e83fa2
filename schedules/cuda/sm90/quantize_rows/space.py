"""Row quantisation on Hopper, which reads x once and keeps each group in registers."""

from tuner.ops import Workload, operators_of
from tuner.ops.quantize_rows.op import QuantizeRows
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.schedules.device import Device
from tuner.schedules.generic.cuda.config import GroupsConfig
from tuner.schedules.generic.cuda.space import HopperLoops


class HopperQuantizeRows(HopperLoops):
    needs = ("pdl", "fp8")

    def applies(self, workload: Workload, device: Device) -> bool:
        """Codes are packed or lifted from whole vectors."""
        spec = QuantizeSpec.of(workload)
        is_plain = not spec.lifts and spec.out_dtype != "fp4"
        return super().applies(workload, device) and (is_plain or self.alignment(workload))


_SUMMARY = "one pass, with each group in registers"
TEMPLATES = [
    HopperQuantizeRows(op, "rows", GroupsConfig, "hopper.quantize_rows", _SUMMARY)
    for op in operators_of(QuantizeRows)
]
