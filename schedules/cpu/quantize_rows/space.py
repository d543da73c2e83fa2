"""Row quantisation on a CPU: threads share the groups, and LLVM vectorises the loops."""

from tuner.ops import Workload
from tuner.schedules.common.quantize_rows import QuantizeTemplate
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.cpu.quantize_rows.config import QuantizeConfig
from tuner.schedules.device import Device


class CpuQuantizeRows(CpuTemplate[QuantizeConfig], QuantizeTemplate[QuantizeConfig]):
    name = "cpu.quantize_rows"
    summary = "two passes over each group, while it is in cache"

    def waste(self, config: QuantizeConfig, workload: Workload, device: Device) -> str | None:
        if config.parallel == "groups" and "group_size" not in workload.options:
            return "each row is one group"
        return None


TEMPLATES = [CpuQuantizeRows()]
