"""The Hopper GEMM's space."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.dtypes import DTYPES
from tuner.ops.gemm import mnk
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob
from tuner.schedules.template import GeneratedTemplate, is_contiguous
from tuner.schedules.tiling import ceil_div, oversized, slowest, tile_features

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

TILE_K = 64  # one 128-byte swizzle row of 16-bit elements
TMA_ALIGNMENT = 16  # bytes, for a matrix's address and for its row stride
MAX_SIZE = 2**31 - 1024  # TMA coordinates are int32, and a cluster reaches up to 1024 past the edge
STAGES = (3, 4, 5, 6, 7, 8, 10, 12, 16)


@dataclass(frozen=True)
class HopperGemmConfig(Config):
    tile_m: int = knob(64, 128, 256)
    tile_n: int = knob(*range(16, 257, 16))
    stages: int = knob(*STAGES)
    cluster_m: int = knob(1, 2)  # blocks stacked along M; they share a tile of w by multicast
    cluster_n: int = knob(1, 2, 4)  # blocks side by side along N; they share a tile of x
    # Rasterisation: this many rows of clusters go down each column before the next column starts,
    # so that tiles in flight together share their operands in L2.
    group: int = knob(1, 4, 8, 16)

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply."""
        return min(self.tile_m // 64, 2)

    @property
    def store_n(self) -> int:
        """Columns in one store of the epilogue."""
        return math.gcd(self.tile_n, 64)

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * TILE_K * 2

    @property
    def shared_bytes(self) -> int:
        """Two barriers go with each stage; each consumer warp has two slots of 16 rows of y."""
        return self.stages * (self.stage_bytes + 16) + self.consumers * 128 * self.store_n * 2


class HopperGemm(GeneratedTemplate[HopperGemmConfig]):
    name = "hopper.gemm"
    op = "gemm"
    summary = "sm_90, fp16 and bf16: persistent, warp-specialised, TMA and wgmma"
    targets = ("cuda",)
    config_type = HopperGemmConfig
    pipeline = "tirx"
    sources = (
        __name__,
        "tuner.schedules.hopper.epilogue",
        "tuner.schedules.hopper.gemm_kernel",
        "tuner.schedules.hopper.ring",
        "tuner.schedules.hopper.scheduler",
        "tuner.schedules.hopper.tma",
        "tuner.schedules.hopper.wgmma",
        "tuner.schedules.toolchain.build",
        "tuner.schedules.toolchain.nvrtc",
    )
    packages = ("apache-tvm", "nvrtc")

    def applies(self, workload: Workload, device: Device) -> bool:
        m, n, k = mnk(workload)
        return (
            device.capability == 90
            and workload.dtype in ("fp16", "bf16")
            and n * 2 % TMA_ALIGNMENT == 0
            and k * 2 % TMA_ALIGNMENT == 0
            and max(m, n, k, ceil_div(m, 64) * ceil_div(n, 16)) <= MAX_SIZE
        )

    def flaw(self, config: HopperGemmConfig, workload: Workload, device: Device) -> str | None:
        if config.tile_m * config.tile_n > 256 * 192:
            return "the sums do not fit in registers"
        if config.shared_bytes > device.shared_bytes:
            return "the stages do not fit in shared memory"
        if config.cluster > device.units:
            return "the device has fewer SMs than one cluster"
        return None

    def waste(self, config: HopperGemmConfig, workload: Workload, device: Device) -> str | None:
        m, n, _ = mnk(workload)
        rows = ceil_div(m, config.tile_m * config.cluster_m)
        columns = ceil_div(n, config.tile_n * config.cluster_n)
        spare = device.shared_bytes - config.shared_bytes
        if sum(s > config.stages for s in STAGES) > 1 and spare > 0.4 * device.shared_bytes:
            return "one block holds the SM, so shared memory left idle hides no latency"
        if config.cluster > 4:
            return "a GPC's 16 or 18 SMs hold too few clusters of eight"
        if config.tile_m > 64 and oversized(config.tile_m, config.tile_m // 2, m):
            return "half of the tile is padding"
        if config.tile_n > 16 and oversized(config.tile_n, config.tile_n - 16, n):
            return "a narrower tile covers N"
        if (
            m <= (config.cluster_m - 1) * config.tile_m
            or n <= (config.cluster_n - 1) * config.tile_n
        ):
            return "a block of every cluster would lie outside y"
        one_wave = rows * columns <= device.units // config.cluster
        if config.group > 1 and (one_wave or rows <= config.group // 2 - (config.group == 4)):
            return "a smaller group puts the same tiles in flight together"
        return None

    def features(
        self, config: HopperGemmConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        m, n, k = mnk(workload)
        span_m, span_n = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        # Clusters do not cross GPCs, whose leftover SMs fit no cluster of four.
        slots = max(int(device.units * (0.92 if config.cluster == 4 else 1)) // config.cluster, 1)
        features = tile_features(workload, span_m, span_n, slots)
        rows, columns = ceil_div(m, span_m), ceil_div(n, span_n)

        # Cycles for one stage: in the tensor cores, in shared memory, from L2, and in latency.
        slabs = config.tile_m // 64
        loaded = (config.tile_m / config.cluster_n + config.tile_n / config.cluster_m) * 128
        step = slowest(
            slabs * config.tile_n * 2,
            slabs * (64 + config.tile_n) * 1.3,
            loaded / 48,
            1300 / (config.stages - 1),
        )
        store = config.tile_m * config.tile_n / 8 / math.sqrt(config.store_n / 16)
        cycles = features["waves"] * (ceil_div(k, TILE_K) * step + store + 300)

        # Each wave reads its own rows of x and w from memory, unless L2 holds them all.
        height = min(max(config.group, slots / columns), rows, slots)
        wave_bytes = (height * span_m + min(slots / height, columns) * span_n) * k * 2
        least = get_operator(self.op).traffic(workload)
        traffic = (
            least if least < device.cache_bytes else max(features["waves"] * wave_bytes, least)
        )
        return features | {
            "shared_bytes": config.shared_bytes,
            "store_n": config.store_n,
            "traffic": traffic / least,
            "estimate_us": 3 + slowest(cycles / 1600, traffic / 2.9e6),
        }

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if misalignment:
            return False
        if operand.name not in ("x", "w") or operand.shape[0] == 1:
            return is_contiguous(operand.shape, strides)
        row, column = strides
        row_bytes = row * DTYPES[operand.dtype].itemsize
        return column == 1 and operand.shape[1] <= row < 2**31 and row_bytes % TMA_ALIGNMENT == 0

    def variant(self, workload: Workload, device: Device) -> Mapping[str, Any]:
        return {**super().variant(workload, device), "sms": device.units}

    def cuda_arch(self, device: Device) -> str:
        return "sm_90a"

    def trace(self, config: HopperGemmConfig, workload: Workload, device: Device) -> PrimFunc:
        from tuner.schedules.hopper.gemm_kernel import trace

        return trace(config, workload, device.units)
