"""Row reductions on any GPU, for any size and alignment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tuner.ops import Workload, operators_of
from tuner.ops.dot.op import Dot
from tuner.ops.norm.op import RowOperator
from tuner.schedules.common.norm import RowsTemplate
from tuner.schedules.common.tiling import ceil_div, extents, oversized
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.norm.config import PortableRowsConfig
from tuner.schedules.device import Device

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


class PortableRows(PortableTemplate[PortableRowsConfig], RowsTemplate[PortableRowsConfig]):
    summary = "any size: a block for each row, which it reads at every pass"
    config_type = PortableRowsConfig

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and extents(workload)[0] < 2**31

    def waste(self, config: PortableRowsConfig, workload: Workload, device: Device) -> str | None:
        threads = config.threads_per_row
        if threads > 32 and oversized(threads, threads // 2, extents(workload)[1]):
            return "half of the threads have no value"
        return None

    def features(
        self, config: PortableRowsConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (rows, width), threads = extents(workload), config.threads_per_row
        waves = ceil_div(rows, device.units * min(2048 // threads, 32))
        return {"waves": waves, "estimate_us": 2 + waves * (1 + 0.4 * ceil_div(width, threads))}


class OnlineRows(PortableRows):
    """For the operators of two passes; one of a single pass reads its row only twice anyway."""

    summary = "any size: one read for a row's statistics, and one for its result"

    def __init__(self, op: str) -> None:
        self.op, self.name = op, f"cuda.online_{op}"

    def trace(self, config: PortableRowsConfig, workload: Workload, device: Device) -> PrimFunc:
        return self.traced(config, workload, device, True)


TEMPLATES = [PortableRows(op.name) for op in operators_of(RowOperator, Dot)]
TEMPLATES += [OnlineRows("layer_norm"), OnlineRows("softmax")]
