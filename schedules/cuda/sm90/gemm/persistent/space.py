"""The space of the persistent Hopper GEMM."""

from collections.abc import Hashable, Sequence
from functools import cache
from math import gcd

from tuner.ops import Workload, get_operator
from tuner.ops.core.epilogue import Per
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import BLOCK, GemmSpec, mnk, spec_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.common.gemm import tile_features
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gemm.base import (
    HopperGemmTemplate,
    MainloopTraits,
    is_gated,
    steps_of,
    traits_of,
)
from tuner.schedules.cuda.sm90.gemm.persistent.config import (
    STAGES,
    GemmConfig,
    SwappedGemmConfig,
)
from tuner.schedules.cuda.sm90.gemm.sparse import SparseWeights
from tuner.schedules.device import Device
from tuner.schedules.template import Features

_SWAPPED_ROWS = range(65, 1025)  # with more, tiles of 64 rows pad little and fill their waves
_MOST_PRUNED = 1024
_PRUNED: dict[Hashable, list[GemmConfig]] = {}


@cache
def _flaw(config: GemmConfig, traits: MainloopTraits, sms: int, shared_bytes: int) -> str | None:
    accumulators = (config.mma_tiles + traits.promotes) * config.columns // 2
    weights = 24 * traits.in_registers + config.mma_tiles * traits.weight_registers
    of_three = 128 if traits.sparse and traits.promotes else 96
    if accumulators + weights > (of_three if config.consumers == 3 else 192):
        return "the accumulators do not fit in registers"
    if config.consumers == 3 and not traits.sparse and (traits.promotes or traits.dequantizes):
        return "three consumers have no registers to spare for scales or conversions"
    if config.ping_pong and (traits.promotes or traits.dequantizes):
        return "both consumers must work on each stage to keep the tensor cores busy"
    if traits.blocked and config.tile_n - gcd(config.tile_n, BLOCK) > BLOCK:
        return "a tile would span three of w's blocks"
    if traits.ggml and config.tile_n % (2 * PANEL * config.cluster_m):
        return "a block loads pairs of panels, so that its box lies on 128 bytes"
    if config.cluster > min(sms, 8):
        return "a cluster has at most eight blocks, each on an SM of its own"
    if config.shared_bytes(traits) > shared_bytes:
        return "the stages do not fit in shared memory"
    return None


def _waste(config: GemmConfig, traits: MainloopTraits) -> str | None:
    """The pruning rules that hold at every size."""
    if not config.early_start:
        return "the next call starts only after the last load, so it cannot get in the way"
    if config.evict_w and config.group > 1:
        return "a group has several rows of tiles, which all need w"
    if config.group > 1 and config.group * config.tile_m * config.cluster_m not in range(768, 2049):
        return "a wave that is far from square reads more from memory"
    pipeline = traits.shared_bytes(config.stages, config.tile_m, config.tile_n)
    share, deepest = pipeline / base.SHARED_BYTES, config.stages >= STAGES[-2]
    if config.consumers > 1 and share * (1 + 2 / config.stages) < 1 and not deepest:
        return "two more stages would fit, and hide more latency than the slots in their place"
    leaves_half = 0.3 < share < 0.5 and config.shared_bytes(traits) < base.SHARED_BYTES / 2
    if config.consumers == 1 and share < 0.6 and not deepest and not leaves_half:
        return "shared memory left idle hides no latency, and holds no block of the next call"
    return None


@cache
def _shortlist(kind: type[GemmConfig], traits: MainloopTraits) -> list[GemmConfig]:
    return [
        config
        for config in kind.space()
        if not _waste(config, traits) and not _flaw(config, traits, 8, base.SHARED_BYTES)
    ]


@cache
def _step_cycles(config: GemmConfig, traits: MainloopTraits) -> tuple[float, int, int]:
    """Return the cycles that one stage takes, and its bytes of x and of w."""
    x_bytes = traits.stage_bytes(config.tile_m, 0)
    w_bytes = traits.stage_bytes(0, config.tile_n)
    # L2's time under multicast is fitted to measured trials. Byte for byte, x costs a third of what
    # w does: w comes cold from memory, and x does not.
    loading = (x_bytes / config.cluster_n / 3 + w_bytes / config.cluster_m**0.75) / 33
    at_once = 1 if config.ping_pong and traits.expands else config.consumers
    busy = traits.stage_cycles(config.rows, config.columns, at_once)
    latency = base.LOAD_CYCLES / traits.in_flight(config.stages, config.tile_m)
    return slowest(*busy, loading, latency), x_bytes, w_bytes


def _takes_parts(spec: GemmSpec) -> bool:
    """Two weights in blocks must meet in one result, and read no matrix beside it."""
    epilogue = epilogue_of(spec)
    is_plain = epilogue.results == 1 and not epilogue.operands(Per.ELEMENT)
    return spec.w_parts == 1 or (is_plain and is_gated(spec) and not spec.ggml)


