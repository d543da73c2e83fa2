"""Tiles of q, k and v in shared memory: their loads, and the two products that read them.

A tile is cut into strips of 64 columns, each under the 128-byte swizzle. The QK product reads q
and k along their rows. The PV product takes P from registers, and reads v down its columns.
"""

from collections.abc import Sequence

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import barriers, memory, tma, wgmma
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES
from tuner.schedules.cuda.sm90.attention.config import STRIP
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task


def describe(io: Problem) -> list[Expr]:
    """On the host: encode the descriptors of q, k and v. In a box, a token's heads lie together."""
    descriptors, cache = [tma.new_descriptor() for _ in range(3)], (io.config.tile_keys, 1)
    boxes = (io.tile_queries, io.heads.packed), cache, cache
    for descriptor, tensor, box in zip(descriptors, (io.q, io.k, io.v), boxes, strict=True):
        tma.encode(descriptor, tensor, (1, *box, STRIP), axes=(0, 2, 1, 3))
    return descriptors


@T.meta_class
class Tiles:
    """One pipeline holds tiles of q. The other holds those of k and v, in order of use."""

    def __init__(self, pool: SMEMPool, problem: Problem) -> None:
        config, self.heads, self.io = problem.config, problem.heads, problem
        self.rows, self.keys, self.strips = config.rows, config.tile_keys, self.heads.strips
        self.kind, q_stages = PTX_TYPES[problem.dtype], config.q_stages(self.heads)
        self.q = pool.alloc((q_stages, self.strips, self.rows, ROW_BYTES), "uint8", align=1024)
        shape = config.stages, self.strips, self.keys, ROW_BYTES
        self.kv = pool.alloc(shape, "uint8", align=1024)
        self.q_pipeline = Pipeline(pool, q_stages, 4 * config.consumers)
        self.pipeline = Pipeline(pool, config.stages, 4 * config.consumers)

    def _load(
        self, pipeline: Pipeline, tiles: Buffer, rows: int, source: Sequence[Expr], policy: Expr
    ) -> None:
        """`source` is a descriptor, followed by the sequence, the token and the head."""
        pipeline.acquire(self.heads.tile_bytes(rows))
        for strip in range(self.strips):
            box, at = tiles.ptr_to([pipeline.stage, strip, 0, 0]), (*source[1:], strip * STRIP)
            tma.load(box, source[0], at, pipeline.barrier(), policy=policy)
        pipeline.advance()

    def load_q(self, q_map: Expr, task: Task) -> None:
        rows = self.io.tile_queries * self.heads.packed
        self._load(self.q_pipeline, self.q, rows, (q_map, task.batch, task.query, task.head), None)

    def load(self, tensor_map: Expr, task: Task, step: Expr, policy: Expr | None) -> None:
        """Load a tile of k or of v."""
        source = tensor_map, task.batch, task.key(step), T.truncdiv(task.head, self.heads.group)
        self._load(self.pipeline, self.kv, self.keys, source, policy)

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
        shape = T.meta_var(f"m{wgmma.ROWS}n{self.strips * STRIP}k16")
        wgmma.begin()
        for part in T.unroll(self.keys // 16):
            T.ptx[f"wgmma.mma_async.sync.aligned.{shape}.f32.{self.kind}.{self.kind}"](
                *[acc[0, j] for j in range(self.strips * STRIP // 2)],
                *[weights[4 * part + j] for j in range(4)],
                wgmma.advanced(v, part * 16 * ROW_BYTES), True, 1, 1, 1,
            )  # fmt: skip
        wgmma.commit()

    @T.inline
    def clear_padding(self, task: Task, step: Expr, thread: Expr) -> None:
        """Zero the rows of v past the sequence's end: a weight of zero does not stop a NaN.

        Each consumer clears them all, and so waits for no other.
        """
        if "kv_lens" in self.io.options:
            valid: T.int32 = T.max(task.length - task.key(step), 0)
            if valid < self.keys:
                for row in T.serial(valid + thread % 128 // 8, self.keys, step=16, unroll=False):
                    for strip in T.unroll(self.strips):
                        to = T.meta_var(self._current(strip, row, thread % 8 * 16))
                        T.ptx["st.shared.v4.b32"](to, *[T.uint32(0)] * 4)
                memory.fence_async_proxy()
                barriers.sync(barriers.BarrierId.PADDING_CLEARED, 128, thread // 128)
