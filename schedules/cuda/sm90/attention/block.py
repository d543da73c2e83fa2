"""A persistent block of attention: its launch, its set-up, and its warpgroups' registers."""

from collections.abc import Callable

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.ptx import pdl, tma
from tuner.schedules.cuda.sm90.attention.scheduler import Problem


@T.meta_class
class Block:
    """Its first warpgroup produces, and the consumers and any converters follow."""

    def __init__(self, io: Problem) -> None:
        self.config, self.roles = io.config, io.config.roles(io.heads)
        self.index, self.warp = T.cta_id([io.blocks]), T.warp_id([4 * self.roles.warpgroups])
        self.lane, self.pool = T.lane_id([32]), T.SMEMPool()

    @T.inline
    def start(self, maps: list[Expr], pipelines: list[Pipeline]) -> None:
        """Every thread calls this before it reaches memory."""
        if self.warp == 1 and self.lane == 0:
            tma.prefetch_descriptors(*maps)
        self._initialise(pipelines)
        if self.config.early_start:
            pdl.wait()

    def _initialise(self, pipelines: list[Pipeline]) -> None:
        for pipeline in pipelines:
            pipeline.initialise(T.And(self.warp == 0, self.lane == 0))

    def keep_registers(self, count: int) -> None:
        """Every warp of a warpgroup calls this. A block of only two has enough for all."""
        if self.roles.warpgroups > 2:
            change = (
                T.ptx.setmaxnreg.inc
                if count * self.roles.warpgroups > 512
                else T.ptx.setmaxnreg.dec
            )
            T.evaluate(change.sync.aligned.u32(count))


@T.inline
def launch(io: Problem, attend: Callable[..., None], maps: list[Expr], scale: Expr) -> None:
    with T.attr({"tirx.device_entry": True}):
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # setmaxnreg needs a register cap
        attend(Block(io), maps, scale)
