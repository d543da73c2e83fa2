"""Row reductions on any GPU, for any size and alignment."""

from tuner.ops import Workload, operators_of
from tuner.ops.dot.op import Dot
from tuner.ops.norm.op import RowOperator
from tuner.schedules.common.tiling import ceil_div, extents, half_padding
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.portable.norm.config import RowsConfig
from tuner.schedules.device import Device
from tuner.schedules.template import FamilyTemplate, Features


class PortableRows(PortableTemplate[RowsConfig], FamilyTemplate[RowsConfig]):
    summary = "any size: a block for each row, which it reads at every pass"

    def applies(self, workload: Workload, device: Device) -> bool:
        return super().applies(workload, device) and extents(workload)[0] < 2**31

    def waste(self, config: RowsConfig, workload: Workload, device: Device) -> str | None:
        if half_padding(config.threads_per_row, extents(workload)[1], 32):
            return "half of the threads have no value"
        return None

    def features(self, config: RowsConfig, workload: Workload, device: Device) -> Features:
        (rows, width), threads = extents(workload), config.threads_per_row
        waves = ceil_div(rows, device.units * min(2048 // threads, 32))
        return {"waves": waves, "estimate_us": 2 + waves * (1 + 0.4 * ceil_div(width, threads))}


class OnlineRows(PortableRows):
    """The online form of a two-pass operator. A single pass reads its row only twice anyway."""

    summary = "any size: one read for a row's statistics, and one for its result"

    def __init__(self, op: str) -> None:
        self.op, self.name = op, f"cuda.online_{op}"

    def trace_arguments(
        self, config: RowsConfig, workload: Workload, device: Device
    ) -> tuple[object, ...]:
        return (True,)  # online


TEMPLATES = [PortableRows(op.name) for op in operators_of(RowOperator, Dot)]
TEMPLATES += [OnlineRows("layer_norm"), OnlineRows("softmax")]
