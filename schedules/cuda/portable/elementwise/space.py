"""The elementwise operators on any GPU, for any size and alignment."""

from __future__ import annotations

from collections.abc import Mapping

from tuner.ops import Workload, operators_of
from tuner.ops.elementwise.op import Elementwise
from tuner.schedules.common.elementwise import ElementwiseTemplate
from tuner.schedules.common.tiling import ceil_div, extents
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.elementwise.config import PortableElementwiseConfig
from tuner.schedules.device import Device


def _blocks(config: PortableElementwiseConfig, workload: Workload) -> int:
    rows, width = extents(workload)
    return rows * ceil_div(width, config.threads * config.values)


class PortableElementwise(
    PortableTemplate[PortableElementwiseConfig], ElementwiseTemplate[PortableElementwiseConfig]
):
    summary = "any size: one element at a time"
    config_type = PortableElementwiseConfig

    def flaw(
        self, config: PortableElementwiseConfig, workload: Workload, device: Device
    ) -> str | None:
        return "a grid has fewer than 2^31 blocks" if _blocks(config, workload) >= 2**31 else None

    def features(
        self, config: PortableElementwiseConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        waves = ceil_div(_blocks(config, workload), device.units * 2048 // config.threads)
        return {"waves": waves, "estimate_us": 1.5 + waves * (0.6 + 0.2 * config.values)}


TEMPLATES = [PortableElementwise(op.name) for op in operators_of(Elementwise)]
