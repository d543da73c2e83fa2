"""Tiles of q, k and v in shared memory: their loads, and the two products that read them.

A tile is cut into strips of 64 columns, each under the 128-byte swizzle. The QK product reads q
and k along their rows. The PV product takes P from registers, and reads v down its columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import barriers, memory, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.sm90.attention.config import STRIP
from tuner.schedules.cuda.sm90.attention.dequantize import Codes
from tuner.schedules.cuda.sm90.attention.paging import PagedProblem, PagedTask
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task

Source = tuple[Expr, int]  # the descriptor of k or of v, and its strips


@dataclass(frozen=True)
class Landing:
    """Where TMA puts a tile: in the current stage of a pipeline, with so many boxes across."""

    pipeline: Pipeline
    across: int
    nbytes: int
    box: Callable[..., Expr]  # the address of a strip and a row


def describe(io: Problem) -> list[Expr]:
    """On the host: encode the descriptors of q, k and v. In a box, a token's heads lie together."""
    descriptors, rows = [tma.new_descriptor() for _ in range(3)], (io.tile_queries, io.heads.packed)
    if isinstance(io, PagedProblem):
        boxes, axes = (rows, *[(1, io.box_keys, 1)] * 2), None
    else:
        boxes, axes = ((1, *rows), *[(1, io.config.tile_keys, 1)] * 2), (0, 2, 1, 3)
    for descriptor, tensor, box in zip(descriptors, (io.q, io.k, io.v), boxes, strict=True):
        if tensor is io.q or not io.heads.is_fp8:
            tma.encode(descriptor, tensor, (*box, STRIP), axes)
        else:  # in whole rows, and with none of the next head's bytes
            dim = int(tensor.shape[3])
            whole, fetched = (*box, io.heads.code_bytes(-(-dim // STRIP))), 64 if dim % 128 else 128
            tma.encode(descriptor, tensor, whole, axes, swizzled=False, fetched_bytes=fetched)
    return descriptors


@T.meta_class
class Tiles:
    """One pipeline holds tiles of q. The other holds those of k and v, in order of use."""

    producer_warps = 1

    def __init__(self, pool: SMEMPool, problem: Problem) -> None:
        config, self.heads, self.io = problem.config, problem.heads, problem
        self.rows, self.keys, self.strips = config.rows, config.tile_keys, self.heads.strips
        self.kind, q_stages = PTX_TYPES[problem.dtype], config.q_stages(self.heads)
        self.q = pool.alloc((q_stages, self.strips, self.rows, ROW_BYTES), "uint8", align=1024)
        shape = config.stages, self.strips, self.keys, ROW_BYTES
        self.kv = pool.alloc(shape, "uint8", align=1024)
        self.q_pipeline = Pipeline(pool, q_stages, 4 * config.consumers)
        more = max(4 * config.roles(self.heads).converters - 1, 0)  # each of their warps arrives
        self.pipeline = Pipeline(pool, config.stages, 4 * config.consumers, more_producers=more)
        self.pipelines = [self.q_pipeline, self.pipeline]
        if self.heads.is_fp8:
            self.codes = Codes(pool, problem)
            self.pipelines.append(self.codes.pipeline)

    def _landing(self, strips: int) -> Landing:
        """For a tile of k or of v."""
        if not self.heads.is_fp8:
            return Landing(self.pipeline, strips, strips * self.keys * ROW_BYTES, self._current)
        codes, nbytes = self.codes, self.keys * self.heads.code_bytes(strips)
        return Landing(codes.pipeline, 1, nbytes, lambda _, row: codes.current(strips, row))

    def _load(self, to: Landing, source: Sequence[Expr], policy: Expr) -> None:
        """`source` is a descriptor and a row's place."""
        to.pipeline.acquire(to.nbytes)
        for strip in range(to.across):
            at = *source[1:], strip * STRIP
            tma.load(to.box(strip, 0), source[0], at, to.pipeline.barrier(), policy=policy)
        to.pipeline.advance()

    def _load_q(self, q_map: Expr, *place: Expr) -> None:
        def box(strip: int, row: int) -> Expr:
            return self.q.ptr_to([self.q_pipeline.stage, strip, row, 0])

        nbytes = self.heads.tile_bytes(self.io.tile_queries * self.heads.packed)
        self._load(Landing(self.q_pipeline, self.strips, nbytes, box), (q_map, *place), None)

    def load_q(self, q_map: Expr, task: Task) -> None:
        self._load_q(q_map, task.batch, task.query, task.head)

    def load(self, source: Source, task: Task, step: Expr, policy: Expr | None) -> None:
        """Load a tile of k or of v."""
        at = task.batch, task.key(step), T.truncdiv(task.head, self.heads.group)
        self._load(self._landing(source[1]), (source[0], *at), policy)

    def convert(self, strips: int, dtype: str, thread: Expr) -> None:
        """Turn the next tile of an fp8 cache into 16 bits."""
        self.codes.convert(self.pipeline, self._current(), strips, dtype, thread)

    def _current(self, strip: Expr = 0, row: Expr = 0, byte: Expr = 0) -> Expr:
        """An address in the current stage of k or v."""
        return self.kv.ptr_to([self.pipeline.stage, strip, row, byte])

    @T.inline
    def multiply_qk(self, scores: Buffer, consumer: Expr) -> None:
        """Issue `scores = q @ k.T`. The pipeline's current stage must hold a tile of k."""
        q, k = T.local_scalar("uint64"), T.local_scalar("uint64")
        wgmma.describe(q, self.q.ptr_to([self.q_pipeline.stage, 0, consumer * wgmma.ROWS, 0]))
        wgmma.describe(k, self._current())
        wgmma.begin()
        for part in T.unroll(-(-self.heads.dim // 16)):
            strip, along = T.meta_var((part // 4 * ROW_BYTES, part % 4 * wgmma.STEP_BYTES))
            a = T.meta_var(wgmma.advanced(q, strip * self.rows + along))
            b = T.meta_var(wgmma.advanced(k, strip * self.keys + along))
            wgmma.multiply(scores, 0, a, b, self.kind, part > 0)
        wgmma.commit()

    @T.inline
    def multiply_pv(self, acc: Buffer, weights: Buffer) -> None:
        """Issue `acc += weights @ v`. The pipeline's current stage must hold a tile of v."""
        v, tile = T.local_scalar("uint64"), T.meta_var(self._current())
        # In units of 16 bytes: from one strip to the next, and from eight keys to the next eight.
        T.cuda.wgmma.encode_matrix_descriptor(T.address_of(v), tile, self.keys * 8, 64, 3)
        shape = T.meta_var(f"m{wgmma.ROWS}n{self.heads.v_strips * STRIP}k16")
        kind = T.meta_var(PTX_TYPES[self.io.pv_dtype])
        wgmma.begin()
        for part in T.unroll(self.keys // 16):
            T.ptx[f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind}"](
                *[acc[0, j] for j in range(self.heads.v_strips * STRIP // 2)],
                *[weights[4 * part + j] for j in range(4)],
                wgmma.advanced(v, part * 16 * ROW_BYTES), True, 1, 1, 1,
            )  # fmt: skip
        wgmma.commit()

    @T.inline
    def clear_padding(self, task: Task, step: Expr, thread: Expr) -> None:
        """Zero the rows of v past the sequence's end: a weight of zero does not stop a NaN.

        Each consumer clears them all, and so waits for no other.
        """
        if self.io.has_lengths:
            valid: T.int32 = T.max(task.length - task.key(step), 0)
            if valid < self.keys:
                for row in T.serial(valid + thread % 128 // 8, self.keys, step=16, unroll=False):
                    for strip in T.unroll(self.heads.v_strips):
                        to = T.meta_var(self._current(strip, row, thread % 8 * 16))
                        T.ptx["st.shared.v4.b32"](to, *[T.uint32(0)] * 4)
                memory.fence_async_proxy()
                barriers.sync(barriers.BarrierId.PADDING_CLEARED, 128, thread // 128)


@T.meta_class
class PagedTiles(Tiles):
    """Whole warps produce. Each lane looks up some of a tile's pages, and copies them.

    A warp issues its lanes' copies one by one, so up to four warps share them. Each has a copy in
    every tile, and so cannot miss a phase.
    """

    io: PagedProblem

    def __init__(self, pool: SMEMPool, problem: PagedProblem, warp: Expr, lane: Expr) -> None:
        super().__init__(pool, problem)
        self.lane, self.boxes = lane, self.keys // problem.box_keys
        self.producer_warps = min(self.boxes, 4)
        self.first_box = lane * self.producer_warps + warp if self.producer_warps > 1 else lane

    @T.inline
    def load_q(self, q_map: Expr, task: PagedTask) -> None:
        if self.first_box == 0:
            self._load_q(q_map, task.token + task.query, task.head)
        T.cuda.warp_sync()

    @T.inline
    def load(self, source: Source, task: PagedTask, step: Expr, policy: Expr | None) -> None:
        to, lanes = T.meta_var((self._landing(source[1]), 32 * self.producer_warps))
        turns, size = T.meta_var((-(-self.boxes // lanes), self.io.box_keys))
        places = T.alloc_local((turns, 2), "int32")
        for turn in T.unroll(turns):  # before the wait, which hides them
            key = T.meta_var(task.key(step) + (lanes * turn + self.first_box) * size)
            page, slot = T.meta_var(task.page_of(key))
            places[turn, 0] = page
            places[turn, 1] = slot
        if self.lane == 0:
            to.pipeline.wait_empty()
            if self.first_box == 0 if self.producer_warps > 1 else True:
                barriers.expect_bytes(to.pipeline.barrier(), to.nbytes)
        T.cuda.warp_sync()
        head = T.meta_var(T.truncdiv(task.head, self.heads.group))
        for turn in T.unroll(turns):
            if lanes * turn + self.first_box < self.boxes:
                for strip in T.unroll(to.across):
                    box = T.meta_var(to.box(strip, (lanes * turn + self.first_box) * size))
                    at = T.meta_var((places[turn, 0], places[turn, 1], head, strip * STRIP))
                    tma.load(box, source[0], at, to.pipeline.barrier(), policy=policy)
        to.pipeline.advance()
