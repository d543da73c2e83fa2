"""The space of the Hopper GEMM for few rows: swapped operands, and K split over a cluster."""

from tuner.ops import Workload, get_operator
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.gemm import tile_features
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gemm.base import (
    HopperGemmTemplate,
    MainloopTraits,
    steps_of,
    traits_of,
)
from tuner.schedules.cuda.sm90.gemm.narrow.config import TILE_ROWS, NarrowGemmConfig
from tuner.schedules.cuda.sm90.gemm.sparse import SparseWeights
from tuner.schedules.device import Device
from tuner.schedules.template import Features


def _tile_rows(traits: MainloopTraits) -> list[int]:
    is_plain = not (traits.blocked or traits.dequantizes or traits.sparse)
    return [rows for rows in TILE_ROWS if is_plain or rows.bit_count() == 1]


class NarrowGemm(HopperGemmTemplate[NarrowGemmConfig]):
    name = "hopper.narrow_gemm"
    summary = "few rows: swapped operands and deterministic split-K"

    def flaw(self, config: NarrowGemmConfig, workload: Workload, device: Device) -> str | None:
        spec, traits = spec_of(workload), traits_of(workload)
        if spec.in_blocks and spec.w_parts == 2 and config.tile_n != 128:
            return "a tile needs a block of each of the two weights"
        most = 128 if traits.promotes else 208 if traits.expands and config.tile_n > 64 else 256
        if config.tile_m > most:
            return "the accumulators do not fit in registers"
        if config.tile_m not in _tile_rows(traits):
            return "scales, conversions and sparse tiles need a power of two of rows"
        if config.shared_bytes(traits) > device.shared_bytes:
            return "the stages do not fit in shared memory"
        if config.partial_bytes > traits.operand_bytes(config.stages, config.tile_m, config.tile_n):
            return "the partial sums do not fit in the stages' place"
        if config.split_k > min(steps_of(workload), device.units):
            return "each block of a cluster needs an SM, and a k-tile"
        return None

    def waste(self, config: NarrowGemmConfig, workload: Workload, device: Device) -> str | None:
        m, n, _ = mnk(workload)
        tiles = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        steps = ceil_div(steps_of(workload), config.split_k)
        traits = traits_of(workload)
        lower = (rows for rows in _tile_rows(traits) if rows < config.tile_m)
        if any(ceil_div(m, rows) == ceil_div(m, config.tile_m) for rows in lower):
            return "as many lower tiles are enough"
        is_paired = traits.expands and spec_of(workload).w_parts == 2
        alone = is_paired or (traits.sparse and traits.blocked)  # no other template takes these
        if m > config.tile_m and (config.tile_m < 64 or (m > 4 * config.tile_m and not alone)):
            return "each row of tiles reads all of w again, with no multicast"
        if config.split_k > 1 and tiles * (config.split_k - 1) >= 4 * device.units:
            return "a smaller split already gives each SM four blocks"
        if config.stages > 3 and config.stages > 2 * steps * traits.parts(config.tile_m):
            return "half of the stages would never be filled"
        if config.evict_w and m > config.tile_m:
            return "another row of tiles still needs w"
        return None

    def features(self, config: NarrowGemmConfig, workload: Workload, device: Device) -> Features:
        (m, n, _), traits = mnk(workload), traits_of(workload)
        resident = config.resident(traits, device)
        slots = max(device.units * resident // config.split_k, 1)
        features = tile_features(workload, config.tile_m, config.tile_n, slots)
        blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n) * config.split_k
        per_sm = ceil_div(blocks, base.usable_sms(device.units, config.split_k))
        in_flight = traits.in_flight(config.stages, config.tile_m) * min(resident, per_sm)
        warpgroups = config.tile_n // 64 * (min(resident, per_sm) if traits.expands else 1)
        step = slowest(
            *traits.stage_cycles(config.tile_n, config.tile_m, warpgroups),
            traits.stage_bytes(config.tile_m, config.tile_n) / base.L2_BYTES_PER_CYCLE,
            base.LOAD_CYCLES / in_flight,
        )
        reduce = config.partial_bytes / (16 if config.split_k > 1 else 32)
        cycles = per_sm * (ceil_div(steps_of(workload), config.split_k) * step + reduce) + 300
        memory_us = get_operator(self.op).traffic(workload) / base.MEMORY_BYTES_PER_US
        busy_us = slowest(cycles / base.CYCLES_PER_US, memory_us)
        tile_bytes = config.tile_n * traits.w_bytes
        return features | {
            "shared_bytes": config.shared_bytes(traits),
            "blocks_per_sm": blocks / device.units,
            "resident_blocks": resident,
            # With a slot to spare, the next call sets itself up while this one runs.
            "spare_slots": resident - per_sm,
            "bytes_in_flight": min(blocks, device.units) * in_flight * tile_bytes,
            "estimate_us": base.launch_us(config.early_start) + busy_us,
        }


class SparseNarrowGemm(SparseWeights, NarrowGemm):
    name = "hopper.sparse_narrow_gemm"
    summary = "sparse w, few rows: deterministic split-K on the sparse tensor cores"


class LowBitNarrowGemm(NarrowGemm):
    name = "hopper.lowbit_narrow_gemm"
    summary = "low-bit w, few rows: expanded in registers, with deterministic split-K"
    low_bit = True


TEMPLATES = [NarrowGemm(), SparseNarrowGemm(), LowBitNarrowGemm()]
