"""The space of Hopper's grouped products and experts."""

import math

from tuner.ops import Workload, operators_of
from tuner.ops.moe.op import Experts, experts_hit
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.experts.config import MOST_GROUPS, ExpertsConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features


class HopperExperts(base.HopperTemplate[ExpertsConfig]):
    summary = "rows sorted by expert, on the GEMM's main loop under a scheduler of groups"
    needs = ("pdl", "tma", "wgmma")

    def __init__(self, operator: Experts) -> None:
        self.operator, self.op, self.name = operator, operator.name, f"hopper.{operator.name}"

    def _products(self, workload: Workload) -> list[tuple[int, int]]:
        """The N and the K of each."""
        weights = (own for own in self.operator.inputs(workload) if own.weight)
        return [(own.shape[1], own.shape[2]) for own in weights]

    def applies(self, workload: Workload, device: Device) -> bool:
        spec, rows = ExpertsSpec.of(workload), self.operator.rows(workload)
        widths = [size for _, size in workload.sizes[-2:]]
        return (
            super().applies(workload, device)
            and spec.dtype != "fp32"
            and not spec.transposed
            and self.operator.count(workload) <= MOST_GROUPS
            and not any(width % 8 for width in widths)
            and (rows + MOST_GROUPS) * ceil_div(max(widths), 8) <= base.MAX_SIZE
        )

    def flaw(self, config: ExpertsConfig, workload: Workload, device: Device) -> str | None:
        if config.shared_bytes > device.shared_bytes:
            return "the stages do not fit in shared memory"
        return None

    def waste(self, config: ExpertsConfig, workload: Workload, device: Device) -> str | None:
        if half_padding(config.tile_m, workload.sizes[0][1], 16):
            return "half of the tile would hold any expert's rows"
        return None

    def features(self, config: ExpertsConfig, workload: Workload, device: Device) -> Features:
        rows, slots = self.operator.rows(workload), config.slots(device)
        groups = experts_hit(rows, self.operator.count(workload))
        bands = max(rows / config.tile_m + groups / 2, groups)  # a group's last is half empty
        step = slowest(
            config.tile_m * config.tile_n / 32 * slots / device.units,
            config.stage_bytes / base.L2_BYTES_PER_CYCLE * slots / device.units,
            base.LOAD_CYCLES / (config.stages - 1),
        )
        store, products = config.tile_m * 12 + 300, self._products(workload)
        waves = [math.ceil(bands * ceil_div(n, config.tile_n) / slots) for n, _ in products]
        cycles = sum(
            own * (ceil_div(2 * k, ROW_BYTES) * step + store)
            for own, (_, k) in zip(waves, products, strict=True)
        )
        memory_us = self.operator.traffic(workload) / base.MEMORY_BYTES_PER_US
        launches_us = base.launch_us(config.early_start) * len(products) ** 2
        return {
            "waves": sum(waves),
            "tile_waste": 1 - rows / (bands * config.tile_m),
            "estimate_us": launches_us + slowest(cycles / base.CYCLES_PER_US, memory_us),
        }

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "sms": device.units}

    def scratch_bytes(
        self, config: ExpertsConfig, workload: Workload, device: Device
    ) -> int | None:
        """For each slot: its token's x and then its result, its inner values, and its place."""
        if self.op != "moe":
            return None
        _, experts, _, hidden, inner = workload.shape.values()
        return self.operator.rows(workload) * (2 * hidden + 2 * inner + 4) + 4 * experts


TEMPLATES = [HopperExperts(op) for op in operators_of(Experts)]
