"""The space of the CPU GEMM that multiplies 32-bit words as they are, with no conversion."""

from typing import Any, NamedTuple

from tuner.ops import Workload, get_operator
from tuner.ops.gemm.options import mnk, spec_of
from tuner.ops.weights.prepacked.format import per_word
from tuner.schedules.common.gemm import splits_pairs
from tuner.schedules.common.tiling import ceil_div, oversized, slowest
from tuner.schedules.cpu.gemm.base import CpuGemmTemplate, memory_us
from tuner.schedules.cpu.gemm.panel.config import PanelConfig
from tuner.schedules.device import Device, has_vnni, vector_registers
from tuner.schedules.template import Features


def native_dtypes(device: Device) -> list[str]:
    """List the types that a CPU multiplies without converting them."""
    native = {"fp32": True, "bf16": device.has("avx512_bf16"), "int8": has_vnni(device)}
    return [dtype for dtype, is_native in native.items() if is_native]


def sizes_of(config: Any, workload: Workload) -> tuple[int, int, int]:
    """Return the sizes across the vectors, along them, and of K in words."""
    m, n, k = mnk(workload)
    return *((m, n) if config.vector_axis == "n" else (n, m)), k // per_word(workload.dtype)


def covered(config: Any, workload: Workload, device: Device) -> str | None:
    """Prune a task or a block of K that is larger than one which already holds all."""
    (across, along, words), blocking = sizes_of(config, workload), config.blocking(device)
    sizes = {
        "row_tiles": blocking.across.tiles(across),
        "vector_tiles": blocking.along.tiles(along),
        "tile_k": words,
    }
    for own in (each for each in config.knobs() if each.name in sizes):
        value, size = getattr(config, own.name), sizes[own.name]
        if any(oversized(value, int(other), size) for other in own.values):
            return f"a smaller {own.name} covers it all"
    return None


class Tasks(NamedTuple):
    """How a config deals y out. A task has so many `rows` across its vectors, and a `width`."""

    rows: float
    width: float
    waves: int
    features: dict[str, float]


def tasks_of(config: Any, workload: Workload, device: Device) -> Tasks:
    (across, along, _), blocking = sizes_of(config, workload), config.blocking(device)
    sides = (blocking.across, across), (blocking.along, along)
    rows, width = (side.tiles(size) / side.tasks(size) * side.tile for side, size in sides)
    count = blocking.across.tasks(across) * blocking.along.tasks(along)
    waves = ceil_div(count, device.units)
    features = {
        "waves": waves,
        "wave_fill": count / (waves * device.units),
        "tile_waste": 1 - across * along / (count * rows * width),
    }
    return Tasks(rows, width, waves, features)


class PanelGemm(CpuGemmTemplate[PanelConfig]):
    name = "cpu.panel_gemm"
    summary = "fp32, int8 by VNNI or bf16 by AVX-512: one operand in panels, the other in place"

    def applies(self, workload: Workload, device: Device) -> bool:
        is_native = workload.dtype in native_dtypes(device) and not spec_of(workload).in_blocks
        whole_words = mnk(workload)[2] % per_word(workload.dtype) == 0
        return super().applies(workload, device) and is_native and whole_words

    def flaw(self, config: PanelConfig, workload: Workload, device: Device) -> str | None:
        if (config.rows + 1) * config.vectors + 1 > vector_registers(device):
            return "the accumulators, a row of vectors and a broadcast word do not fit in registers"
        if spec_of(workload).prepacked and config.vector_axis == "m":
            return "w comes in panels"
        return splits_pairs(workload, config.rows) if config.vector_axis == "m" else None

    def waste(self, config: PanelConfig, workload: Workload, device: Device) -> str | None:
        across, along, _ = sizes_of(config, workload)
        blocking, acc_count = config.blocking(device), config.rows * config.vectors
        if 2 * acc_count < vector_registers(device) and across >= 8 and along >= 64:
            return "a tile that leaves half of the registers idle loads more than it must"
        if blocking.along.tile * config.vector_tiles * config.tile_k * 4 > 1 << 20:
            return "the panels do not stay in a core's L2"
        if config.rows >= 2 * across or (config.vectors - 1) * blocking.lanes >= along:
            return "the tile is mostly padding"
        return covered(config, workload, device)

    def features(self, config: PanelConfig, workload: Workload, device: Device) -> Features:
        rows, width, waves, features = tasks_of(config, workload, device)
        words, acc_count = sizes_of(config, workload)[2], config.rows * config.vectors
        depth, tile = min(config.tile_k, words), config.blocking(device).along.tile
        # Cycles for a step of K: two multiplies or two loads a cycle, four cycles from one multiply
        # to the next, and a vector from L2 in two.
        step = max(acc_count, config.rows + config.vectors, 8, 4 * config.vectors) / 2 + 0.3
        tiles = (rows / config.rows + (workload.dtype == "int8") / 2) * width / tile
        multiply = tiles * (step * words + ceil_div(words, depth) * (3 * acc_count + 40))
        fetch = words * (width * (0.05 if spec_of(workload).prepacked else 0.6) + rows * 0.08)
        store = rows * width * (5 if config.vector_axis == "m" else 0.4)
        keeps_acc = config.vector_axis == "m" or depth < words
        working = 4 * width * (depth + rows * keeps_acc)
        cycles = (multiply + fetch + store) * (1 + 0.03 * max(working / 2**19 - 1, 0))
        # Up to Zen 3 a prefetch fills L1, where rows a multiple of 4 KB apart evict each other.
        cycles *= 1 if config.prefetch == device.has("avx512f") else 1.05
        traffic_us = memory_us(get_operator(self.op).traffic(workload), device)
        return features | {
            "register_sums": acc_count,
            "working_bytes": working,
            "pack_share": fetch / (multiply + fetch),
            "estimate_us": 2 + slowest(waves * cycles / 3500, traffic_us),
        }


TEMPLATES = [PanelGemm()]
