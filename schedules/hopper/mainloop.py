"""A product's pipeline: stages of two K-major operands, and the loop that multiplies them."""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T

from tuner.schedules.hopper import wgmma
from tuner.schedules.hopper.base import TILE_K


@T.meta_class
class Stages:
    """Operand `a` gives the result its rows, in slabs of 64, and `b` its columns."""

    def __init__(self, pool: Any, stages: int, a_rows: int, b_rows: int, dtype: str) -> None:
        self.a_rows, self.b_rows, self.dtype = a_rows, b_rows, dtype
        # Swizzled tiles need 1024-byte alignment. `align` counts from the pool's base, so static
        # shared memory, which would shift that base, must not be added to a kernel.
        self.a = pool.alloc((stages, a_rows, TILE_K), dtype, align=1024)
        self.b = pool.alloc((stages, b_rows, TILE_K), dtype, align=1024)
        self.a_descriptor = T.local_scalar("uint64")
        self.b_descriptor = T.local_scalar("uint64")

    @T.inline
    def start(self, first_row: Any) -> None:
        """Consumer: its slabs begin at this row of `a`."""
        wgmma.describe(self.a_descriptor, self.a.ptr_to([0, first_row, 0]))
        wgmma.describe(self.b_descriptor, self.b.ptr_to([0, 0, 0]))

    def operands(self, stage: Any, slab: Any, part: Any) -> tuple[Any, Any]:
        a_at = (stage * self.a_rows + slab * wgmma.ROWS) * TILE_K + part * wgmma.STEP_K
        b_at = stage * self.b_rows * TILE_K + part * wgmma.STEP_K
        return wgmma.advanced(self.a_descriptor, a_at), wgmma.advanced(self.b_descriptor, b_at)

    @T.inline
    def multiply(
        self, ring: Any, sums: Any, steps: Any, lane: Any, issued: Callable[[], None] | None = None
    ) -> None:
        """Set `sums` to the product of the next `steps` stages, at least one.

        `issued` runs once the last products have started, while the tensor cores are still busy.
        """
        previous: T.int32 = 0
        for step in T.serial(steps, unroll=False):
            ring.wait_full()
            wgmma.begin()
            for part in T.unroll(TILE_K // wgmma.STEP_K):
                for slab in T.unroll(sums.shape[0]):
                    a, b = T.meta_var(self.operands(ring.stage, slab, part))
                    wgmma.multiply(sums, slab, a, b, self.b_rows, self.dtype, step + part > 0)
            wgmma.commit()
            wgmma.wait(1)  # this stage's batch stays in flight while the last one's is released
            if step > 0:
                ring.release(previous, lane)
            previous = ring.stage
            ring.advance()
        if issued is not None:
            issued()
        wgmma.wait(0)
        ring.release(previous, lane)
