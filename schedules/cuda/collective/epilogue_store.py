"""The epilogue's store: results go through slots of shared memory, which TMA writes out."""

from collections.abc import Mapping, Sequence

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Per
from tuner.schedules.cuda.collective.broadcast import BroadcastOperands
from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.ptx import arithmetic, barriers, memory, mma, tma, wgmma


class BoxStore:
    """Each `sharing` warps stage pieces of their result through `count` slots of their own.

    `boxes` cover one MMA tile, and `descriptors` describe the result for each of their widths.
    """

    sharing: int
    fetched: int  # the most groups of columns whose elementwise operands are loaded ahead

    def __init__(
        self, pool: SMEMPool, warps: int, count: int, boxes: Sequence[Box],
        descriptors: Mapping[int, Expr], warp: Expr, lane: Expr,
    ) -> None:  # fmt: skip
        self.count, self.boxes, self.descriptors = count, boxes, descriptors
        self.warp, self.lane = warp, lane
        shape = warps // self.sharing, count, boxes[0].nbytes
        self.slots = pool.alloc(shape, "uint8", align=1024)

    def write(self, operands: BroadcastOperands, row: Expr, column: Expr, spare: int = 0) -> None:
        """Finish and store the tile of the warpgroup whose accumulators start there.

        A thread has `spare` registers for the elementwise operands of later boxes.

        The fence before a store is slow, so one serves the whole tile if the slots hold it, and
        the next tile starts while the stores drain. Otherwise the slots' halves take turns.
        """
        self.operands, self.epilogue = operands, operands.epilogue
        self.itemsize = DTYPES[self.epilogue.out_dtype].itemsize
        pieces = [(tile, box) for tile in range(int(operands.acc.shape[0])) for box in self.boxes]
        if self.sharing > 1 and self.epilogue.operands(Per.ELEMENT):
            pieces.sort(
                key=lambda piece: piece[1].first
            )  # so that a row's address is soon done with
        size = self.count if len(pieces) <= self.count else max(self.count // 2, 1)
        halves = min(self.count // size, 2)
        for iteration, start in enumerate(range(0, len(pieces), size)):
            batch = list(enumerate(pieces[start : start + size], iteration % halves * size))
            self._load_ahead(pieces[start:], spare)
            tma.wait_stores_read(min(iteration, halves - 1))
            self._sync()
            for at, (slot, (mma_tile, box)) in enumerate(batch, start):
                self._load_ahead(pieces[at:], spare)
                self._stage(mma_tile, box, slot)
            memory.fence_async_proxy()
            self._sync()
            with T.If(self.warp % self.sharing * 32 + self.lane == 0), T.Then():
                for slot, (mma_tile, box) in batch:
                    self._store(mma_tile, box, slot, row, column)
                tma.commit_stores()

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        tma.wait_stores_read(0)

    def _fetches(self, box: Box) -> list[tuple[int, int]]:
        """The first group of columns, and the count of groups, of each fetch for a box."""
        most = self.fetched * (1 + self.operands.loads_pairs)
        first, end = box.first // 8, (box.first + box.columns) // 8
        return [(own, min(end - own, most)) for own in range(first, end, most)]

    def _load_ahead(self, pieces: Sequence[tuple[int, Box]], spare: int) -> None:
        """A box that waited for its own loads would wait for L2."""
        if self.operands.loads_pairs:
            fetches = [(tile, *own) for tile, box in pieces for own in self._fetches(box)]
            each = 2 * fetches[0][2] * len(self.epilogue.operands(Per.ELEMENT))
            for fetch in fetches[: spare // each]:
                self.operands.load_pairs(*fetch)

    def _stage(self, mma_tile: int, box: Box, slot: int) -> None:
        """Write a box's results to a slot: by `stmatrix` if they are whole tiles of 16 bits."""
        by_matrix = self.itemsize == 2 and self.epilogue.results == self.epilogue.span
        for first, groups in self._fetches(box):
            done = first - box.first // 8
            self.operands.fetch_elements(mma_tile, first, groups)
            with T.unroll(groups // (1 + by_matrix)) as q:
                if by_matrix:
                    self._stage_matrices(mma_tile, first + 2 * q, box, slot, done // 2 + q)
                else:
                    self._stage_group(
                        self.operands.finish(mma_tile, first + q), box, slot, done + q
                    )

    def _stage_matrices(self, mma_tile: int, group: Expr, box: Box, slot: int, q: Expr) -> None:
        """Two groups of eight columns, which are the box's q-th pair."""
        packed = T.alloc_local((4,), "uint32")
        with T.unroll(2) as half:
            words = self.operands.finish(mma_tile, group + half)
            for i in range(2):
                pair = words[2 * i], words[2 * i + 1]
                arithmetic.round_pair(packed[2 * half + i], *pair, self.epilogue.out_dtype)
        name, row, byte = self._matrix_row(q)
        to, four = self._at(slot, box.width, row, byte), (packed[at] for at in range(4))
        T.evaluate(T.ptx[f"stmatrix.sync.aligned.m8n8.{name}.shared.b16"](to, *four))

    def _at(self, slot: int, width: int, row: Expr, byte: Expr) -> Expr:
        """An address in a slot, under the swizzle that the result's descriptor undoes."""
        if width in tma.SWIZZLES:
            byte ^= row // (ROW_BYTES // width) % (width // 16) * 16
        return self.slots.ptr_to([self.warp // self.sharing, slot, row * width + byte])

    def _sync(self) -> None:
        if self.sharing == 1:
            T.evaluate(T.cuda.warp_sync())
        else:
            barriers.sync(barriers.BarrierId.EPILOGUE, 128, self.warp // 4)

    def _matrix_row(self, q: Expr) -> tuple[str, Expr, Expr]:
        """The form of `stmatrix`, and the row and the byte in the box that this lane names."""
        raise NotImplementedError

    def _stage_group(self, words: Buffer, box: Box, slot: int, g: Expr) -> None:
        """Write the results of the box's g-th group of columns."""
        raise NotImplementedError

    def _store(self, mma_tile: int, box: Box, slot: int, row: Expr, column: Expr) -> None:
        raise NotImplementedError


@T.meta_class
class EpilogueStore(BoxStore):
    """Each warp has its own 16 rows of the result, so no barrier spans the block."""

    sharing, fetched = 1, 8

    def _matrix_row(self, q: Expr) -> tuple[str, Expr, Expr]:
        return "x4", self.lane % 16, q * 32 + self.lane // 16 * 16

    def _stage_group(self, words: Buffer, box: Box, slot: int, g: Expr) -> None:
        count = self.epilogue.narrowed(2)
        for i in range(2):
            byte = (g * 4 + self.lane % 4) * count * self.itemsize
            to = self._at(slot, box.width, self.lane // 4 + i * 8, byte)
            results = [words[2 * i + j] for j in range(count)]
            memory.store_values(to, results, self.epilogue.out_dtype, "shared")

    def _store(self, mma_tile: int, box: Box, slot: int, row: Expr, column: Expr) -> None:
        own = row + mma_tile * wgmma.ROWS + self.warp % 4 * box.rows
        at = own, self.epilogue.narrowed(column + box.first)
        tma.store(self.slots.ptr_to([self.warp, slot, 0]), self.descriptors[box.width], at)


@T.meta_class
class TransposedStore(BoxStore):
    """The accumulators' rows are the result's columns, so a warpgroup fills each row of a box.

    A box that is wider than 128 bytes is stored as two, which lie one below the other in its slot.
    """

    sharing, fetched = 4, 2

    def _matrix_row(self, q: Expr) -> tuple[str, Expr, Expr]:
        row = q * 16 + self.lane // 16 * 8 + self.lane % 8
        return "x4.trans", row, self.warp % 4 * 32 + self.lane // 8 % 2 * 16

    def _stage_group(self, words: Buffer, box: Box, slot: int, g: Expr) -> None:
        with T.If(self.operands.thread.has_result(self.lane // 4)), T.Then(), T.unroll(4) as s:
            i, j = mma.position(s, self.lane)
            byte = self.epilogue.narrowed(self.warp % 4 * 16 + i) * self.itemsize
            row = byte // ROW_BYTES * box.rows + g * 8 + j
            to = self._at(slot, min(box.width, ROW_BYTES), row, byte % ROW_BYTES)
            memory.store_values(to, [words[s]], self.epilogue.out_dtype, "shared")

    def _store(self, mma_tile: int, box: Box, slot: int, row: Expr, column: Expr) -> None:
        for half in range(-(-box.width // ROW_BYTES)):
            source = self.slots.ptr_to([self.warp // 4, slot, half * box.rows * ROW_BYTES])
            at = row + box.first, self.epilogue.narrowed(column + mma_tile * wgmma.ROWS) + half * 32
            tma.store(source, self.descriptors[box.width], at)
