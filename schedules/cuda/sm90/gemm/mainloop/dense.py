"""A product's pipeline: stages of two K-major operands, and the loops that multiply them."""

from collections.abc import Callable
from typing import Any

from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import GemmSpec
from tuner.schedules.cuda.collective.ordered_barrier import OrderedBarrier
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import barriers, memory, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.sm90.gemm.base import traits_for
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4

PARTS = ROW_BYTES // wgmma.STEP_BYTES  # instructions that cover a stage
_RUN = 4  # stages that overlap: ptxas serialises a batch that outlives a loop's iteration


@T.inline
def promote(acc: Any, mma_tile: Any, partial: Any, scales: Any) -> None:
    """In PTX, which keeps these between the wait and the next batch."""
    for s in T.unroll(partial.shape[1]):
        total = T.meta_var(acc[mma_tile, s])
        if scales is None:
            T.ptx.add.f32(total, partial[0, s], total)
        else:
            T.ptx.fma.rn.f32(total, partial[0, s], scales.factor(s), total)


@T.meta_class
class DenseMainloop:
    """Operand `a` gives the result its rows, in slabs of 64, and `b` its columns.

    `a` is x, unless they are `swapped`. The `threads` that multiply must be consecutive, and start
    at a multiple of 128.
    """

    def __init__(self, pool: Any, config: Any, spec: GemmSpec, threads: int, swapped: bool) -> None:
        self.overlaps, self.threads, self.w_rows = config.overlaps, threads, config.tile_n
        self.a_rows = config.tile_n if swapped else config.tile_m
        self.x_first, self.w_first = self.a_rows * swapped, self.a_rows * (not swapped)
        self.rows = config.tile_m + config.tile_n
        self.traits, self.ptx_type = traits_for(spec), PTX_TYPES[spec.x_dtype]
        self.stride = self.traits.loaded_bytes // DTYPES[spec.x_dtype].itemsize
        self.order = OrderedBarrier(2, self.traits.promotes and self.overlaps and threads == 256)
        self.stage_bytes = self.rows * self.traits.loaded_bytes
        # Swizzled tiles need 1024-byte alignment. `align` counts from the pool's base, so static
        # shared memory, which would shift that base, must not be added to a kernel.
        if self.traits.dequantizes:
            self.ready = pool.alloc((2, self.rows, ROW_BYTES), "uint8", align=1024)
            self.phase = T.local_scalar("int32")
        shape = (config.stages, self.rows, self.traits.loaded_bytes)
        self.loaded = pool.alloc(shape, "uint8", align=8 * shape[2])
        if not self.traits.dequantizes:
            self.ready = self.loaded
        self.a_descriptor = T.local_scalar("uint64")
        self.b_descriptor = T.local_scalar("uint64")

    def x_box(self, stage: Any, row: Any = 0) -> Any:
        return self.loaded.ptr_to([stage, self.x_first + row, 0])

    @T.inline
    def prefetch_w(
        self, w_map: Any, column: Any, first: Any, steps: Any, multicast: tma.Multicast
    ) -> None:
        """Start fetching this block's share of some steps into L2."""
        own = T.meta_var(column + multicast.own * (self.w_rows // multicast.count))
        for step in T.serial(steps, unroll=False):
            tma.prefetch(w_map, (own, (first + step) * self.stride))

    def load_w(
        self,
        pipeline: Any,
        w_map: Any,
        column: Any,
        step: Any,
        multicast: tma.Multicast,
        policy: Any,
    ) -> None:
        own = multicast.own * (self.w_rows // multicast.count)
        box = self.loaded.ptr_to([pipeline.stage, self.w_first + own, 0])
        tma.load(
            box,
            w_map,
            (column + own, step * self.stride),
            pipeline.barrier(),
            multicast.mask,
            policy,
        )

    @T.inline
    def start(self, first_row: Any) -> None:
        """Consumer: its slabs begin at this row of `a`."""
        wgmma.describe(self.a_descriptor, self.ready.ptr_to([0, first_row, 0]))
        wgmma.describe(self.b_descriptor, self.ready.ptr_to([0, self.a_rows, 0]))
        if self.traits.dequantizes:
            self.phase = 0
        self.order.start(first_row > 0)

    @T.inline
    def issue(self, acc: Any, stage: Any, add: Any, first_mma_tile: Any = 0) -> None:
        """Start one batch: a stage's products, for as many slabs as `sums` has."""
        a_tile: T.uint64 = wgmma.advanced(self.a_descriptor, stage * (self.rows * ROW_BYTES))
        b_tile: T.uint64 = wgmma.advanced(self.b_descriptor, stage * (self.rows * ROW_BYTES))
        wgmma.begin()
        for part in T.unroll(PARTS):
            for mma_tile in T.unroll(acc.shape[0]):
                along = T.meta_var(part * wgmma.STEP_BYTES)
                down = T.meta_var((first_mma_tile + mma_tile) * wgmma.ROWS * ROW_BYTES)
                a, b = T.meta_var(
                    (wgmma.advanced(a_tile, down + along), wgmma.advanced(b_tile, along))
                )
                wgmma.multiply(acc, mma_tile, a, b, self.ptx_type, T.Or(add, part > 0))
        wgmma.commit()

    def multiply(
        self,
        pipeline: Any,
        acc: Any,
        steps: Any,
        thread: Any,
        scales: Any = None,
        issued: Callable[[], None] = lambda: None,
    ) -> None:
        """Set `sums` to the product of the next `steps` stages, at least one.

        `thread` counts the consumers' threads. `issued` runs once the last products have started.
        """
        if self.traits.promotes:
            self._promoting(pipeline, acc, steps, thread, scales)
            issued()
        elif self.traits.dequantizes:
            self._dequantizing(pipeline, acc, steps, thread)
            issued()
        else:
            self._direct(pipeline, acc, steps, thread, issued)

    @T.inline
    def _direct(self, pipeline: Any, acc: Any, steps: Any, thread: Any, issued: Any) -> None:
        previous: T.int32 = 0
        for step in T.serial(steps, unroll=False):
            pipeline.wait_full()
            self.issue(acc, pipeline.stage, step > 0)
            wgmma.wait(1)  # this stage's batch stays in flight while the last one's is released
            if step > 0:
                pipeline.release(previous, thread)
            previous = pipeline.stage
            pipeline.advance()
        issued()
        wgmma.wait(0)
        pipeline.release(previous, thread)

    @T.inline
    def _promoting(self, pipeline: Any, acc: Any, steps: Any, thread: Any, scales: Any) -> None:
        """Each stage's sums start from zero, and are then added up in fp32."""
        mma_tiles, count = T.meta_var((int(acc.shape[0]), int(acc.shape[1])))
        for s in T.unroll(mma_tiles * count):
            acc[s // count, s % count] = T.float32(0)
        if self.overlaps:
            for _ in T.serial(steps // _RUN, unroll=False):
                self._overlapped_run(pipeline, acc, thread, scales)
        partial = T.alloc_local((1, count), "float32")
        for _ in T.serial(steps % _RUN if self.overlaps else steps, unroll=False):
            pipeline.wait_full()
            for mma_tile in T.unroll(mma_tiles):
                self.issue(partial, pipeline.stage, False, mma_tile)
                if scales is not None:
                    scales.read(pipeline.stage, mma_tile)
                wgmma.wait(0)
                if mma_tile == mma_tiles - 1:
                    pipeline.release(pipeline.stage, thread)
                promote(acc, mma_tile, partial, scales)
            pipeline.advance()

    @T.inline
    def _issue_in_turn(self, partial: Any, stage: Any, thread: Any) -> None:
        self.order.wait(thread)
        self.issue(partial, stage, False)
        self.order.arrive(thread)

    def _overlapped_run(self, pipeline: Any, acc: Any, thread: Any, scales: Any) -> None:
        """One stage is added up while the tensor cores multiply the next into other registers."""
        partials = [T.alloc_local((1, int(acc.shape[1])), "float32") for _ in range(2)]

        @T.inline
        def accumulate(own: Any, following: Any) -> None:
            stage: T.int32 = pipeline.stage
            pipeline.advance()
            if following is not None:
                pipeline.wait_full()
                self._issue_in_turn(following, pipeline.stage, thread)
            if scales is not None:
                scales.read(stage, 0)
            wgmma.wait(int(following is not None))
            pipeline.release(stage, thread)
            promote(acc, 0, own, scales)

        pipeline.wait_full()
        self._issue_in_turn(partials[0], pipeline.stage, thread)
        for at in range(1, _RUN + 1):
            accumulate(partials[1 - at % 2], partials[at % 2] if at < _RUN else None)

    @T.inline
    def _dequantizing(self, pipeline: Any, acc: Any, steps: Any, thread: Any) -> None:
        """The consumers widen a stage into one buffer while the tensor cores read the other."""
        for step in T.serial(steps, unroll=False):
            pipeline.wait_full()
            fp4.dequantize(
                self.loaded, pipeline.stage, self.ready, self.phase, thread, self.threads
            )
            memory.fence_async_proxy()  # or wgmma may read before the stores land
            pipeline.release(pipeline.stage, thread)
            wgmma.wait(0)  # so that past the barrier, no warpgroup is reading the other buffer
            barriers.sync(barriers.BarrierId.DEQUANTIZED, self.threads)
            self.issue(acc, self.phase, step > 0)
            self.phase = self.phase ^ 1
            pipeline.advance()
        wgmma.wait(0)
