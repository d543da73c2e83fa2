"""The CPU GEMM's space: a register tile inside packed cache blocks, one block of y per task."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import Workload
from tuner.ops.gemm.op import mnk
from tuner.schedules.cpu.gemm.base import CpuGemmTemplate
from tuner.schedules.device import Device, vector_lanes, vector_registers
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, oversized, tile_features

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class CpuGemmConfig(Config):
    """Vectors run along one side of y. That side's operand is transposed while it is packed."""

    vector_axis: str = knob("m", "n")
    rows: int = knob(1, 2, 4, 6, 8, 12)  # of the register tile: one broadcast value each
    vectors: int = knob(1, 2, 3, 4)  # in each of its rows
    row_tiles: int = knob(1, 4, 8, 16, 32, 64)  # register tiles in a task's block
    vector_tiles: int = knob(1, 2, 4, 8)
    tile_k: int = knob(32, 128, 256, 512)

    def block(self, device: Device) -> tuple[int, int]:
        """A task's block of y: its extent across the vectors, and along them."""
        return self.rows * self.row_tiles, self.vectors * vector_lanes(device) * self.vector_tiles

    def tile(self, device: Device) -> tuple[int, int]:
        """The same block as (tile_m, tile_n)."""
        across, along = self.block(device)
        return (across, along) if self.vector_axis == "n" else (along, across)

    def working_bytes(self, device: Device) -> int:
        """Both packed operands and the sums."""
        across, along = self.block(device)
        return 4 * ((across + along) * self.tile_k + across * along)


class CpuGemm(CpuGemmTemplate[CpuGemmConfig]):
    name = "cpu.gemm"
    summary = "any type, widened to fp32 or int32 while both operands are packed"
    config_type = CpuGemmConfig
    sources = (
        __name__,
        "tuner.ops.weights.sparse.patterns",
        "tuner.ops.weights.sparse.format",
        "tuner.schedules.cpu.gemm.blocked.kernel",
        "tuner.schedules.cpu.simd.packing",
        *CpuGemmTemplate.shared_parts,
    )

    def flaw(self, config: CpuGemmConfig, workload: Workload, device: Device) -> str | None:
        if (config.rows + 1) * config.vectors + 1 > vector_registers(device):
            return "the sums, a row of vectors and a broadcast value do not fit in registers"
        return None

    def waste(self, config: CpuGemmConfig, workload: Workload, device: Device) -> str | None:
        m, n, k = mnk(workload)
        across, along = config.block(device)
        across_size, along_size = (m, n) if config.vector_axis == "n" else (n, m)
        if config.rows * config.vectors < 8 and across_size >= 8 and along_size >= 64:
            return "fewer than eight independent sums cannot keep two FMA pipes full"
        if config.working_bytes(device) > 1536 << 10:
            return "the block does not stay in a core's L2"
        if across > 1 and oversized(across, across // 4, across_size):
            return "the block is mostly padding"
        if along > vector_lanes(device) and oversized(along, along // 2, along_size):
            return "the block is mostly padding"
        if config.tile_k > 32 and oversized(config.tile_k, config.tile_k // 4, k):
            return "the block is mostly padding"
        return None

    def features(
        self, config: CpuGemmConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        features = tile_features(workload, *config.tile(device), device.units)
        across, along = config.block(device)
        sums, lanes = config.rows * config.vectors, vector_lanes(device)
        # Cycles for one step of K: two FMAs or two loads a cycle, four cycles from FMA to FMA.
        step = max(sums, config.rows + config.vectors, 8) / 2 + 0.5
        multiply = config.row_tiles * config.vector_tiles * (step * config.tile_k + 2 * sums + 20)
        pack = config.tile_k * (along * 1.2 + across * 3 / lanes)
        store = across * along * (1.5 if config.vector_axis == "m" else 3 / lanes)
        cycles = ceil_div(mnk(workload)[2], config.tile_k) * (multiply + pack) + store
        return features | {
            "register_sums": sums,
            "working_bytes": config.working_bytes(device),
            "pack_share": pack / (multiply + pack),
            "estimate_us": 2 + features["waves"] * cycles / 3500,
        }

    def trace(self, config: CpuGemmConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cpu.gemm.blocked.kernel import schedule

        return schedule(config, workload, device)
