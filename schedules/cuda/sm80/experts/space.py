"""The space of grouped products and experts for sm_80 and later."""

import math
from typing import Any

from tuner.ops import Workload, operators_of
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.moe.op import Experts, experts_hit
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.portable.base import lacks_pdl
from tuner.schedules.cuda.sm80 import rates
from tuner.schedules.cuda.sm80.experts.config import GroupedConfig
from tuner.schedules.cuda.sm80.gemm import base
from tuner.schedules.cuda.sm90.base import launch_us
from tuner.schedules.cuda.sm90.experts.space import HopperExperts, traits_of
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class MultistageExperts(HopperExperts):
    family, yields_to, needs = "ampere", "wgmma", ("mma",)
    summary = "rows sorted by expert, on ampere.gemm's main loops"
    config_type: Any = GroupedConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        spec = ExpertsSpec.of(workload)
        return (
            super().applies(workload, device)
            and (spec.w_dtype != "fp8" or device.has("fp8"))
            and all(2 * math.prod(shape) <= base.REACH for shape in self._matrices(workload))
        )

    def _matrices(self, workload: Workload) -> list[tuple[int, int]]:
        """Those from which a tile may take any rows: x, and one expert's weights."""
        weights = [*self.operator.matrices(workload).values()]
        return [(workload.sizes[0][1], weights[0][1]), *weights]

    def flaw(self, config: Any, workload: Workload, device: Device) -> str | None:
        spec = ExpertsSpec.of(workload)
        is_gated = self.op == "moe" and spec.gated and not spec.interleaved
        own = base.block_flaw(config, traits_of(workload), device, is_gated)
        return own or lacks_pdl(config, device)

    def waste(self, config: Any, workload: Workload, device: Device) -> str | None:
        rows = self.operator.rows(workload) / self.operator.count(workload)
        if half_padding(config.tile_m, min(workload.sizes[0][1], math.ceil(4 * rows)), 8):
            return "half of the tile would hold nearly any expert's rows"
        if config.gathers and self.op != "moe":
            return "its rows are already in groups"
        return base.block_waste(config, rows)

    def features(self, config: Any, workload: Workload, device: Device) -> Features:
        op, traits, spec = self.operator, traits_of(workload), ExpertsSpec.of(workload)
        rows, products = op.rows(workload), [*op.matrices(workload).values()]
        groups, itemsize = experts_hit(rows, op.count(workload)), DTYPES[spec.w_dtype].itemsize
        bands = max(rows / config.tile_m + groups * 0.3, groups)  # a group's last is partly empty
        cycles = 0.0
        for n, k in products:
            per_sm = math.ceil(bands * ceil_div(n, config.tile_n) / device.units)
            steps = ceil_div(k * itemsize, traits.loaded_bytes)
            cycles += base.cycles(config, traits, device, per_sm, steps)
        copies = 2 * rows * products[0][1] * itemsize * (self.op == "moe" and not config.gathers)
        launches_us = launch_us(config.early_start) * (len(products) ** 2 + spec.scaled)
        memory_us = op.traffic(workload) / rates.MEMORY_BYTES_PER_US
        busy_us = slowest(cycles / rates.CYCLES_PER_US, memory_us)
        return {
            "resident_blocks": base.resident(config, traits, device),
            "tile_waste": 1 - rows / (bands * config.tile_m),
            "estimate_us": launches_us + copies / rates.MEMORY_BYTES_PER_US + busy_us,
        }


TEMPLATES = [MultistageExperts(op) for op in operators_of(Experts)]
