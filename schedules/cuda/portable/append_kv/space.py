"""Writing to a paged cache on any GPU."""

from tuner.ops import Workload
from tuner.schedules.common.append_kv import OPS, AppendTemplate
from tuner.schedules.cuda.portable.append_kv.config import AppendConfig
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.device import Device


class PortableAppend(PortableTemplate[AppendConfig], AppendTemplate[AppendConfig]):
    summary = "a few threads for each head of a token"

    def waste(self, config: AppendConfig, workload: Workload, device: Device) -> str | None:
        if config.row_threads >= 2 * max(workload.shape["dim"], 16):
            return "half of the threads have no column"
        return "a block is under a warp" if config.row_threads * config.block_rows < 32 else None


TEMPLATES = [*map(PortableAppend, OPS)]
