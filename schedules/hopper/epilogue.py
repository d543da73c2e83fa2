"""From a warp's sums to its rows of the output.

In wgmma's layout a lane holds, for each group g of eight columns, columns 8g + 2(lane % 4) and the
next one: in sums 4g and 4g + 1 for row lane // 4, and in 4g + 2 and 4g + 3 for eight rows below.
"""

from typing import Any

from tvm.script import tirx as T

from tuner.ops.dtypes import DTYPES
from tuner.schedules.hopper import finish, tma, wgmma
from tuner.schedules.hopper.operands import Operands

WARP_ROWS = 16


@T.meta_class
class TileVectors:
    """A tile's scales and bias, fetched before its main loop and applied after it.

    Each lane keeps its own rows' values; the columns' are spread over the warp.
    """

    def __init__(self, operands: Operands, slabs: int, columns: int, lane: Any) -> None:
        self.operands, self.spec, self.slabs, self.lane = operands, operands.spec, slabs, lane
        self.count = -(-columns // 32)
        self.x_scale = T.alloc_local((slabs, 2), "uint32")
        self.w_scale, self.bias = (T.alloc_local((self.count,), "uint32") for _ in range(2))

    @T.inline
    def fetch(self, row: Any, column: Any) -> None:
        """`row` is the warp's first."""
        if self.spec.scales_result("x"):
            for i in T.unroll(2 * self.slabs):
                at = T.meta_var(row + i // 2 * wgmma.ROWS + i % 2 * 8 + self.lane // 4)
                finish.fetch(self.x_scale[i // 2, i % 2], self.operands.x_scale, at)
        for i in T.unroll(self.count):
            if self.spec.scales_result("w"):
                finish.fetch(self.w_scale[i], self.operands.w_scale, column + i * 32 + self.lane)
            if self.spec.bias:
                finish.fetch(self.bias[i], self.operands.bias, column + i * 32 + self.lane)

    @T.inline
    def apply(self, words: Any, sums: Any, slab: Any, g: Any) -> None:
        """Finish the lane's four sums of one group of eight columns."""
        w_scale, bias = T.local_scalar("uint32"), T.local_scalar("uint32")
        for j in T.unroll(2):
            if self.spec.scales_result("w"):
                self._gather(w_scale, self.w_scale, g, j)
            if self.spec.bias:
                self._gather(bias, self.bias, g, j)
            for i in T.unroll(2):
                total, x_scale = T.meta_var((sums[slab, 4 * g + 2 * i + j], self.x_scale[slab, i]))
                finish.finish(words[2 * i + j], self.spec, total, x_scale, w_scale, bias)

    @T.inline
    def _gather(self, value: Any, spread: Any, g: Any, j: Any) -> None:
        holder = T.meta_var(T.cast(g % 4 * 8 + self.lane % 4 * 2 + j, "uint32"))
        T.ptx.shfl_sync.idx.b32(value, spread[g // 4], holder, T.uint32(31), T.uint32(2**32 - 1))


@T.meta_class
class Writer:
    """Each warp stages its own 16 rows through two slots, so no barrier spans the block."""

    def __init__(self, pool: Any, warps: int, row_bytes: int, dtype: str) -> None:
        self.row_bytes, self.dtype = row_bytes, dtype
        self.columns = row_bytes // DTYPES[dtype].itemsize
        self.slots = pool.alloc((warps, 2, WARP_ROWS * row_bytes), "uint8", align=1024)
        self.slot = T.local_scalar("int32")

    def place(self, warp: Any, row: Any, byte: Any) -> Any:
        """An address in the slot, under the swizzle that the output's descriptor undoes."""
        offset = row * self.row_bytes + byte
        swizzled = offset ^ ((offset >> 7) % (self.row_bytes // 16) * 16)
        return self.slots.ptr_to([warp, self.slot, swizzled])

    @T.inline
    def start(self) -> None:
        self.slot = 0

    @T.inline
    def write(
        self,
        sums: Any,
        slab: Any,
        vectors: TileVectors,
        tensor_map: Any,
        row: Any,
        column: Any,
        warp: Any,
    ) -> None:
        """Finish and store `sums[slab]`, this warp's 16 rows, from `row` and `column` on."""
        for chunk in T.unroll(sums.shape[1] * 2 // self.columns):
            tma.wait_stores_read(1)
            T.cuda.warp_sync()
            for q in T.unroll(self.row_bytes // 32):
                self._stage(sums, slab, vectors, chunk * self.columns // 8, q, warp)
            T.ptx.fence.proxy.async_.shared__cta()  # or TMA may read the slot before these land
            T.cuda.warp_sync()
            if vectors.lane == 0:
                box = T.meta_var(self.slots.ptr_to([warp, self.slot, 0]))
                tma.store(box, tensor_map, row, column + chunk * self.columns)
            self.slot = self.slot ^ 1

    @T.inline
    def _stage(self, sums: Any, slab: Any, vectors: Any, group: Any, q: Any, warp: Any) -> None:
        """Piece `q`, of 32 bytes, of each row of the slot that starts at this group of columns."""
        words, lane = T.alloc_local((4,), "uint32"), T.meta_var(vectors.lane)
        if DTYPES[self.dtype].itemsize == 4:
            vectors.apply(words, sums, slab, group + q)
            for i in T.unroll(2):
                at = T.meta_var(self.place(warp, lane // 4 + i * 8, q * 32 + lane % 4 * 8))
                T.ptx.st.shared.v2.b32(at, words[2 * i], words[2 * i + 1])
        else:
            packed = T.alloc_local((4,), "uint32")
            for half in T.unroll(2):
                vectors.apply(words, sums, slab, group + q * 2 + half)
                for i in T.unroll(2):
                    finish.round_pair(
                        packed[2 * half + i], words[2 * i], words[2 * i + 1], self.dtype
                    )
            T.ptx["stmatrix.sync.aligned.m8n8.x4.shared.b16"](
                self.place(warp, lane % 16, q * 32 + lane // 16 * 16),
                *[packed[r] for r in range(4)],
            )

    @T.inline
    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        tma.wait_stores_read(0)
