"""Row quantisation on any GPU from sm_80 on: a block for each group, of any length."""

from tuner.ops import Workload
from tuner.schedules.common.quantize_rows import QuantizeTemplate, group_counts
from tuner.schedules.common.tiling import ceil_div, half_padding
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.quantize_rows.config import QuantizeConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class PortableQuantizeRows(PortableTemplate[QuantizeConfig], QuantizeTemplate[QuantizeConfig]):
    name = "cuda.quantize_rows"
    summary = "any shape: two passes over each group"

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and group_counts(workload)[0] < 2**31

    def waste(self, config: QuantizeConfig, workload: Workload, device: Device) -> str | None:
        if half_padding(config.threads_per_row, group_counts(workload)[1], 32):
            return "half of the threads have no value"
        return None

    def features(self, config: QuantizeConfig, workload: Workload, device: Device) -> Features:
        (groups, size), threads = group_counts(workload), config.threads_per_row
        waves = ceil_div(groups, device.units * min(2048 // threads, 32))
        return {"waves": waves, "estimate_us": 2 + waves * (1 + 0.3 * ceil_div(size, threads))}


TEMPLATES = [PortableQuantizeRows()]
