"""An fp8 cache: TMA loads its codes, and other warps convert them into the stages that wgmma reads.

The conversion is exact, and keeps NaN. The scales are left to the softmax.
"""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import arithmetic, memory
from tuner.schedules.cuda.sm90.attention.config import STRIP
from tuner.schedules.cuda.sm90.attention.scheduler import Problem

_IN_FLIGHT = 8  # loads of eight codes, in each thread


@T.meta_class
class Codes:
    """A stage holds a tile of k or of v, row after row and with no swizzle."""

    def __init__(self, pool: SMEMPool, io: Problem) -> None:
        config, self.heads, self.keys = io.config, io.heads, io.config.tile_keys
        stages, self.warps = config.code_stages(io.heads), 4 * config.roles(io.heads).converters
        shape = stages, self.keys * io.heads.code_bytes(io.heads.strips)
        self._stages = pool.alloc(shape, "uint8", align=128)
        self.pipeline = Pipeline(pool, stages, self.warps, lanes_read=True)

    def current(self, strips: int, row: Expr, column: Expr = 0) -> Expr:
        """An address in the current stage, whose tile has so many strips."""
        byte = row * self.heads.code_bytes(strips) + column
        return self._stages.ptr_to([self.pipeline.stage, byte])

    def convert(self, into: Pipeline, tile: Expr, strips: int, dtype: str, thread: Expr) -> None:
        """Fill the current stage of `into`, which is at `tile`. Every converting thread calls this.

        Eight lanes store a strip's row, and 16 load from different banks, so nothing conflicts.
        """
        across = 2 - strips % 2  # strips that the threads cover at once
        row, strip, vector = thread // (8 * across), thread // 8 % across, thread % 8
        source = memory.shared_address(self.current(strips, row, strip * STRIP + vector * 8))
        swizzled = (strip * self.keys + row) * ROW_BYTES + (vector ^ row % 8) * 16
        to = arithmetic.opaque(memory.shared_address(tile) + T.cast(swizzled, "uint32"))
        moves = [
            (
                down * self.heads.code_bytes(strips) + own * STRIP,
                (own * self.keys + down) * ROW_BYTES,
            )
            for down in range(0, self.keys, 4 * self.warps // across)
            for own in range(0, strips, across)
        ]
        self.pipeline.wait_full()
        for first in range(0, len(moves), _IN_FLIGHT):
            batch = moves[first : first + _IN_FLIGHT]
            loaded = [_load(source + T.uint32(offset)) for offset, _ in batch]
            if first == 0:
                into.wait_empty()
            for pairs, (_, offset) in zip(loaded, batch, strict=True):
                words = [arithmetic.from_fp8_pair(pair, dtype) for pair in pairs]
                T.evaluate(T.ptx["st.shared.v4.b32"](to + T.uint32(offset), *words))
        memory.fence_async_proxy()  # before wgmma reads the tile, and TMA overwrites the codes
        self.pipeline.pop(thread)  # it synchronises the warp, so one lane may arrive for all
        T.evaluate(T.ptx.mbarrier.arrive.shared.b64(into.barrier(), pred=T.EQ(thread % 32, 0)))
        into.advance()


def _load(source: Expr) -> list[Expr]:
    """Start loading four pairs of codes."""
    registers = T.alloc_local((4,), "uint16")
    pairs = [registers[at] for at in range(4)]
    T.evaluate(T.ptx["ld.shared.v4.b16"](*pairs, source))
    return pairs
