"""The elementwise operators on any GPU, for any size and alignment."""

from tuner.ops import Workload, operators_of
from tuner.ops.elementwise.op import Elementwise
from tuner.schedules.common.elementwise import ElementwiseTemplate
from tuner.schedules.common.tiling import ceil_div, extents
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.elementwise.config import ElementwiseConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


def _blocks(config: ElementwiseConfig, workload: Workload) -> int:
    rows, width = extents(workload)
    return rows * ceil_div(width, config.threads * config.values)


class PortableElementwise(
    PortableTemplate[ElementwiseConfig], ElementwiseTemplate[ElementwiseConfig]
):
    summary = "any size: one element at a time"

    def flaw(self, config: ElementwiseConfig, workload: Workload, device: Device) -> str | None:
        return "a grid has fewer than 2^31 blocks" if _blocks(config, workload) >= 2**31 else None

    def features(self, config: ElementwiseConfig, workload: Workload, device: Device) -> Features:
        waves = ceil_div(_blocks(config, workload), device.units * 2048 // config.threads)
        return {"waves": waves, "estimate_us": 1.5 + waves * (0.6 + 0.2 * config.values)}


TEMPLATES = [PortableElementwise(op.name) for op in operators_of(Elementwise)]
