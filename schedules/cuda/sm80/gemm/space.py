"""The space of the GEMM for sm_80 and later."""

from typing import ClassVar

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.gemm import tile_features
from tuner.schedules.common.tiling import ceil_div, half_padding, slowest
from tuner.schedules.cuda.sm80 import rates
from tuner.schedules.cuda.sm80.gemm.base import REACH, block_flaw, block_waste, cycles, resident
from tuner.schedules.cuda.sm80.gemm.config import MultistageConfig
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gemm.base import HopperGemmTemplate, is_gated, steps_of, traits_of
from tuner.schedules.cuda.sm90.gemm.sparse import SparseWeights, windows_of
from tuner.schedules.device import Device
from tuner.schedules.template import Features, KernelFunction

_TALLEST = 256  # rows of a tile


class MultistageGemm(HopperGemmTemplate[MultistageConfig]):
    name, family = "ampere.gemm", "ampere"
    summary = "cp.async fills a pipeline of stages for mma.sync, with deterministic split-K"
    needs: ClassVar[tuple[str, ...]] = ("mma",)
    yields_to = "wgmma"

    def applies(self, workload: Workload, device: Device) -> bool:
        spec, (m, n, k) = spec_of(workload), mnk(workload)
        return (
            super().applies(workload, device)
            and spec.x_dtype not in ("fp32", "fp4")
            and m * ceil_div(n, 4) <= base.MAX_SIZE  # threads are int32
            and 2 * k * _TALLEST <= REACH
        )

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        is_near = len(strides) != 2 or operand.shape[0] == 1 or 2 * strides[0] * _TALLEST <= REACH
        is_taken = is_near or operand.name not in ("x", "w", "w_odd")
        return is_taken and super().takes_layout(operand, strides, misalignment)

    def flaw(self, config: MultistageConfig, workload: Workload, device: Device) -> str | None:
        own = block_flaw(config, traits_of(workload), device, is_gated(spec_of(workload)))
        return own or super().flaw(config, workload, device)

    def waste(self, config: MultistageConfig, workload: Workload, device: Device) -> str | None:
        m, n, _ = mnk(workload)
        tiles = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        if half_padding(config.tile_m, m, 8) or half_padding(config.tile_n, n, 64):
            return "the tile is mostly padding"
        if config.split_k > max(steps_of(workload) // 2, 1):
            return "a part of K would have a single k-tile"
        if config.split_k > 1 and tiles * (config.split_k - 1) >= 3 * device.units:
            return "a smaller split already gives each SM three blocks"
        if config.stages > max(ceil_div(steps_of(workload), config.split_k) + 1, 3):
            return "some stages would never be filled"
        return block_waste(config, m)

    def features(self, config: MultistageConfig, workload: Workload, device: Device) -> Features:
        (m, n, _), traits = mnk(workload), traits_of(workload)
        at_once = resident(config, traits, device)
        slots = max(device.units * at_once // config.split_k, 1)
        blocks = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n) * config.split_k
        steps = ceil_div(steps_of(workload), config.split_k)
        busy = cycles(config, traits, device, ceil_div(blocks, device.units), steps)
        parts_bytes = self._parts_bytes(config, workload)
        traffic = get_operator(self.op).traffic(workload) + parts_bytes / 2  # most stay in L2
        busy_us = slowest(busy / rates.CYCLES_PER_US, traffic / rates.MEMORY_BYTES_PER_US)
        launch_us = base.launch_us(config.early_start) * (2.5 if parts_bytes else 1)
        return tile_features(workload, config.tile_m, config.tile_n, slots) | {
            "shared_bytes": config.shared_bytes(traits),
            "blocks_per_sm": blocks / device.units,
            "resident_blocks": at_once,
            "estimate_us": launch_us + busy_us,
        }

    def scratch_bytes(
        self, config: MultistageConfig, workload: Workload, device: Device
    ) -> int | None:
        return self._parts_bytes(config, workload) or None

    def _parts_bytes(self, config: MultistageConfig, workload: Workload) -> int:
        m, n, _ = mnk(workload)
        return 4 * config.split_k * m * n * (config.split_k > 1)


class SparseMultistageGemm(SparseWeights, MultistageGemm):
    name = "ampere.sparse_gemm"
    summary = "sparse w: the same pipeline for mma.sp"

    def scratch_bytes(self, config: MultistageConfig, workload: Workload, device: Device) -> int:  # type: ignore[override]
        """Any lifted x, and then any parts of the sums. Its kernels always take some."""
        lifted = super().scratch_bytes(config, workload, device) or 0
        return max(lifted + self._parts_bytes(config, workload), 16)

    def adapted(self, kernel: KernelFunction, workload: Workload) -> KernelFunction:
        windows = windows_of(workload)
        return lambda *tensors: kernel(*tensors, windows)


class LowBitMultistageGemm(MultistageGemm):
    name = "ampere.lowbit_gemm"
    summary = "low-bit w: the same pipeline, with w expanded in registers"
    low_bit = True


TEMPLATES = [MultistageGemm(), SparseMultistageGemm(), LowBitMultistageGemm()]
