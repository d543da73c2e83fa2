"""The knobs of grouped products and experts for sm_80 and later."""

from dataclasses import dataclass

from tuner.schedules.cuda.sm80.gemm.config import MultistageConfig
from tuner.schedules.knobs import knob


@dataclass(frozen=True)
class GroupedConfig(MultistageConfig):
    split_k: int = knob(1)
    gathers: bool = knob(False, True)  # the first product reads tokens in place, and not a copy
