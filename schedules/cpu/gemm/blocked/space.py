"""The CPU GEMM's space: a register tile inside packed cache blocks, one block of y per task."""

from tuner.ops import Workload
from tuner.ops.gemm.options import mnk
from tuner.schedules.common.gemm import splits_pairs, tile_features
from tuner.schedules.common.tiling import ceil_div, oversized
from tuner.schedules.cpu.gemm.base import CpuGemmTemplate
from tuner.schedules.cpu.gemm.blocked.config import GemmConfig
from tuner.schedules.device import Device, vector_lanes, vector_registers
from tuner.schedules.template import Features


class CpuGemm(CpuGemmTemplate[GemmConfig]):
    name = "cpu.gemm"
    summary = "any type, dequantised to fp32 or int32 while both operands are packed"

    def flaw(self, config: GemmConfig, workload: Workload, device: Device) -> str | None:
        if (config.rows + 1) * config.vectors + 1 > vector_registers(device):
            return "the accumulators, a row of vectors and a broadcast do not fit in registers"
        return splits_pairs(workload, config.tile(device)[1])

    def waste(self, config: GemmConfig, workload: Workload, device: Device) -> str | None:
        m, n, k = mnk(workload)
        across, along = config.block(device)
        across_size, along_size = (m, n) if config.vector_axis == "n" else (n, m)
        if config.rows * config.vectors < 8 and across_size >= 8 and along_size >= 64:
            return "fewer than eight independent accumulators cannot keep two FMA pipes full"
        if config.working_bytes(device) > 1536 << 10:
            return "the block does not stay in a core's L2"
        if (
            (across > 1 and oversized(across, across // 4, across_size))
            or (along > vector_lanes(device) and oversized(along, along // 2, along_size))
            or (config.tile_k > 32 and oversized(config.tile_k, config.tile_k // 4, k))
        ):
            return "the block is mostly padding"
        return None

    def features(self, config: GemmConfig, workload: Workload, device: Device) -> Features:
        features = tile_features(workload, *config.tile(device), device.units)
        across, along = config.block(device)
        acc_count, lanes = config.rows * config.vectors, vector_lanes(device)
        # Cycles for one step of K: two FMAs or two loads a cycle, four cycles from FMA to FMA.
        step = max(acc_count, config.rows + config.vectors, 8) / 2 + 0.5
        tile = step * config.tile_k + 2 * acc_count + 20
        multiply = config.row_tiles * config.vector_tiles * tile
        pack = config.tile_k * (along * 1.2 + across * 3 / lanes)
        store = across * along * (1.5 if config.vector_axis == "m" else 3 / lanes)
        cycles = ceil_div(mnk(workload)[2], config.tile_k) * (multiply + pack) + store
        return features | {
            "register_sums": acc_count,
            "working_bytes": config.working_bytes(device),
            "pack_share": pack / (multiply + pack),
            "estimate_us": 2 + features["waves"] * cycles / 3500,
        }


TEMPLATES = [CpuGemm()]
