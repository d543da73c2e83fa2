"""Writing to a paged cache on a CPU."""

from tuner.schedules.common.append_kv import OPS, AppendTemplate
from tuner.schedules.cpu.append_kv.config import AppendConfig
from tuner.schedules.cpu.base import CpuTemplate


class CpuAppend(CpuTemplate[AppendConfig], AppendTemplate[AppendConfig]):
    summary = "one head of a token at a time"


TEMPLATES = [*map(CpuAppend, OPS)]
