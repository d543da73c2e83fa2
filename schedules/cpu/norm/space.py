"""Row reductions on a CPU: each pass is vectorised along a row, which stays in cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tuner.ops import Workload, get_operator
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.norm import RowsTemplate, blocks_of
from tuner.schedules.common.tiling import extents

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class CpuRowsConfig(Config):
    vectors: int = knob(1, 2, 4, 8)  # each has partial totals of its own
    parallel: bool = knob(False, True)  # over rows, or over parts of a lone vector
    prefetch: bool = knob(False, True)  # of the next row


class CpuRows(RowsTemplate[CpuRowsConfig]):
    family = "cpu"
    summary = "vectorised passes over each row, while it is in cache"
    targets = ("cpu",)
    config_type = CpuRowsConfig
    sources = (
        __name__,
        "tuner.schedules.cpu.simd.polynomials",
        "tuner.schedules.cpu.simd.prefetch",
        "tuner.schedules.cpu.simd.reduction",
        "tuner.schedules.common.edges",
        "tuner.schedules.toolchain.linker",
        *RowsTemplate.shared_parts,
    )
    packages = ("apache-tvm",)

    def waste(self, config: CpuRowsConfig, workload: Workload, device: Device) -> str | None:
        if config.parallel and device.units == 1:
            return "there is one thread"
        if config.prefetch and extents(workload)[0] == 1:
            return "there is no next row"
        if config.vectors > 1 and config.vectors * vector_lanes(device) > extents(workload)[1]:
            return "the row is too short for any of it to be vectorised"
        return None

    def features(
        self, config: CpuRowsConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (rows, width), op = extents(workload), get_operator(self.op)
        span = config.vectors * vector_lanes(device)
        tail = width % span / width  # is not vectorised
        arithmetic = op.flops(workload) * (tail + 1 / vector_lanes(device)) / 4000
        alone_us = arithmetic * (1 + 1 / config.vectors) + rows * span / 500
        parts = device.units if len(workload.shape) == 1 else min(device.units, rows)
        return {"estimate_us": 1 + (1.5 + alone_us / parts if config.parallel else alone_us)}

    def variant(self, workload: Workload, device: Device) -> Mapping[str, Any]:
        return {**super().variant(workload, device), "threads": device.units}

    def trace(self, config: CpuRowsConfig, workload: Workload, device: Device) -> PrimFunc:
        from tvm import s_tir

        from tuner.schedules.common import edges
        from tuner.schedules.cpu.simd import polynomials as elementary, prefetch
        from tuner.schedules.cpu.simd.reduction import vectorise_reduction

        sch = s_tir.Schedule(get_operator(self.op).declare(workload))
        row, span = sch.get_sblock("row"), config.vectors * vector_lanes(device)
        lone = len(workload.shape) == 1
        for name, block in list(blocks_of(sch, row)):
            if name.startswith("reduce"):
                parts = device.units if config.parallel and lone else 1
                vectorise_reduction(sch, block, span, parts)
            elif name in ("add", "keep", "result"):
                step, lane = sch.split(sch.get_loops(block)[0], [None, span])
                sch.vectorize(lane)
                edges.mark(sch, lane)
                if name == "result" and config.prefetch:
                    prefetch.mark(sch, step, span)
        if config.parallel and not lone:
            sch.parallel(sch.get_loops(row)[0])
        func = sch.mod["main"]
        func = prefetch.next_row(func, func.params[0], sch.get(row).iter_vars[0].var)
        return elementary.expanded(edges.split_edges(func))
