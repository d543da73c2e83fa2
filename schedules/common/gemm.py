"""What all the generated GEMM templates have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tuner.ops import Operand, Workload
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.device import Device
from tuner.schedules.template import C, GeneratedTemplate, is_contiguous


def splits_pairs(workload: Workload, columns: int) -> str | None:
    """The flaw of finishing so many columns together, if the epilogue takes them in pairs."""
    return "the tile splits a pair" if columns % epilogue_of(spec_of(workload)).span else None


class GemmTemplate(GeneratedTemplate[C]):
    op = "gemm"

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.name.endswith("_scale"):  # read one at a time; blocks' with any strides
            return len(strides) == 2 or is_contiguous(operand.shape, strides)
        if len(operand.shape) == 3:  # a packed weight
            return misalignment == 0 and is_contiguous(operand.shape, strides)
        return self.takes_matrix(operand, strides, misalignment)

    def takes_matrix(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        """As `takes_layout`, for x, w, the bias and y."""
        return super().takes_layout(operand, strides, misalignment)

    def variant(self, workload: Workload, device: Device) -> Mapping[str, Any]:
        # A scale's length is a run-time value, so one kernel takes it per tensor and per row.
        # So is x's width, which tells whether it is lifted.
        spec = spec_of(workload)
        either = {f"{side}_scale": "vector" for side in "xw" if spec.scales_result(side)}
        return {**super().variant(workload, device), **either, "lifted": "either"}


def tile_features(workload: Workload, tile_m: int, tile_n: int, slots: int) -> dict[str, float]:
    """Features of tiles that run `slots` at a time."""
    m, n, _ = mnk(workload)
    tiles = ceil_div(m, tile_m) * ceil_div(n, tile_n)
    waves = ceil_div(tiles, slots)
    return {
        "waves": waves,
        "wave_fill": tiles / (waves * slots),
        "tile_waste": 1 - m * n / (tiles * tile_m * tile_n),
        "intensity": tile_m * tile_n / (tile_m + tile_n),  # multiply-adds per element loaded
    }
