"""What the generated templates of attention have in common."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import cast

from tuner.ops import Operand, Workload, get_operator
from tuner.ops.attention.base import AttentionOperator
from tuner.ops.attention.cache import Cache
from tuner.ops.attention.mask import Mask
from tuner.ops.attention.tiling import Tiling
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.device import Device
from tuner.schedules.template import C, Counts, GeneratedTemplate, is_contiguous

MOST_SCRATCH_BYTES = 1 << 29
OPS = ("attention", "paged_attention")
ALGORITHMS = ("online", "full_row")


@dataclass(frozen=True)
class Work:
    """How a config tiles a workload that has no padding."""

    tasks: int  # tiles of rows, times the parts that their keys are split into
    steps: float  # tiles of keys in an average task
    rows: int  # in a tile
    keys: int  # in a tile


def _mean_steps(mask: Mask, queries: int, keys: int, tile_queries: float, tile_keys: int) -> float:
    seen = mask.pairs(queries, keys) / queries
    if not mask.causal or queries == 1:
        return math.ceil(seen / tile_keys)
    moving = 1 + (0 < mask.window < keys)  # ends of a query's range
    seen += moving * (min(tile_queries, queries) - 1) / 2
    return min(seen / tile_keys + 0.5, math.ceil(keys / tile_keys))


@lru_cache(4096)
def tiled(workload: Workload, tile_queries: float, tile_keys: int) -> tuple[int, float]:
    """Count the tiles of queries in all sequences, and the key tiles that each sees on average."""
    op, mask = cast(AttentionOperator, get_operator(workload.op)), Mask.of(workload)
    found = [
        (tiles, _mean_steps(mask, queries, keys, max(tile_queries, 1), tile_keys))
        for count, queries, keys in op.sequences(workload)
        if (tiles := count * math.ceil(queries / tile_queries))
    ]
    total = sum(tiles for tiles, _ in found)
    return total, sum(tiles / total * steps for tiles, steps in found)


def most_keys(workload: Workload) -> int:
    """That one query sees."""
    op = cast(AttentionOperator, get_operator(workload.op))
    keys = max(own for *_, own in op.sequences(workload))
    return min(keys, Mask.of(workload).window or keys)


def most_queries(workload: Workload) -> int:
    """Of one sequence."""
    shape = workload.shape
    return shape.get("queries") or (shape["tokens"] if "q_starts" in workload.options else 1)


def most_rows(workload: Workload) -> int:
    """Of one sequence, that share a head of k and v."""
    return workload.shape["heads"] // workload.shape["kv_heads"] * most_queries(workload)


class AttentionTemplate(GeneratedTemplate[C]):
    """Online softmax rescales its accumulators at each key tile. Full-row stores the scores."""

    def __init__(self, op: str, algorithm: str) -> None:
        self.op, self.name = op, f"{self.family}.{op}_{algorithm}"
        self.full_row = algorithm == "full_row"

    @abstractmethod
    def work(self, config: C, workload: Workload, device: Device) -> Work: ...

    def flaw(self, config: C, workload: Workload, device: Device) -> str | None:
        if (self.scratch_bytes(config, workload, device) or 0) > MOST_SCRATCH_BYTES:
            return "it needs over 512 MiB of scratch"
        return None

    def counts(self, config: C, workload: Workload, device: Device) -> Counts:
        """Every task reads its keys and values. Stored scores are written, and read again."""
        work, (out,) = self.work(config, workload, device), get_operator(self.op).outputs(workload)
        cache = Cache.of(workload)
        step = work.keys * (cache.dim + cache.v_dim) * DTYPES[cache.dtype].itemsize
        step += self.full_row * 8 * work.rows * work.keys
        traffic = 2 * out.nbytes + work.tasks * work.steps * step
        return Counts(round(traffic), 2 if self.full_row else max(round(work.steps), 1))

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        sizes = {"dim": workload.shape["dim"], "units": device.units}
        return {**super().variant(workload, device), **sizes}

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.name in ("key_mask", "score_table"):
            return is_contiguous(operand.shape, strides)
        return is_contiguous(operand.shape[-1:], strides[-1:])


class ScheduledAttention(AttentionTemplate[C]):
    """Attention that is scheduled from the TensorIR declaration."""

    @abstractmethod
    def tiling(self, config: C, device: Device) -> Tiling: ...

    def work(self, config: C, workload: Workload, device: Device) -> Work:
        shape, tiling = workload.shape, self.tiling(config, device)
        group = shape["heads"] // shape["kv_heads"]
        tiles, steps = tiled(workload, tiling.tile_rows / group, tiling.tile_keys)
        return Work(tiles * shape["kv_heads"], steps, tiling.tile_rows, tiling.tile_keys)

    def scratch_bytes(self, config: C, workload: Workload, device: Device) -> int | None:
        if not self.full_row:
            return None
        tiling, shape = self.tiling(config, device), workload.shape
        workers, keys = tiling.workers, shape["keys"]
        if "pages" in shape:
            keys += -keys % Cache.of(workload).page
        else:
            tiles = tiling.row_tiles(shape["heads"], shape["kv_heads"], shape["queries"])
            workers = min(shape["batch"] * shape["kv_heads"] * tiles, workers)
        return int(4 * workers * tiling.key_tiles(keys) * tiling.tile_rows * tiling.tile_keys)

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        return (self.tiling(config, device),)
