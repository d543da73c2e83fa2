"""The elementwise operators on a CPU: vectors along each row, in blocks that threads share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload, get_operator
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.common.elementwise import ElementwiseTemplate
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, extents

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class CpuElementwiseConfig(Config):
    vectors: int = knob(1, 2, 4, 8)  # worked on together, so that their long chains overlap
    parallel: bool = knob(False, True)


class CpuElementwise(ElementwiseTemplate[CpuElementwiseConfig]):
    family = "cpu"
    summary = "vectorised, with polynomials for exp and erf"
    targets = ("cpu",)
    config_type = CpuElementwiseConfig
    sources = (
        __name__,
        "tuner.schedules.cpu.simd.polynomials",
        "tuner.schedules.common.edges",
        "tuner.schedules.toolchain.linker",
        *ElementwiseTemplate.shared_parts,
    )
    packages = ("apache-tvm",)

    def waste(self, config: CpuElementwiseConfig, workload: Workload, device: Device) -> str | None:
        return "there is one thread" if config.parallel and device.units == 1 else None

    def features(
        self, config: CpuElementwiseConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (rows, width), op = extents(workload), get_operator(self.op)
        span = config.vectors * vector_lanes(device)
        tail = width % span / width  # is not vectorised
        arithmetic = op.flops(workload) * (tail + 1 / vector_lanes(device)) / 4000
        alone_us = max(arithmetic * (1 + 0.5 / config.vectors), op.traffic(workload) / 4e4)
        threads = min(device.units, rows * ceil_div(width, span)) if config.parallel else 1
        return {"estimate_us": 1 + 1.5 * config.parallel + alone_us / threads}

    def trace(self, config: CpuElementwiseConfig, workload: Workload, device: Device) -> PrimFunc:
        from tvm import s_tir

        from tuner.schedules.common import edges
        from tuner.schedules.cpu.simd import polynomials as elementary

        sch = s_tir.Schedule(get_operator(self.op).declare(workload))
        *rows, columns = sch.get_loops(sch.get_sblock("map"))
        span = config.vectors * vector_lanes(device)
        block, _, lane = sch.split(columns, [None, 1024 // span, span])
        if config.parallel:
            sch.parallel(sch.fuse(*rows, block))
        sch.vectorize(lane)
        edges.mark(sch, lane)
        return elementary.expanded(edges.split_edges(sch.mod["main"]))
