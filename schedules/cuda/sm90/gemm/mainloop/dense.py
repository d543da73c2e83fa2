"""A product's pipeline: stages of two K-major operands, and the loops that multiply them."""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import GemmSpec
from tuner.schedules.cuda.collective.pipeline import Turns
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.sm90.gemm.base import pipeline_for
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4

PARTS = ROW_BYTES // wgmma.STEP_BYTES  # instructions that cover a stage
_RUN = 4  # stages that overlap: ptxas serialises a batch that outlives a loop's iteration


@T.inline
def promote(sums: Any, slab: Any, partial: Any, scales: Any) -> None:
    """In PTX, which keeps these between the wait and the next batch."""
    for s in T.unroll(partial.shape[1]):
        total = T.meta_var(sums[slab, s])
        if scales is None:
            T.ptx.add.f32(total, partial[0, s], total)
        else:
            T.ptx.fma.rn.f32(total, partial[0, s], scales.factor(s), total)


@T.meta_class
class Stages:
    """Operand `a` gives the result its rows, in slabs of 64, and `b` its columns.

    `a` is x, unless they are `swapped`. The `threads` that multiply must be consecutive, and start
    at a multiple of 128.
    """

    def __init__(self, pool: Any, config: Any, spec: GemmSpec, threads: int, swapped: bool) -> None:
        self.overlaps, self.threads, self.w_rows = config.overlaps, threads, config.tile_n
        self.a_rows = config.tile_n if swapped else config.tile_m
        self.x_first, self.w_first = self.a_rows * swapped, self.a_rows * (not swapped)
        self.rows = config.tile_m + config.tile_n
        self.pipeline, self.ptx_type = pipeline_for(spec), PTX_TYPES[spec.dtype]
        self.stride = self.pipeline.loaded_bytes // DTYPES[spec.dtype].itemsize
        self.turns = Turns(self.pipeline.promotes and self.overlaps and threads == 256)
        self.stage_bytes = self.rows * self.pipeline.loaded_bytes
        # Swizzled tiles need 1024-byte alignment. `align` counts from the pool's base, so static
        # shared memory, which would shift that base, must not be added to a kernel.
        if self.pipeline.widens:
            self.ready = pool.alloc((2, self.rows, ROW_BYTES), "uint8", align=1024)
            self.turn = T.local_scalar("int32")
        shape = (config.stages, self.rows, self.pipeline.loaded_bytes)
        self.loaded = pool.alloc(shape, "uint8", align=8 * shape[2])
        if not self.pipeline.widens:
            self.ready = self.loaded
        self.a_descriptor = T.local_scalar("uint64")
        self.b_descriptor = T.local_scalar("uint64")

    def x_box(self, stage: Any, row: Any = 0) -> Any:
        return self.loaded.ptr_to([stage, self.x_first + row, 0])

    @T.inline
    def prefetch_w(self, w_map: Any, column: Any, first: Any, steps: Any, share: tma.Share) -> None:
        """Start fetching this block's share of some steps into L2."""
        own = T.meta_var(column + share.own * (self.w_rows // share.count))
        for step in T.serial(steps, unroll=False):
            tma.prefetch(w_map, own, (first + step) * self.stride)

    def load_w(
        self, ring: Any, w_map: Any, column: Any, step: Any, share: tma.Share, policy: Any
    ) -> None:
        own = share.own * (self.w_rows // share.count)
        box = self.loaded.ptr_to([ring.stage, self.w_first + own, 0])
        tma.load(box, w_map, column + own, step * self.stride, ring.barrier(), share.mask, policy)

    @T.inline
    def start(self, first_row: Any) -> None:
        """Consumer: its slabs begin at this row of `a`."""
        wgmma.describe(self.a_descriptor, self.ready.ptr_to([0, first_row, 0]))
        wgmma.describe(self.b_descriptor, self.ready.ptr_to([0, self.a_rows, 0]))
        if self.pipeline.widens:
            self.turn = 0
        self.turns.start(first_row > 0)

    @T.inline
    def issue(self, sums: Any, stage: Any, add: Any, first_slab: Any = 0) -> None:
        """Start one batch: a stage's products, for as many slabs as `sums` has."""
        a_tile: T.uint64 = wgmma.advanced(self.a_descriptor, stage * (self.rows * ROW_BYTES))
        b_tile: T.uint64 = wgmma.advanced(self.b_descriptor, stage * (self.rows * ROW_BYTES))
        wgmma.begin()
        for part in T.unroll(PARTS):
            for slab in T.unroll(sums.shape[0]):
                along = T.meta_var(part * wgmma.STEP_BYTES)
                down = T.meta_var((first_slab + slab) * wgmma.ROWS * ROW_BYTES)
                a, b = T.meta_var(
                    (wgmma.advanced(a_tile, down + along), wgmma.advanced(b_tile, along))
                )
                wgmma.multiply(sums, slab, a, b, self.ptx_type, T.Or(add, part > 0))
        wgmma.commit()

    def multiply(
        self,
        ring: Any,
        sums: Any,
        steps: Any,
        thread: Any,
        scales: Any = None,
        issued: Callable[[], None] = lambda: None,
    ) -> None:
        """Set `sums` to the product of the next `steps` stages, at least one.

        `thread` counts the consumers' threads. `issued` runs once the last products have started.
        """
        if self.pipeline.promotes:
            self._promoting(ring, sums, steps, thread, scales)
            issued()
        elif self.pipeline.widens:
            self._widening(ring, sums, steps, thread)
            issued()
        else:
            self._direct(ring, sums, steps, thread, issued)

    @T.inline
    def _direct(self, ring: Any, sums: Any, steps: Any, thread: Any, issued: Any) -> None:
        previous: T.int32 = 0
        for step in T.serial(steps, unroll=False):
            ring.wait_full()
            self.issue(sums, ring.stage, step > 0)
            wgmma.wait(1)  # this stage's batch stays in flight while the last one's is released
            if step > 0:
                ring.release(previous, thread)
            previous = ring.stage
            ring.advance()
        issued()
        wgmma.wait(0)
        ring.release(previous, thread)

    @T.inline
    def _promoting(self, ring: Any, sums: Any, steps: Any, thread: Any, scales: Any) -> None:
        """Each stage's sums start from zero, and are then added up in fp32."""
        slabs, count = T.meta_var((int(sums.shape[0]), int(sums.shape[1])))
        for s in T.unroll(slabs * count):
            sums[s // count, s % count] = T.float32(0)
        if self.overlaps:
            for _ in T.serial(steps // _RUN, unroll=False):
                self._overlapped_run(ring, sums, thread, scales)
        partial = T.alloc_local((1, count), "float32")
        for _ in T.serial(steps % _RUN if self.overlaps else steps, unroll=False):
            ring.wait_full()
            for slab in T.unroll(slabs):
                self.issue(partial, ring.stage, False, slab)
                if scales is not None:
                    scales.read(ring.stage, slab)
                wgmma.wait(0)
                if slab == slabs - 1:
                    ring.release(ring.stage, thread)
                promote(sums, slab, partial, scales)
            ring.advance()

    @T.inline
    def _issue_in_turn(self, partial: Any, stage: Any, thread: Any) -> None:
        self.turns.take(thread)
        self.issue(partial, stage, False)
        self.turns.give(thread)

    def _overlapped_run(self, ring: Any, sums: Any, thread: Any, scales: Any) -> None:
        """One stage is added up while the tensor cores multiply the next into other registers."""
        partials = [T.alloc_local((1, int(sums.shape[1])), "float32") for _ in range(2)]

        @T.inline
        def turn(own: Any, following: Any) -> None:
            stage: T.int32 = ring.stage
            ring.advance()
            if following is not None:
                ring.wait_full()
                self._issue_in_turn(following, ring.stage, thread)
            if scales is not None:
                scales.read(stage, 0)
            wgmma.wait(int(following is not None))
            ring.release(stage, thread)
            promote(sums, 0, own, scales)

        ring.wait_full()
        self._issue_in_turn(partials[0], ring.stage, thread)
        for at in range(1, _RUN + 1):
            turn(partials[1 - at % 2], partials[at % 2] if at < _RUN else None)

    @T.inline
    def _widening(self, ring: Any, sums: Any, steps: Any, thread: Any) -> None:
        """The consumers widen a stage into one buffer while the tensor cores read the other."""
        for step in T.serial(steps, unroll=False):
            ring.wait_full()
            fp4.widen(self.loaded, ring.stage, self.ready, self.turn, thread, self.threads)
            T.ptx.fence.proxy.async_.shared__cta()  # or wgmma may read before the stores land
            ring.release(ring.stage, thread)
            wgmma.wait(0)  # so that past the barrier, no warpgroup is reading the other buffer
            T.ptx.bar.sync(T.uint32(3), T.uint32(self.threads))
            self.issue(sums, self.turn, step > 0)
            self.turn = self.turn ^ 1
            ring.advance()
        wgmma.wait(0)
