"""What all the generated GEMM templates have in common."""

from typing import ClassVar

from tuner.ops import Operand, Workload
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.device import Device
from tuner.schedules.template import C, GeneratedTemplate, is_contiguous


def splits_pairs(workload: Workload, columns: int) -> str | None:
    """Reject a tile of so many columns if it would split a pair that the epilogue combines."""
    return "the tile splits a pair" if columns % epilogue_of(spec_of(workload)).span else None


class GemmTemplate(GeneratedTemplate[C]):
    op = "gemm"
    takes_stacks: ClassVar[bool] = False  # whether w may be several tensors, one below the other
    takes_norms: ClassVar[bool] = False  # whether it can apply an RMS norm to x

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.name.endswith("_scale"):  # read one at a time; block scales with any strides
            return len(strides) == 2 or is_contiguous(operand.shape, strides)
        if len(operand.shape) > 2 and misalignment:  # a packed weight
            return False
        return super().takes_layout(operand, strides, misalignment)

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        # A scale's length is a run-time value, so one kernel takes it per tensor and per row.
        # So is x's width, which tells whether it is lifted.
        spec = spec_of(workload)
        either = {f"{side}_scale": "vector" for side in "xw" if spec.scales_result(side)}
        return {**super().variant(workload, device), **either, "lifted": "either"}


def tile_features(workload: Workload, tile_m: int, tile_n: int, slots: int) -> dict[str, float]:
    """Cost-model features of a tiled product that runs `slots` tiles at a time."""
    m, n, _ = mnk(workload)
    tiles = ceil_div(m, tile_m) * ceil_div(n, tile_n)
    waves = ceil_div(tiles, slots)
    return {
        "waves": waves,
        "wave_fill": tiles / (waves * slots),
        "tile_waste": 1 - m * n / (tiles * tile_m * tile_n),
        "intensity": tile_m * tile_n / (tile_m + tile_n),  # multiply-adds per element loaded
    }
