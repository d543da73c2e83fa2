"""The space of Hopper's grouped products and experts."""

import math
from typing import ClassVar

from tuner.ops import Workload, operators_of
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import MOST_INT8_K
from tuner.ops.moe.op import Experts, experts_hit
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.experts.config import (
    MOST_GROUPS,
    ExpertsConfig,
    UnswappedConfig,
    as_gemm,
)
from tuner.schedules.cuda.sm90.experts.scratch import matrices
from tuner.schedules.cuda.sm90.gemm.base import MainloopTraits, traits_for
from tuner.schedules.device import Device
from tuner.schedules.template import Features


def traits_of(workload: Workload) -> MainloopTraits:
    return traits_for(as_gemm(ExpertsSpec.of(workload)))


class HopperExperts(base.HopperTemplate[ExpertsConfig]):
    summary = "rows sorted by expert, on the GEMM's main loops under a scheduler of groups"
    needs: ClassVar[tuple[str, ...]] = ("pdl", "tma", "wgmma")

    def __init__(self, operator: Experts) -> None:
        self.operator, self.op, self.name = (
            operator,
            operator.name,
            f"{self.family}.{operator.name}",
        )

    def applies(self, workload: Workload, device: Device) -> bool:
        spec, rows = ExpertsSpec.of(workload), self.operator.rows(workload)
        widths = [size for _, size in workload.sizes[-2:]]
        # An MMA tile of an up must lie in one block of scales.
        is_split = spec.w_scale == "block" and self.op == "moe" and widths[1] % 64
        return (
            super().applies(workload, device)
            and spec.dtype != "fp32"
            and self.operator.count(workload) <= MOST_GROUPS
            and not any(width * DTYPES[spec.w_dtype].itemsize % TMA_ALIGNMENT for width in widths)
            and not is_split
            and (spec.w_dtype != "int8" or max(widths) <= MOST_INT8_K)
            and (rows + 8 * MOST_GROUPS) * ceil_div(max(widths), 8) <= base.MAX_SIZE
        )

    def flaw(self, config: ExpertsConfig, workload: Workload, device: Device) -> str | None:
        if config.shared_bytes(traits := traits_of(workload)) > device.shared_bytes:
            return "the stages do not fit in shared memory"
        if config.registers(traits) > 232:
            return "the accumulators do not fit in registers"
        if config.cluster_m > device.units:
            return "each block of a cluster needs an SM"
        return None

    def waste(self, config: ExpertsConfig, workload: Workload, device: Device) -> str | None:
        op = self.operator
        if half_padding(config.tile_m, workload.sizes[0][1], 16):
            return "half of the tile would hold any expert's rows"
        if config.gathers and self.op != "moe":
            return "its rows are already in groups"
        is_tall = op.rows(workload) > op.count(workload) * config.tile_m
        is_large = config.consumers > 1 and config.accumulators[1] > 64
        if config.cluster_m > 1 and not (is_tall and is_large):
            return "a cluster is for groups that fill several large tiles"
        if config.evict_w and op.rows(workload) > op.count(workload) * 512:
            return "another row of tiles still needs w"
        return None

    def features(self, config: ExpertsConfig, workload: Workload, device: Device) -> Features:
        op, traits, spec = self.operator, traits_of(workload), ExpertsSpec.of(workload)
        rows, slots = op.rows(workload), config.slots(traits, device)
        groups, sharing = experts_hit(rows, op.count(workload)), config.blocks(traits)
        height = config.tile_m * config.cluster_m
        bands = max(rows / height + groups * 0.3, groups)  # a group's last is partly empty
        *shared, own = traits.stage_cycles(*config.accumulators, config.consumers)
        own_bytes = traits.stage_bytes(config.tile_m, config.tile_n // config.cluster_m)
        loading = own_bytes / (0.6 * base.L2_BYTES_PER_CYCLE)  # while all SMs load at once
        waiting = base.LOAD_CYCLES / (config.stages - 1)
        step = slowest(*(cycles * sharing for cycles in (*shared, loading)), own, waiting)
        store, products = config.tile_m * 12 + 300, [*op.matrices(workload).values()]
        waves = [math.ceil(bands * ceil_div(n, config.tile_n) / slots) for n, _ in products]
        columns = traits.loaded_bytes // DTYPES[spec.w_dtype].itemsize
        cycles = sum(
            count * (ceil_div(k, columns) * step + store)
            for count, (_, k) in zip(waves, products, strict=True)
        )
        is_spread = self.op == "moe" and not config.gathers
        copies = 2 * rows * products[0][1] * DTYPES[spec.w_dtype].itemsize * is_spread
        memory_us = op.traffic(workload) / base.MEMORY_BYTES_PER_US
        launches_us = base.launch_us(config.early_start) * (len(products) ** 2 + spec.scaled)
        launches_us += copies / base.MEMORY_BYTES_PER_US
        return {
            "waves": sum(waves),
            "tile_waste": 1 - rows / (bands * height),
            "estimate_us": launches_us + slowest(cycles / base.CYCLES_PER_US, memory_us),
        }

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "sms": device.units}

    def scratch_bytes(
        self, config: ExpertsConfig, workload: Workload, device: Device
    ) -> int | None:
        held = matrices(self.op, ExpertsSpec.of(workload), [*workload.shape.values()]).values()
        return sum(DTYPES[dtype].itemsize * m * n for dtype, m, n in held) or None


class HopperUnswappedExperts(HopperExperts):
    summary = "the same for tall groups in block fp8, with x on the accumulators' rows"
    config_type = UnswappedConfig

    def __init__(self, operator: Experts) -> None:
        super().__init__(operator)
        self.name = f"hopper.unswapped_{operator.name}"

    def applies(self, workload: Workload, device: Device) -> bool:
        spec = ExpertsSpec.of(workload)
        is_plain = not (spec.sparse or spec.bias or spec.interleaved)
        return spec.w_scale == "block" and is_plain and super().applies(workload, device)

    def waste(self, config: ExpertsConfig, workload: Workload, device: Device) -> str | None:
        op = self.operator
        if op.rows(workload) < op.count(workload) * config.tile_m // 2:
            return "half of a group's tile would be padding"
        return super().waste(config, workload, device)


TEMPLATES = [
    kind(op) for kind in (HopperExperts, HopperUnswappedExperts) for op in operators_of(Experts)
]
