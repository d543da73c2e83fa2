"""The portable GEMMs' spaces: tensor cores through wmma for 16-bit types, plain FMAs for others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES, NARROW
from tuner.ops.gemm.op import mnk
from tuner.ops.gemm.options import spec_of
from tuner.schedules.device import Device
from tuner.schedules.common.gemm import GemmTemplate
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.tiling import ceil_div, oversized, slowest, tile_features

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

FRAGMENT = 16  # every side of a wmma tile
ROW_PADDING = 16  # bytes after each row in shared memory, which spread rows over the banks


@dataclass(frozen=True)
class BlockTile(Config):
    """A thread block's tile of y, and how much of K it holds in shared memory at a time."""

    tile_m: int = knob(16, 32, 64, 128)
    tile_n: int = knob(16, 32, 64, 128)
    tile_k: int = knob(16, 32, 64, 128)

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        raise NotImplementedError

    @property
    def reuse(self) -> float:
        """Multiply-adds for each element that is read from shared memory."""
        raise NotImplementedError


@dataclass(frozen=True)
class WmmaConfig(BlockTile):
    warp_m: int = knob(16, 32, 64)  # a warp's part of the tile
    warp_n: int = knob(16, 32, 64)

    @property
    def threads(self) -> int:
        return 32 * (self.tile_m // self.warp_m) * (self.tile_n // self.warp_n)

    @property
    def shared_bytes(self) -> int:
        operands = (self.tile_m + self.tile_n) * (self.tile_k * 2 + ROW_PADDING)
        return operands + self.tile_m * (self.tile_n * 4 + ROW_PADDING)

    @property
    def reuse(self) -> float:
        return self.warp_m * self.warp_n / (self.warp_m + self.warp_n)


@dataclass(frozen=True)
class SimtConfig(BlockTile):
    thread_m: int = knob(1, 2, 4, 8)  # a thread's part of the tile
    thread_n: int = knob(1, 2, 4, 8)

    @property
    def threads(self) -> int:
        return (self.tile_m // self.thread_m) * (self.tile_n // self.thread_n)

    @property
    def shared_bytes(self) -> int:
        return self.tile_k * ((self.tile_m + self.tile_n) * 4 + 2 * ROW_PADDING)

    @property
    def reuse(self) -> float:
        return self.thread_m * self.thread_n / (self.thread_m + self.thread_n)


B = TypeVar("B", bound=BlockTile)


class PortableGemm(GemmTemplate[B]):
    """What the two forms share: one block per tile, staged through shared memory, any shape."""

    targets = ("cuda",)
    last_resort = True  # on sm_90 it is several times slower than wgmma, and slow to compile
    sources = (
        __name__,
        "tuner.ops.tir.expressions",
        "tuner.ops.gemm.declaration",
        "tuner.ops.weights.sparse.patterns",
        "tuner.ops.weights.sparse.format",
        "tuner.schedules.cuda.portable.gemm.kernel",
        "tuner.schedules.cuda.portable.gemm.wmma",
        "tuner.schedules.common.edges",
        "tuner.schedules.common.gemm",
        "tuner.schedules.toolchain.build",
        "tuner.schedules.toolchain.nvrtc",
    )
    packages = ("apache-tvm", "nvrtc")
    dtypes: ClassVar[tuple[str, ...]]
    unpacks: ClassVar[bool] = False  # a sparse weight of any type, as it loads it
    multiply_adds: ClassVar[int]  # an SM's peak per cycle
    shared_reads: ClassVar[int]  # elements per cycle, broadcasts included

    def applies(self, workload: Workload, device: Device) -> bool:
        sparse = spec_of(workload).sparse
        return device.capability >= 80 and (
            self.unpacks if sparse else workload.dtype in self.dtypes
        )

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
            if tile > FRAGMENT and oversized(tile, tile // 2, size):
                return "half of the tile is padding"
        if (config.tile_m + config.tile_n) * config.tile_k > 128 * config.threads:
            return "each thread would hold over 128 elements in flight, and spill"
        return None

    def features(self, config: B, workload: Workload, device: Device) -> Mapping[str, float]:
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
    summary = "sm_80 or later, fp16 and bf16 on tensor cores, any shape"
    config_type = WmmaConfig
    dtypes = ("fp16", "bf16")
    # That pass would give the fp32 sums an operand's buffer, whose type wmma's store then refuses.
    pass_config: ClassVar = {"tirx.disable_storage_rewrite": True}
    multiply_adds = 800
    shared_reads = 64

    def trace(self, config: WmmaConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.portable.gemm.kernel import schedule_wmma

        return schedule_wmma(config, workload)


class SimtGemm(PortableGemm[SimtConfig]):
    name = "cuda.gemm_simt"
    summary = "sm_80 or later, fp32, narrow and sparse operands in fp32 or int32, any shape"
    config_type = SimtConfig
    dtypes = ("fp32", *NARROW)
    unpacks = True
    multiply_adds = 100
    shared_reads = 40

    def trace(self, config: SimtConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.cuda.portable.gemm.kernel import schedule_simt

        return schedule_simt(config, workload)
