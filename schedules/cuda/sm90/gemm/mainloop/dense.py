"""The dense main loop: stages of two K-major operands, and the loops that multiply them."""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.collective.ordered_barrier import OrderedBarrier
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import barriers, memory, wgmma
from tuner.schedules.cuda.ptx.tma import Multicast
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4, halves
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Callback, Source, promote
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import Factors
from tuner.schedules.cuda.sm90.gemm.mainloop.boxed import BoxedMainloop, Boxes
from tuner.schedules.cuda.sm90.gemm.operands import Operands

PARTS = ROW_BYTES // wgmma.STEP_BYTES  # instructions that cover a stage
_RUN = 4  # stages that overlap: ptxas serialises a batch that outlives a loop's iteration


@T.meta_class
class DenseMainloop(BoxedMainloop):
    """Operand `a` spans the accumulators' rows, and `b` their columns. `a` is x unless swapped."""

    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, threads: int) -> None:
        super().__init__(config, io)
        self.overlaps, self.threads, self.w_rows = config.overlaps, threads, config.tile_n
        self.io = io
        self.a_rows, self.rows = config.rows, config.tile_m + config.tile_n
        self.x_first, self.w_first = (self.a_rows, 0) if config.swapped else (0, self.a_rows)
        self.order = OrderedBarrier(2, self.traits.promotes and self.overlaps and threads == 256)
        # Swizzled tiles need 1024-byte alignment. `align` counts from the pool's base, so static
        # shared memory, which would shift that base, must not be added to a kernel.
        if self.traits.dequantizes:
            self.ready = pool.alloc((2, self.rows, ROW_BYTES), "uint8", align=1024)
            self.phase = T.local_scalar("int32")
        shape = (config.stages, self.rows, self.traits.loaded_bytes)
        self.loaded = pool.alloc(shape, "uint8", align=8 * shape[2])
        if not self.traits.dequantizes:
            self.ready = self.loaded
        self.a_descriptor, self.b_descriptor = (T.local_scalar("uint64") for _ in range(2))

    def x_box(self, stage: Expr, row: Expr = 0) -> Expr:
        return self.loaded.ptr_to([stage, self.x_first + row, 0])

    def w_boxes(self, w: Source, column: Expr, step: Expr, multicast: Multicast) -> Boxes:
        for descriptor, own, row in self.io.w_boxes(w, column, self.w_rows, multicast):
            box = self.loaded.ptr_to([self.pipeline.stage, self.w_first + own, 0])
            at = row, step * self.stride
            yield descriptor, box, halves.coordinates(*at) if self.io.spec.w_parts == 2 else at

    @T.inline
    def start(self, first_row: Expr) -> None:
        wgmma.describe(self.a_descriptor, self.ready.ptr_to([0, first_row, 0]))
        wgmma.describe(self.b_descriptor, self.ready.ptr_to([0, self.a_rows, 0]))
        if self.traits.dequantizes:
            self.phase = 0
        self.order.start(first_row > 0)

    @T.inline
    def issue(self, acc: Buffer, stage: Expr, add: Expr, first_mma_tile: Expr = 0) -> None:
        """Issue one wgmma batch: a stage's products, for as many MMA tiles as `acc` has."""
        a_tile: T.uint64 = wgmma.advanced(self.a_descriptor, stage * (self.rows * ROW_BYTES))
        b_tile: T.uint64 = wgmma.advanced(self.b_descriptor, stage * (self.rows * ROW_BYTES))
        wgmma.begin()
        for part in T.unroll(PARTS):
            for mma_tile in T.unroll(acc.shape[0]):
                along = T.meta_var(part * wgmma.STEP_BYTES)
                down = T.meta_var((first_mma_tile + mma_tile) * wgmma.ROWS * ROW_BYTES)
                a = T.meta_var(wgmma.advanced(a_tile, down + along))
                b = T.meta_var(wgmma.advanced(b_tile, along))
                wgmma.multiply(acc, mma_tile, a, b, self.ptx_type, T.Or(add, part > 0))
        wgmma.commit()

    def _accumulating(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None:
        loop = self._dequantizing if self.traits.dequantizes else self._direct
        loop(acc, steps, thread, issued)

    @T.inline
    def _direct(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None:
        previous: T.int32 = 0
        for step in T.serial(steps, unroll=False):
            self.pipeline.wait_full()
            self.issue(acc, self.pipeline.stage, step > 0)
            wgmma.wait(1)  # this stage's batch stays in flight while the last one's is released
            if step > 0:
                self.pipeline.release(previous, thread)
            previous = self.pipeline.stage
            self.pipeline.advance()
        issued()
        wgmma.wait(0)
        self.pipeline.release(previous, thread)

    @T.inline
    def _promoting(self, acc: Buffer, steps: Expr, thread: Expr, scales: Factors | None) -> None:
        """Each stage starts partial accumulators from zero, which are then added to `acc`."""
        mma_tiles, pipeline = T.meta_var((int(acc.shape[0]), self.pipeline))
        if self.overlaps:
            for _ in T.serial(steps // _RUN, unroll=False):
                self._overlapped_run(acc, thread, scales)
        partial = T.alloc_local((1, int(acc.shape[1])), "float32")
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
    def _issue_ordered(self, partial: Buffer, stage: Expr, thread: Expr) -> None:
        self.order.wait(thread)
        self.issue(partial, stage, False)
        self.order.arrive(thread)

    def _overlapped_run(self, acc: Buffer, thread: Expr, scales: Factors | None) -> None:
        """Promote one stage while the tensor cores multiply the next into other registers."""
        pipeline = self.pipeline
        partials = [T.alloc_local((1, int(acc.shape[1])), "float32") for _ in range(2)]

        @T.inline
        def accumulate(own: Buffer, following: Buffer | None) -> None:
            stage: T.int32 = pipeline.stage
            pipeline.advance()
            if following is not None:
                pipeline.wait_full()
                self._issue_ordered(following, pipeline.stage, thread)
            if scales is not None:
                scales.read(stage, 0)
            wgmma.wait(int(following is not None))
            pipeline.release(stage, thread)
            promote(acc, 0, own, scales)

        pipeline.wait_full()
        self._issue_ordered(partials[0], pipeline.stage, thread)
        for at in range(1, _RUN + 1):
            accumulate(partials[1 - at % 2], partials[at % 2] if at < _RUN else None)

    @T.inline
    def _dequantizing(self, acc: Buffer, steps: Expr, thread: Expr, issued: Callback) -> None:
        """Consumers dequantise a stage into one buffer while the tensor cores read the other."""
        pipeline, threads = T.meta_var((self.pipeline, self.threads))
        for step in T.serial(steps, unroll=False):
            pipeline.wait_full()
            fp4.dequantize(self.loaded, pipeline.stage, self.ready, self.phase, thread, threads)
            memory.fence_async_proxy()  # or wgmma may read before the stores land
            pipeline.release(pipeline.stage, thread)
            wgmma.wait(0)  # so that past the barrier, no warpgroup is reading the other buffer
            barriers.sync(barriers.BarrierId.DEQUANTIZED, threads)
            self.issue(acc, self.phase, step > 0)
            self.phase = self.phase ^ 1
            pipeline.advance()
        wgmma.wait(0)
        issued()
