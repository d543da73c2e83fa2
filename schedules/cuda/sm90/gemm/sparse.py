"""The mixin that turns a dense Hopper GEMM's template into one for the sparse tensor cores."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

from tuner.ops import Workload
from tuner.ops.gemm.options import mnk, spec_of
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.cuda.sm90.gemm.base import HopperGemmTemplate, steps_of
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config
from tuner.schedules.template import KernelFunction

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def windows_of(workload: Workload) -> int:
    """The windows in a group that x is lifted by first, or 0 if x is read in place."""
    spec = spec_of(workload)
    return spec.pattern.windows if spec.lifts else int(spec.x_dtype == "fp4")


@cache
def _nothing(device: torch.device) -> Tensor:
    import torch

    return torch.empty(0, dtype=torch.int8, device=device)


class SparseWeights(HopperGemmTemplate[Any]):
    """The pattern matters only to the launch that lifts x, so one binary serves them all."""

    sparse = True

    def applies(self, workload: Workload, device: Device) -> bool:
        spec, steps = spec_of(workload), steps_of(workload)
        return (
            super().applies(workload, device)
            and not (spec.blocked and spec.pattern.slides)  # a stage would span two blocks
            and max(steps * ROW_BYTES, mnk(workload)[0] * (steps // 16 + 1)) <= base.MAX_SIZE
        )

    def scratch_bytes(self, config: Config, workload: Workload, device: Device) -> int | None:
        return mnk(workload)[0] * steps_of(workload) * ROW_BYTES if windows_of(workload) else None

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "sparsity": "any"}

    def adapted(self, kernel: KernelFunction, workload: Workload) -> KernelFunction:
        if windows := windows_of(workload):
            return lambda *tensors: kernel(*tensors, windows)
        return lambda *tensors: kernel(*tensors, _nothing(tensors[0].device), 0)
