"""The interface of a GEMM's main loop, and what its forms share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.ptx import tma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.ptx.tma import Multicast
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import Factors
from tuner.schedules.cuda.sm90.gemm.operands import Operands

Callback = Callable[[], None]
Source: TypeAlias = list[Expr]  # for each part of w: its TMA descriptor, or itself if it is packed


@T.inline
def promote(acc: Buffer, mma_tile: Expr, partial: Buffer, scales: Factors | None) -> None:
    """Add partial accumulators to `acc`. PTX keeps this between the wait and the next batch."""
    for s in T.unroll(partial.shape[1]):
        total = T.meta_var(acc[mma_tile, s])
        if scales is None:
            T.ptx.add.f32(total, partial[0, s], total)
        else:
            T.ptx.fma.rn.f32(total, partial[0, s], scales.factor(s), total)


class Mainloop(ABC):
    """It owns the stages in shared memory, which a producer fills and consumers multiply.

    The consumers' threads must be consecutive, and start at a multiple of 128.
    """

    def __init__(self, config: MainloopConfig, io: Operands) -> None:
        self.traits, self.ptx_type = io.traits, PTX_TYPES[io.spec.x_dtype]
        self.stages, self.stride = config.stages, io.stride
        self.stage_bytes = self.traits.stage_bytes(config.tile_m, config.tile_n)

    def make_pipeline(self, pool: SMEMPool, warps: int, cluster: int = 1) -> Pipeline:
        """Guard the stages for so many consumer warps. Another warp copies any block scales."""
        lanes_read = self.traits.blocked or self.traits.dequantizes
        scale_threads = 32 * self.traits.blocked
        self.pipeline = Pipeline(pool, self.stages, warps, cluster, lanes_read, scale_threads)
        return self.pipeline

    @abstractmethod
    def x_box(self, stage: Expr, row: Expr = 0) -> Expr:
        """The address of a row of x's tile in a stage."""

    def load_x(self, x_map: Expr, first: Expr, row: Expr, step: Expr, mask: Expr | None) -> None:
        """Producer: load a k-tile of x's tile at `first`, from its `row` on, into this stage."""
        box, at = self.x_box(self.pipeline.stage, row), (first + row, step * self.stride)
        tma.load(box, x_map, at, self.pipeline.barrier(), mask)

    @abstractmethod
    def prefetch_w(
        self, w: Source, column: Expr, first: Expr, steps: Expr, multicast: Multicast
    ) -> None:
        """Producer: start fetching this block's share of some k-tiles of w into L2."""

    @abstractmethod
    def load_w(
        self, w: Source, column: Expr, step: Expr, multicast: Multicast, policy: Expr | None
    ) -> None:
        """Producer: load this block's share of a k-tile of w into the current stage."""

    @abstractmethod
    def start(self, first_row: Expr) -> None:
        """Consumer: set up for MMA tiles that begin at this row of wgmma's first operand."""

    @abstractmethod
    def _accumulating(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None: ...

    def _promoting(self, acc: Buffer, steps: Expr, thread: Expr, scales: Factors | None) -> None:
        """Only a main loop that takes fp8 operands has one."""
        raise NotImplementedError

    @T.inline
    def multiply(
        self,
        acc: Buffer,
        steps: Expr,
        thread: Expr,
        scales: Factors | None = None,
        issued: Callback = lambda: None,
    ) -> None:
        """Set `acc` to the product of the next `steps` stages, at least one.

        `thread` is the index among all consumers. `issued` runs once the last wgmma has started.
        """
        if self.traits.promotes:
            count = T.meta_var(int(acc.shape[1]))
            for s in T.unroll(int(acc.shape[0]) * count):
                acc[s // count, s % count] = T.float32(0)
            self._promoting(acc, steps, thread, scales)
            issued()
        else:
            self._accumulating(acc, steps, thread, issued)
