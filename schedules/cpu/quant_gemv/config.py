"""The knobs of the operators on a quantised weight, on a CPU."""

from dataclasses import dataclass

from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class QuantConfig(Config):
    dot: str = knob("vnni", "avx2", "generic")
    tile_m: int = knob(1, 2, 4, 8, 16)  # rows of x that share the decoding
    prefetch: int = knob(0, 4096, 8192, 16384)  # bytes ahead

    def lanes(self, device: Device) -> int:
        return 8 if self.dot == "avx2" else vector_lanes(device)


@dataclass(frozen=True)
class DequantizeConfig(Config):
    parallel: bool = knob(False, True)
