"""From a warp's fp32 sums to 16-bit rows of the output.

In wgmma's layout a lane holds, for each group g of eight columns, columns 8g + 2(lane % 4) and the
next one: in sums 4g and 4g + 1 for row lane // 4, and in 4g + 2 and 4g + 3 for eight rows below.
"""

from typing import Any

from tvm.script import tirx as T

from tuner.schedules.hopper import tma, wgmma

WARP_ROWS = 16


@T.meta_class
class Bias:
    """A tile's bias, spread over a warp's lanes in pairs: fetched early, and added late."""

    def __init__(self, vector: Any, columns: int, lane: Any) -> None:
        self.vector, self.columns, self.lane = vector, columns, lane
        self.count = -(-columns // 64)
        self.pairs = T.alloc_local((self.count,), "uint32")

    @T.inline
    def fetch(self, first: Any) -> None:
        """Nothing waits for these loads until the main loop is over."""
        for i in T.unroll(self.count):
            # Columns past the edge are never stored, so any value in bounds will do for them.
            at = T.meta_var(T.min(first + i * 64 + self.lane * 2, self.vector.shape[0] - 2))
            T.ptx["ld.global.b32"](self.pairs[i], self.vector.ptr_to([at]))

    @T.inline
    def add(self, sums: Any, slab: Any, g: Any) -> None:
        """Add it to one group of eight columns."""
        pair = T.local_scalar("uint32")
        source = T.meta_var(T.cast(g % 8 * 4 + self.lane % 4, "uint32"))
        T.ptx.shfl_sync.idx.b32(pair, self.pairs[g // 8], source, T.uint32(31), T.uint32(2**32 - 1))
        for j in T.unroll(4):
            sums[slab, 4 * g + j] += wgmma.half_of(pair, j % 2, str(self.vector.dtype))


@T.meta_class
class Writer:
    """Each warp stages its own 16 rows through two slots, so no barrier spans the block."""

    def __init__(self, pool: Any, warps: int, columns: int, dtype: str) -> None:
        self.columns, self.dtype = columns, dtype
        self.slots = pool.alloc((warps, 2, WARP_ROWS * columns), dtype, align=1024)
        self.slot = T.local_scalar("int32")

    def swizzled(self, offset: Any) -> Any:
        """An element's offset in a slot, under the swizzle that the output's descriptor undoes."""
        return offset ^ ((offset >> 6) % (self.columns // 8) * 8)

    @T.inline
    def start(self) -> None:
        self.slot = 0

    @T.inline
    def write(
        self,
        sums: Any,
        slab: Any,
        bias: Bias | None,
        tensor_map: Any,
        row: Any,
        column: Any,
        warp: Any,
        lane: Any,
    ) -> None:
        """Round and store `sums[slab]`, this warp's 16 rows, from `row` and `column` on."""
        packed = T.alloc_local((4,), "uint32")
        for chunk in T.unroll(sums.shape[1] * 2 // self.columns):
            tma.wait_stores_read(1)
            T.cuda.warp_sync()
            for q in T.unroll(self.columns // 16):
                if bias is not None:  # as late as this, or its values would crowd out the sums
                    for half in T.unroll(2):
                        bias.add(sums, slab, chunk * self.columns // 8 + q * 2 + half)
                for r in T.unroll(4):
                    j = T.meta_var(chunk * self.columns // 2 + q * 8 + r * 2)
                    wgmma.round_pair(packed[r], sums[slab, j], sums[slab, j + 1], self.dtype)
                offset = T.meta_var(lane % 16 * self.columns + q * 16 + lane // 16 * 8)
                T.ptx["stmatrix.sync.aligned.m8n8.x4.shared.b16"](
                    self.slots.ptr_to([warp, self.slot, self.swizzled(offset)]),
                    *[packed[r] for r in range(4)],
                )
            T.ptx.fence.proxy.async_.shared__cta()  # or TMA may read the slot before these land
            T.cuda.warp_sync()
            if lane == 0:
                box = T.meta_var(self.slots.ptr_to([warp, self.slot, 0]))
                tma.store(box, tensor_map, row, column + chunk * self.columns)
            self.slot = self.slot ^ 1

    @T.inline
    def finish(self) -> None:
        """Shared memory must outlive the stores that read it."""
        tma.wait_stores_read(0)
