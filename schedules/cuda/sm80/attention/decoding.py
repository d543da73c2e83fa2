"""Paged decoding that needs no plan: each sequence's keys are cut into as many parts.

That saves a launch, which matters where a few short sequences take only microseconds.
"""

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.sm90.attention.config import AttentionConfig
from tuner.schedules.cuda.sm90.attention.paging import PagedOperands, load_int
from tuner.schedules.cuda.sm90.attention.scheduler import Task


class DecodingProblem(PagedOperands):
    """q and the result are seen as contiguous attention's, with one query in each sequence."""

    def __init__(self, config: AttentionConfig, workload: Workload, most_blocks: int) -> None:
        super().__init__(config, workload, most_blocks)
        self.queries, self.tiles = 1, 1
        self.tasks = self.batch * self.packed_groups * config.splits
        self.blocks = T.min(self.tasks, most_blocks)

    def declare_operands(self) -> None:
        super().declare_operands()
        self.q, self.out = (
            View(own.data, own.shape, own.dtype, (*own.strides[:2], 0))
            for own in (self.q, self.out)
        )
        self.bounds = {"kv_starts": None, "kv_lens": self.kv_lens}

    def new_task(self) -> Task:
        return DecodingTask(self)


@T.meta_class
class DecodingTask(Task):
    problem: DecodingProblem

    def page_of(self, key: Expr) -> tuple[Expr]:
        """Past the sequence's end, its last page repeats."""
        io = self.problem
        index = T.min(key, T.max(self.length - 1, 0)) // io.variant.cache.page
        return (load_int(address(io.table, self.batch, index)),)

    def has_bound(self, name: str) -> bool:
        return name == "kv_lens"
