"""The interface of a GEMM's main loop, and what its forms share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.ptx import tma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.ptx.tma import Multicast
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import BlockScales
from tuner.schedules.cuda.sm90.gemm.operands import Operands

Callback = Callable[[], None]
Source: TypeAlias = list[Expr]  # for each part of w: its TMA descriptor, or itself if it is packed


@dataclass(frozen=True)
class Share:
    """What a block loads of the tile that starts at row `first` of x or of w."""

    source: Any  # x's descriptor, or w's `Source`
    first: Expr
    multicast: Multicast = field(default_factory=Multicast)


@T.inline
def promote(acc: Buffer, mma_tile: Expr, partial: Buffer, scales: BlockScales | None) -> None:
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
        self.stages, self.stride, self.x_rows = config.stages, io.stride, config.tile_m
        self.w_slots = self.traits.w_slots(config.stages, config.tile_m)
        self.stage_bytes = self.traits.stage_bytes(config.tile_m, config.tile_n)
        self.w_bytes = self.traits.stage_bytes(0, config.tile_n)

    def make_pipeline(
        self, pool: SMEMPool, warps: int, cluster: int = 1, copiers: int = 0
    ) -> Pipeline:
        """Guard the stages for so many consumer warps. `copiers` warps add any scales to them."""
        lanes_read = bool(copiers and self.traits.blocked) or self.traits.dequantizes
        self.pipeline = Pipeline(pool, self.stages, warps, cluster, lanes_read, 32 * copiers)
        return self.pipeline

    @abstractmethod
    def x_box(self, stage: Expr, row: Expr = 0) -> Expr:
        """The address of a row of x's tile in a stage."""

    def load(self, x: Share | None, w: Share, step: Expr, policy: Expr | None) -> None:
        """Producer: wait for a free stage, and start loading a k-tile. Other warps may copy x."""
        self.pipeline.acquire(self.stage_bytes if x else self.w_bytes)
        self.load_w(w, step, policy)
        if x:
            self.load_x(x, step)
        self.pipeline.advance()

    def load_x(self, x: Share, step: Expr) -> None:
        row = x.multicast.own * (self.x_rows // x.multicast.count)
        box, at = self.x_box(self.pipeline.stage, row), (x.first + row, step * self.stride)
        tma.load(box, x.source, at, self.pipeline.barrier(), x.multicast.mask)

    @abstractmethod
    def load_w(self, w: Share, step: Expr, policy: Expr | None) -> None: ...

    @abstractmethod
    def prefetch_w(self, w: Share, first: Expr, steps: Expr) -> None:
        """Producer: start fetching some k-tiles into L2."""

    def skip(self, steps: Expr) -> None:
        """Consumer: pass over k-tiles that another consumer has used."""
        self.pipeline.skip(steps)

    @abstractmethod
    def start(self, first_row: Expr) -> None:
        """Consumer: set up for MMA tiles that begin at this row of wgmma's first operand."""

    @abstractmethod
    def _accumulating(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None: ...

    def _promoting(
        self, acc: Buffer, steps: Expr, thread: Expr, scales: BlockScales | None
    ) -> None:
        """Only a main loop that takes fp8 operands has one."""
        raise NotImplementedError

    @T.inline
    def multiply(
        self,
        acc: Buffer,
        steps: Expr,
        thread: Expr,
        scales: BlockScales | None = None,
        issued: Callback = lambda: None,
    ) -> None:
        """Set `acc` to the product of the next `steps` k-tiles, at least one.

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
