"""From a consumer's sums to its part of y, through slots of shared memory that TMA stores.

In wgmma's layout a lane holds, for each group g of eight columns, columns 8g + 2(lane % 4) and the
next one: in sums 4g and 4g + 1 for row lane // 4, and in 4g + 2 and 4g + 3 for eight rows below.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tvm.script import tirx as T

from tuner.schedules.cuda.collective.epilogue import TileVectors
from tuner.schedules.cuda.layouts import ROW_BYTES, Box
from tuner.schedules.cuda.ptx import arithmetic, tma, wgmma

_BARRIERS = 6  # the first of two named ones


class _Writer:
    """A team of warps stages pieces of its result through its own slots.

    `boxes` cover one slab, and `maps` describes y for each of their widths.
    """

    team: int

    def __init__(
        self, pool: Any, warps: int, count: int, boxes: Sequence[Box], maps: Mapping[int, Any]
    ) -> None:
        self.count, self.boxes, self.maps = count, boxes, maps
        self.slots = pool.alloc((warps // self.team, count, boxes[0].nbytes), "uint8", align=1024)

    def write(self, acc: Any, vectors: TileVectors, row: Any, column: Any, warp: Any) -> None:
        """Finish and store the sums of the warpgroup whose part of y starts there.

        The fence before a store is slow, so one serves the whole tile if the slots hold it, and
        the next tile starts while the stores drain. Otherwise the slots' halves take turns.
        """
        pieces = [(mma_tile, box) for mma_tile in range(int(acc.shape[0])) for box in self.boxes]
        size = self.count if len(pieces) <= self.count else max(self.count // 2, 1)
        halves = min(self.count // size, 2)
        for turn, start in enumerate(range(0, len(pieces), size)):
            batch = list(enumerate(pieces[start : start + size], turn % halves * size))
            tma.wait_stores_read(min(turn, halves - 1))
            self._sync(warp)
            for slot, (mma_tile, box) in batch:
                self._stage(acc, mma_tile, vectors, box, warp, slot)
            T.evaluate(T.ptx.fence.proxy.async_.shared__cta())  # or TMA may read before these land
            self._sync(warp)
            with T.If(warp % self.team * 32 + vectors.lane == 0), T.Then():
                for slot, (mma_tile, box) in batch:
                    self._store(mma_tile, box, row, column, warp, slot)
                tma.commit_stores()

    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        tma.wait_stores_read(0)

    def _at(self, warp: Any, slot: int, width: int, row: Any, byte: Any) -> Any:
        """An address in a slot, under the swizzle that y's descriptor undoes."""
        if width in tma.SWIZZLES:
            byte ^= row // (ROW_BYTES // width) % (width // 16) * 16
        return self.slots.ptr_to([warp // self.team, slot, row * width + byte])

    def _sync(self, warp: Any) -> None:
        if self.team == 1:
            T.evaluate(T.cuda.warp_sync())
        else:
            T.evaluate(T.ptx.bar.sync(T.cast(_BARRIERS + warp // 4, "uint32"), T.uint32(128)))

    def _stage(self, acc: Any, mma_tile: int, vectors: Any, box: Box, warp: Any, slot: int) -> None:
        raise NotImplementedError

    def _store(self, mma_tile: int, box: Box, row: Any, column: Any, warp: Any, slot: int) -> None:
        raise NotImplementedError


@T.inline
def _store_halves(acc: Any, mma_tile: int, vectors: Any, group: Any, name: str, to: Any) -> None:
    """Two groups of eight columns, as 16-bit values."""
    words, packed = T.alloc_local((4,), "uint32"), T.alloc_local((4,), "uint32")
    for half in T.unroll(2):
        vectors.apply(words, acc, mma_tile, group + half)
        for i in T.unroll(2):
            low, high = T.meta_var((words[2 * i], words[2 * i + 1]))
            arithmetic.round_pair(packed[2 * half + i], low, high, vectors.spec.out_dtype)
    T.ptx[f"stmatrix.sync.aligned.m8n8.{name}.shared.b16"](to, *[packed[r] for r in range(4)])


@T.meta_class
class EpilogueStore(_Writer):
    """Each warp has its own 16 rows of y, so no barrier spans the block."""

    team = 1

    @T.inline
    def _stage(self, acc: Any, mma_tile: int, vectors: Any, box: Box, warp: Any, slot: int) -> None:
        lane, group = T.meta_var((vectors.lane, box.first // 8))
        for q in T.unroll(box.width // 32):
            if vectors.out_bytes == 2:
                to = T.meta_var(
                    self._at(warp, slot, box.width, lane % 16, q * 32 + lane // 16 * 16)
                )
                _store_halves(acc, mma_tile, vectors, group + q * 2, "x4", to)
            else:
                words = T.alloc_local((4,), "uint32")
                vectors.apply(words, acc, mma_tile, group + q)
                for i in T.unroll(2):
                    row, byte = T.meta_var((lane // 4 + i * 8, q * 32 + lane % 4 * 8))
                    to = T.meta_var(self._at(warp, slot, box.width, row, byte))
                    T.ptx.st.shared.v2.b32(to, words[2 * i], words[2 * i + 1])

    def _store(self, mma_tile: int, box: Box, row: Any, column: Any, warp: Any, slot: int) -> None:
        own = row + mma_tile * wgmma.ROWS + warp % 4 * box.rows
        tma.store(self.slots.ptr_to([warp, slot, 0]), self.maps[box.width], own, column + box.first)


@T.meta_class
class TransposedStore(_Writer):
    """The sums' rows are y's columns, so it takes a warpgroup to fill 128 bytes of a row of y."""

    team = 4

    @T.inline
    def _stage(self, acc: Any, mma_tile: int, vectors: Any, box: Box, warp: Any, slot: int) -> None:
        lane, group = T.meta_var((vectors.lane, box.first // 8))
        if vectors.out_bytes == 2:
            for q in T.unroll(box.rows // 16):
                row = T.meta_var(q * 16 + lane // 16 * 8 + lane % 8)
                to = T.meta_var(
                    self._at(warp, slot, ROW_BYTES, row, warp % 4 * 32 + lane // 8 % 2 * 16)
                )
                _store_halves(acc, mma_tile, vectors, group + q * 2, "x4.trans", to)
        else:  # two boxes, one below the other
            words = T.alloc_local((4,), "uint32")
            for q in T.unroll(box.rows // 8):
                vectors.apply(words, acc, mma_tile, group + q)
                for s in T.unroll(4):
                    i, j = T.meta_var(wgmma.position(s, lane))
                    row, byte = T.meta_var(
                        (warp // 2 % 2 * box.rows + q * 8 + j, warp % 2 * 64 + i * 4)
                    )
                    T.ptx.st.shared.b32(self._at(warp, slot, ROW_BYTES, row, byte), words[s])

    def _store(self, mma_tile: int, box: Box, row: Any, column: Any, warp: Any, slot: int) -> None:
        for half in range(box.width // ROW_BYTES):
            source = self.slots.ptr_to([warp // 4, slot, half * box.rows * ROW_BYTES])
            own = column + mma_tile * wgmma.ROWS + half * 32
            tma.store(source, self.maps[box.width], row + box.first, own)
