"""The dense main loop: stages of two K-major operands, and the loops that multiply them."""

from collections.abc import Sequence

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.collective.ordered_barrier import OrderedBarrier
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import barriers, memory, wgmma
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.sm90.gemm.base import MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4, halves
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Callback, Share, promote
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import RUN, BlockScales
from tuner.schedules.cuda.sm90.gemm.mainloop.boxed import BoxedMainloop, Boxes
from tuner.schedules.cuda.sm90.gemm.operands import Operands


def _read(scales: BlockScales, stage: Expr, place: Expr, mma_tile: int) -> None:
    """An unrolled run starts its scales only once its first batch is in flight."""
    if isinstance(place, int) and place == mma_tile == 0:
        scales.start_run()
    scales.read(stage, place, mma_tile)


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

    def w_boxes(self, w: Share, step: Expr) -> Boxes:
        for descriptor, own, row in self.io.w_boxes(w.source, w.first, self.w_rows, w.multicast):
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

    def operands(self, stage: Expr) -> list[Expr]:
        """Work out the descriptors of a stage's two tiles now."""
        starts = self.a_descriptor, self.b_descriptor
        offset = stage * (self.rows * ROW_BYTES)
        return in_registers([wgmma.advanced(start, offset) for start in starts], "uint64")

    @T.inline
    def issue(self, acc: Buffer, tiles: list[Expr], add: Expr, first_mma_tile: Expr = 0) -> None:
        """Issue one wgmma batch: a stage's products, for as many MMA tiles as `acc` has."""
        wgmma.begin()
        for part in T.unroll(wgmma.STEPS):
            for mma_tile in T.unroll(acc.shape[0]):
                along = T.meta_var(part * wgmma.STEP_BYTES)
                down = T.meta_var((first_mma_tile + mma_tile) * wgmma.ROWS * ROW_BYTES)
                a = T.meta_var(wgmma.advanced(tiles[0], down + along))
                b = T.meta_var(wgmma.advanced(tiles[1], along))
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
            self.issue(acc, self.operands(self.pipeline.stage), step > 0)
            wgmma.wait(1)  # this stage's batch stays in flight while the last one's is released
            if step > 0:
                self.pipeline.release(previous, thread)
            previous = self.pipeline.stage
            self.pipeline.advance()
        issued()
        wgmma.wait(0)
        self.pipeline.release(previous, thread)

    def _promoting(
        self, acc: Buffer, steps: Expr, thread: Expr, scales: BlockScales | None
    ) -> None:
        """Each stage starts partial accumulators from zero, which are then added to `acc`.

        Stages go in unrolled runs, since ptxas serialises a batch that outlives an iteration.
        """
        with T.serial(steps // RUN, unroll=False):
            (self._overlapped_run if self.overlaps else self._run)(acc, range(RUN), thread, scales)
        if scales:
            scales.start_run()
        with T.serial(steps % RUN, unroll=False) as place:
            self._run(acc, [place], thread, scales)

    def _run(
        self, acc: Buffer, places: Sequence[Expr], thread: Expr, scales: BlockScales | None
    ) -> None:
        """A warpgroup has only the other's batch in which to promote, so it does all else first."""
        partial, pipeline = T.alloc_local((1, int(acc.shape[1])), "float32"), self.pipeline
        last, tiles = int(acc.shape[0]) - 1, self.operands(pipeline.stage)
        pipeline.wait_full()
        for at, place in enumerate(places):
            (stage,) = in_registers([pipeline.stage], "int32")
            for mma_tile in range(last + 1):
                self.issue(partial, tiles, False, mma_tile)
                if scales:
                    _read(scales, stage, place, mma_tile)
                if mma_tile == last:
                    pipeline.advance()
                    if at + 1 < len(places):
                        tiles = self.operands(pipeline.stage)
                        pipeline.wait_full()
                wgmma.wait(0)
                if mma_tile == last:
                    pipeline.release(stage, thread)
                promote(acc, mma_tile, partial, scales)

    def _issue_ordered(self, partial: Buffer, thread: Expr) -> None:
        tiles = self.operands(self.pipeline.stage)
        self.pipeline.wait_full()
        self.order.wait(thread)
        self.issue(partial, tiles, False)
        self.order.arrive(thread)

    def _overlapped_run(
        self, acc: Buffer, places: Sequence[Expr], thread: Expr, scales: BlockScales | None
    ) -> None:
        """Promote one stage while the tensor cores multiply the next into other registers."""
        pipeline = self.pipeline
        partials = [T.alloc_local((1, int(acc.shape[1])), "float32") for _ in range(2)]
        self._issue_ordered(partials[0], thread)
        for at, place in enumerate(places):
            (stage,), has_next = in_registers([pipeline.stage], "int32"), at + 1 < len(places)
            pipeline.advance()
            if has_next:
                self._issue_ordered(partials[1 - at % 2], thread)
            if scales:
                _read(scales, stage, place, 0)
            wgmma.wait(int(has_next))
            pipeline.release(stage, thread)
            promote(acc, 0, partials[at % 2], scales)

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
            self.issue(acc, self.operands(self.phase), step > 0)
            self.phase = self.phase ^ 1
            pipeline.advance()
        wgmma.wait(0)
        issued()
