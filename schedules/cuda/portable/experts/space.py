"""Grouped products and experts on any GPU, as a GEMV for each row."""

from tuner.ops import Workload, operators_of
from tuner.ops.moe.op import Experts
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.experts.config import ExpertsConfig
from tuner.schedules.device import Device


class PortableExperts(PortableTemplate[ExpertsConfig]):
    summary = "for a few rows: each reads its expert's weight, and nothing is sorted"
    pipeline = "tirx"
    last_resort = True  # on sm_90 it is twice as slow at one token, and 100 times at 2,048

    def __init__(self, operator: Experts) -> None:
        self.operator, self.op, self.name = operator, operator.name, f"cuda.{operator.name}"

    def applies(self, workload: Workload, device: Device) -> bool:
        widest = max(size for _, size in workload.sizes[2:])
        return super().applies(workload, device) and self.operator.rows(workload) * widest < 2**31

    def scratch_bytes(
        self, config: ExpertsConfig, workload: Workload, device: Device
    ) -> int | None:
        """The inner values, in fp32."""
        inner = workload.shape.get("inner")
        return inner and 4 * self.operator.rows(workload) * inner


TEMPLATES = [PortableExperts(op) for op in operators_of(Experts)]
