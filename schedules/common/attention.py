"""What the generated templates of attention have in common."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.attention.mask import Mask
from tuner.ops.attention.tiling import Tiling
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.device import Device
from tuner.schedules.template import C, Counts, GeneratedTemplate, is_contiguous

MOST_SCRATCH_BYTES = 1 << 29


@dataclass(frozen=True)
class Work:
    """How a config tiles a workload that has no padding."""

    tasks: int  # tiles of rows, times the parts that their keys are split into
    steps: float  # tiles of keys in an average task
    rows: int  # in a tile
    keys: int  # in a tile


def mean_steps(workload: Workload, tile_queries: float, tile_keys: int) -> float:
    """The mean number of key tiles that a tile of queries attends to."""
    _, _, _, queries, keys, _ = workload.shape.values()
    mask = Mask.of(workload)
    seen = mask.pairs(queries, keys) / queries
    if not mask.causal or queries == 1:
        return math.ceil(seen / tile_keys)
    moving = 1 + (0 < mask.window < keys)  # ends of a query's range
    seen += moving * (min(tile_queries, queries) - 1) / 2
    return min(seen / tile_keys + 0.5, math.ceil(keys / tile_keys))


class AttentionTemplate(GeneratedTemplate[C]):
    """Online softmax rescales its accumulators at each key tile. Full-row stores the scores."""

    op = "attention"

    def __init__(self, algorithm: str) -> None:
        self.name, self.full_row = f"{self.family}.attention_{algorithm}", algorithm == "full_row"

    @abstractmethod
    def work(self, config: C, workload: Workload, device: Device) -> Work: ...

    def flaw(self, config: C, workload: Workload, device: Device) -> str | None:
        if (self.scratch_bytes(config, workload, device) or 0) > MOST_SCRATCH_BYTES:
            return "it needs over 512 MiB of scratch"
        return None

    def counts(self, config: C, workload: Workload, device: Device) -> Counts:
        """Every task reads its keys and values. Stored scores are written, and read again."""
        work, (out,) = self.work(config, workload, device), get_operator(self.op).outputs(workload)
        step = 2 * work.keys * workload.shape["dim"] * DTYPES[workload.dtype].itemsize
        step += self.full_row * 8 * work.rows * work.keys
        traffic = 2 * out.nbytes + work.tasks * work.steps * step
        return Counts(round(traffic), 2 if self.full_row else max(round(work.steps), 1))

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        sizes = {"dim": workload.shape["dim"], "units": device.units}
        return {**super().variant(workload, device), **sizes}

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.name == "key_mask":
            return is_contiguous(operand.shape, strides)
        return is_contiguous(operand.shape[-1:], strides[-1:])


class ScheduledAttention(AttentionTemplate[C]):
    """Attention that is scheduled from the TensorIR declaration."""

    @abstractmethod
    def tiling(self, config: C, device: Device) -> Tiling: ...

    def work(self, config: C, workload: Workload, device: Device) -> Work:
        batch, heads, kv_heads, queries, _, _ = workload.shape.values()
        tiling = self.tiling(config, device)
        steps = mean_steps(workload, max(tiling.tile_rows * kv_heads / heads, 1), tiling.tile_keys)
        tasks = batch * kv_heads * tiling.row_tiles(heads, kv_heads, queries)
        return Work(tasks, steps, tiling.tile_rows, tiling.tile_keys)

    def scratch_bytes(self, config: C, workload: Workload, device: Device) -> int | None:
        if not self.full_row:
            return None
        tiling, work = self.tiling(config, device), self.work(config, workload, device)
        tiles = min(work.tasks, tiling.workers) * tiling.key_tiles(workload.shape["keys"])
        return int(4 * tiles * work.rows * work.keys)

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        return (self.tiling(config, device),)
