"""Writing to a paged cache on any GPU."""

from tuner.ops import Workload
from tuner.ops.attention.cache import Cache
from tuner.schedules.common.append_kv import OPS, AppendTemplate
from tuner.schedules.cuda import layouts
from tuner.schedules.cuda.portable.append_kv.config import AppendConfig
from tuner.schedules.cuda.portable.base import PortableTemplate, lacks_pdl
from tuner.schedules.device import Device


class PortableAppend(PortableTemplate[AppendConfig], AppendTemplate[AppendConfig]):
    summary = "a few threads for each head of a token"

    def flaw(self, config: AppendConfig, workload: Workload, device: Device) -> str | None:
        return lacks_pdl(config, device)

    def waste(self, config: AppendConfig, workload: Workload, device: Device) -> str | None:
        cache, lanes = Cache.of(workload), layouts.lanes(workload.dtype)
        if config.vectors and cache.v_dim % lanes:
            return "a row is not whole vectors"
        is_whole = config.vectors and self.op == "append_kv"  # RoPE goes column by column
        if config.row_threads >= 2 * max(cache.dim // (lanes if is_whole else 1), 8):
            return "half of the threads have no column"
        return "a block is under a warp" if config.row_threads * config.block_rows < 32 else None


TEMPLATES = [*map(PortableAppend, OPS)]