class HopperGemm(HopperGemmTemplate[GemmConfig]):
    name = "hopper.gemm"
    summary = "persistent, warp-specialised, TMA and wgmma"
    config_type = GemmConfig

    def flaw(self, config: GemmConfig, workload: Workload, device: Device) -> str | None:
        if is_gated(spec_of(workload)) and config.mma_tiles != 2:
            return "a consumer needs a block of each of the two weights"
        if spec_of(workload).w_parts > 1 and config.tile_n % (16 * config.cluster_m):
            return "a block loads whole groups of eight rows from each part of w"
        return _flaw(config, traits_of(workload), device.units, device.shared_bytes)

    def shortlist(self, workload: Workload, device: Device) -> Sequence[GemmConfig]:
        return _shortlist(self.config_type, traits_of(workload))

    def configs(self, workload: Workload, device: Device) -> list[GemmConfig]:
        """Cache the pruned space: pruning is slow, and depends on neither K nor the pattern."""
        if not self.applies(workload, device):
            return []
        parts = spec_of(workload).w_parts
        key = self.config_type, mnk(workload)[:2], traits_of(workload), device, parts
        if key not in _PRUNED:
            if len(_PRUNED) >= _MOST_PRUNED:
                _PRUNED.clear()
            _PRUNED[key] = super().configs(workload, device)
        return list(_PRUNED[key])

    def waste(self, config: GemmConfig, workload: Workload, device: Device) -> str | None:
        m, n, _ = mnk(workload)
        rows = ceil_div(m, config.tile_m * config.cluster_m)
        columns = ceil_div(n, config.tile_n * config.cluster_n)
        down, across = (n, m) if config.swapped else (m, n)
        if config.rows > 64 and oversized(config.rows, config.rows - 64, down):
            return "a whole MMA tile is padding"
        if config.columns > 16 and oversized(config.columns, config.columns - 16, across):
            return "a narrower tile is enough"
        tiles_m, tiles_n = ceil_div(m, config.tile_m), ceil_div(n, config.tile_n)
        if tiles_m < config.cluster_m or tiles_n < config.cluster_n:
            return "a block of every cluster would lie outside y"
        one_wave = rows * columns <= config.slots(device.units)
        if config.cluster > 4 and not one_wave:
            return "the SMs that clusters of eight leave idle cost more than multicast saves"
        if config.ping_pong and one_wave:
            return "the second consumer would never get a tile"
        if config.group > 1 and (one_wave or rows <= config.group // 2 - (config.group == 4)):
            return "a smaller group puts the same tiles in flight together"
        if config.evict_w and rows > 1:
            return "another row of tiles still needs w"
        return _waste(config, traits_of(workload))

    def features(self, config: GemmConfig, workload: Workload, device: Device) -> Features:
        (m, n, _), traits, steps = mnk(workload), traits_of(workload), steps_of(workload)
        span_m, span_n = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        slots = config.slots(device.units)
        features = tile_features(workload, span_m, span_n, slots)
        rows, columns = ceil_div(m, span_m), ceil_div(n, span_n)

        step, x_bytes, w_bytes = _step_cycles(config, traits)
        store = config.tile_m * config.tile_n * traits.out_bytes / 50 + 300
        stores = 1.1 if config.ping_pong else features["waves"]  # that nothing hides
        cycles = features["waves"] * steps * step + stores * store
        cycles += 800 * (config.cluster > 1)  # to start a cluster, and to keep it in step

        # Each wave reads its own rows of x and w from memory, unless L2 holds them all.
        height = min(max(config.group, slots / columns), rows, slots)
        width = min(slots / height, columns)
        step_bytes = height * config.cluster_m * x_bytes + width * config.cluster_n * w_bytes
        least = get_operator(self.op).traffic(workload)
        rereads = features["waves"] * (steps * step_bytes)
        traffic = least if least < device.cache_bytes else max(rereads, least)
        return features | {
            "shared_bytes": config.shared_bytes(traits),
            "store_slots": config.store_slots(traits),
            "traffic": traffic / least,
            "estimate_us": base.launch_us(config.early_start)
            + slowest(cycles / base.CYCLES_PER_US, traffic / base.MEMORY_BYTES_PER_US),
        }

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "sms": device.units}


class SwappedGemm(HopperGemm):
    name = "hopper.swapped_gemm"
    summary = "persistent, with operands swapped so that a tile has any multiple of 16 rows"
    config_type = SwappedGemmConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and workload.dtype in ("bf16", "fp16")

    def waste(self, config: GemmConfig, workload: Workload, device: Device) -> str | None:
        m = mnk(workload)[0]
        if m not in _SWAPPED_ROWS or config.tile_m % 64 == 0:
            return "hopper.gemm has tiles that fit as well"
        if ceil_div(m, config.tile_m - 16 or 1) == ceil_div(m, config.tile_m):
            return "as many lower tiles are enough"
        return super().waste(config, workload, device)


class SparseGemm(SparseWeights, HopperGemm):
    name = "hopper.sparse_gemm"
    summary = "sparse w: persistent, warp-specialised, on the sparse tensor cores"
    config_type = SwappedGemmConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        spec = spec_of(workload)
        return super().applies(workload, device) and not spec.blocked and _takes_parts(spec)


class LowBitGemm(HopperGemm):
    name = "hopper.lowbit_gemm"
    summary = "low-bit w: persistent, warp-specialised, and expanded in registers"
    config_type = SwappedGemmConfig
    low_bit = True

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and _takes_parts(spec_of(workload))

    def waste(self, config: GemmConfig, workload: Workload, device: Device) -> str | None:
        if mnk(workload)[0] < _SWAPPED_ROWS.start:
            return "hopper.lowbit_narrow_gemm has more warpgroups on each SM to expand w"
        return super().waste(config, workload, device)


TEMPLATES = [HopperGemm(), SwappedGemm(), SparseGemm(), LowBitGemm()]
