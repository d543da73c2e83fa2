"""The elementwise operators on any GPU, for any size and alignment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload, get_operator
from tuner.schedules.device import Device
from tuner.schedules.common.elementwise import ElementwiseTemplate
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, extents

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class PortableElementwiseConfig(Config):
    threads: int = knob(128, 256, 512)
    values: int = knob(1, 2, 4, 8)  # for each thread


def _blocks(config: PortableElementwiseConfig, workload: Workload) -> int:
    rows, width = extents(workload)
    return rows * ceil_div(width, config.threads * config.values)


class PortableElementwise(ElementwiseTemplate[PortableElementwiseConfig]):
    family = "cuda"
    summary = "sm_80 or later, any size: one element at a time"
    targets = ("cuda",)
    config_type = PortableElementwiseConfig
    sources = (__name__, "tuner.schedules.toolchain.nvrtc", *ElementwiseTemplate.shared_parts)
    packages = ("apache-tvm", "nvrtc")

    def applies(self, workload: Workload, device: Device) -> bool:
        return device.capability >= 80

    def flaw(
        self, config: PortableElementwiseConfig, workload: Workload, device: Device
    ) -> str | None:
        return "a grid has fewer than 2^31 blocks" if _blocks(config, workload) >= 2**31 else None

    def features(
        self, config: PortableElementwiseConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        waves = ceil_div(_blocks(config, workload), device.units * 2048 // config.threads)
        return {"waves": waves, "estimate_us": 1.5 + waves * (0.6 + 0.2 * config.values)}

    def trace(
        self, config: PortableElementwiseConfig, workload: Workload, device: Device
    ) -> PrimFunc:
        from tvm import s_tir

        sch = s_tir.Schedule(get_operator(self.op).declare(workload))
        *rows, columns = sch.get_loops(sch.get_sblock("map"))
        block, step, thread = sch.split(columns, [None, config.values, config.threads])
        sch.reorder(thread, step)
        sch.bind(sch.fuse(*rows, block), "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
        sch.unroll(step)
        return sch.mod["main"]
