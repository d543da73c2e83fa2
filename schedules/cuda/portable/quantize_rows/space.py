"""Row quantisation on any GPU from sm_80 on: a block for each group, of any length."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Workload
from tuner.schedules.common.quantize_rows import QuantizeTemplate, group_counts
from tuner.schedules.common.tiling import ceil_div, oversized
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.quantize_rows.config import PortableQuantizeConfig
from tuner.schedules.device import Device


class PortableQuantizeRows(
    PortableTemplate[PortableQuantizeConfig], QuantizeTemplate[PortableQuantizeConfig]
):
    name = "cuda.quantize_rows"
    summary = "any shape: two passes over each group"
    config_type = PortableQuantizeConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and group_counts(workload)[0] < 2**31

    def waste(
        self, config: PortableQuantizeConfig, workload: Workload, device: Device
    ) -> str | None:
        threads = config.threads_per_row
        if threads > 32 and oversized(threads, threads // 2, group_counts(workload)[1]):
            return "half of the threads have no value"
        return None

    def features(
        self, config: PortableQuantizeConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (groups, size), threads = group_counts(workload), config.threads_per_row
        waves = ceil_div(groups, device.units * min(2048 // threads, 32))
        return {"waves": waves, "estimate_us": 2 + waves * (1 + 0.3 * ceil_div(size, threads))}


TEMPLATES = [PortableQuantizeRows()]
