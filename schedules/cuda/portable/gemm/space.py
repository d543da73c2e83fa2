"""The portable GEMMs' spaces: tensor cores through wmma for 16-bit types, plain FMAs for others."""

from typing import ClassVar, TypeVar

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES, LOW_PRECISION
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.gemm import GemmTemplate, splits_pairs, tile_features
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.gemm.config import FRAGMENT, BlockTile, SimtConfig, WmmaConfig
from tuner.schedules.device import Device
from tuner.schedules.template import Features

B = TypeVar("B", bound=BlockTile)


class PortableGemm(PortableTemplate[B], GemmTemplate[B]):
    """What the two forms share: one block per tile, staged through shared memory, any shape."""

    needs_alignment = True
    last_resort = True  # on sm_90 it is several times slower than wgmma, and slow to compile
    dtypes: ClassVar[tuple[str, ...]]
    unpacks: ClassVar[bool] = False  # whether it takes a sparse weight, of any type
    multiply_adds: ClassVar[int]  # an SM's peak per cycle
    shared_reads: ClassVar[int]  # elements per cycle, broadcasts included

    def applies(self, workload: Workload, device: Device) -> bool:
        is_taken = self.unpacks if spec_of(workload).in_blocks else workload.dtype in self.dtypes
        return super().applies(workload, device) and is_taken

    def flaw(self, config: B, workload: Workload, device: Device) -> str | None:
        m, n, _ = mnk(workload)
        if not 32 <= config.threads <= 256:
            return "a block needs one to eight warps, which leaves each thread 255 registers"
        if config.shared_bytes > device.shared_bytes:
            return "the tiles do not fit in shared memory"
        if min(config.tile_m, config.tile_n) * config.tile_k < config.threads:
            return "a tile has fewer elements than the block has threads to load them"
        if ceil_div(m, config.tile_m) >= 2**31 or ceil_div(n, config.tile_n) >= 2**16:
            return "a grid has fewer than 2^31 blocks along M, and 2^16 along N"
        return None

    def waste(self, config: B, workload: Workload, device: Device) -> str | None:
        tiles = (config.tile_m, config.tile_n, config.tile_k)
        for tile, size in zip(tiles, mnk(workload), strict=True):
            if half_padding(tile, size, FRAGMENT):
                return "half of the tile is padding"
        if (config.tile_m + config.tile_n) * config.tile_k > 128 * config.threads:
            return "each thread would hold over 128 elements in flight, and spill"
        return None

    def features(self, config: B, workload: Workload, device: Device) -> Features:
        itemsize = DTYPES[workload.dtype].itemsize
        features = tile_features(workload, config.tile_m, config.tile_n, device.units)
        resident = min(device.shared_bytes // config.shared_bytes, 512 // config.threads)
        work = config.tile_m * config.tile_n * config.tile_k
        load = (config.tile_m + config.tile_n) * config.tile_k * itemsize / 40
        step = slowest(work / self.multiply_adds, work / config.reuse / self.shared_reads, load)
        # Nothing is prefetched, so only other resident blocks hide a load's latency.
        step += 900 / min(resident, features["waves"])
        cycles = features["waves"] * ceil_div(mnk(workload)[2], config.tile_k) * step
        memory_us = get_operator(self.op).traffic(workload) / 2e6
        return features | {
            "threads": config.threads,
            "shared_bytes": config.shared_bytes,
            "resident_blocks": resident,
            "register_reuse": config.reuse,
            "estimate_us": 3 + slowest(cycles / 1600, memory_us),
        }


class WmmaGemm(PortableGemm[WmmaConfig]):
    name = "cuda.gemm_wmma"
    summary = "fp16 and bf16 on tensor cores, any shape"
    kernel_function = "trace_wmma"
    dtypes = ("fp16", "bf16")
    # That pass would give the accumulators an operand's buffer, whose type wmma's store refuses.
    pass_config: ClassVar = {"tirx.disable_storage_rewrite": True}
    multiply_adds = 800
    shared_reads = 64

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and spec_of(workload).w_parts == 1


class SimtGemm(PortableGemm[SimtConfig]):
    name = "cuda.gemm_simt"
    summary = "fp32, low-precision and sparse operands in fp32 or int32, any shape"
    kernel_function = "trace_simt"
    dtypes = ("fp32", *LOW_PRECISION)
    unpacks = True
    multiply_adds = 100
    shared_reads = 40

    def flaw(self, config: SimtConfig, workload: Workload, device: Device) -> str | None:
        return super().flaw(config, workload, device) or splits_pairs(workload, config.thread_n)


TEMPLATES = [WmmaGemm(), SimtGemm()]
