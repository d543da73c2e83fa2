"""The streaming GEMV: each lane loads 16 bytes of a row, and hands them to mma as they are.

That is not mma's own order of K, but a sum does not care, as long as x and w are in the same one.
"""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import spec_of
from tuner.schedules.cuda.ptx import arithmetic, pdl
from tuner.schedules.cuda.ptx.memory import Operands, address, evict_first
from tuner.schedules.cuda.sm90.gemm.gemv.config import LOAD_BYTES, GemvConfig
from tuner.schedules.device import Device

_PREFETCH_BYTES = 2048  # of each row of w, while the previous kernel finishes


def trace(config: GemvConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    spec = spec_of(workload)
    io, acc_type, itemsize = (
        Operands(spec),
        arithmetic.acc_type(spec),
        DTYPES[spec.x_dtype].itemsize,
    )
    tile_m, tile_n, warps, loads = config.tile_m, config.tile_n, config.warps, config.loads
    x_groups, w_groups = tile_m // 8, tile_n // 8  # a load covers eight rows
    iterations = -(-tile_m * tile_n // (warps * 32))
    kind, adds = arithmetic.PTX_TYPES[spec.x_dtype], "s32" if spec.whole_sums else "f32"
    mma = f"mma.sync.aligned.m16n8k{32 // itemsize}.row.col.{adds}.{kind}.{kind}.{adds}"
    load_w = "ld.global.L1::no_allocate" + ".L2::cache_hint" * config.evict_w + ".L2::256B.v4.b32"
    width = LOAD_BYTES // itemsize
    rows, columns = T.truncdiv(io.m - 1, tile_m) + 1, T.truncdiv(io.n - 1, tile_n) + 1

    @T.inline
    def load(name: str, into: Any, at: Any, matrix: Any, row: Any, k: Any, *policy: Any) -> None:
        """Zeros beyond the matrix."""
        for i in T.unroll(4):
            into[at, i] = T.uint32(0)
        inside = T.meta_var(T.And(row < matrix.shape[0], k < io.stored_k))
        four = T.meta_var([into[at, i] for i in range(4)])
        T.ptx[name](*four, address(matrix, row, k), *policy, pred=inside, preserve_dst=True)

    @T.inline
    def multiply(acc: Any, row: Any, column: Any, warp: Any, lane: Any) -> None:
        xs = T.alloc_local((loads * x_groups, 4), "uint32")
        ws = T.alloc_local((loads * w_groups, 4), "uint32")
        policy = T.meta_var([evict_first()] if config.evict_w else [])
        span = T.meta_var(loads * width)
        for first in T.serial(warp * span, io.stored_k, step=warps * span, unroll=False):
            k: T.let = first + lane % 4 * (width // 4)
            for at in T.unroll(loads * w_groups):
                own = T.meta_var(column + at // loads * 8 + lane // 4)
                load(load_w, ws, at, io.w, own, k + at % loads * width, *policy)
            for at in T.unroll(loads * x_groups):
                own = T.meta_var(row + at // loads * 8 + lane // 4)
                load("ld.global.v4.b32", xs, at, io.x, own, k + at % loads * width)
            if config.early_start:
                if first + warps * span >= io.stored_k:
                    pdl.launch_dependents()
            T.cuda.warp_sync()  # keeps every load ahead of the first wait for one
            for step in T.unroll(2 * loads):
                for tile in T.unroll(w_groups // 2 * x_groups):
                    a = T.meta_var(tile // x_groups * 2 * loads + step // 2)
                    b, i = T.meta_var((tile % x_groups * loads + step // 2, step % 2 * 2))
                    four = T.meta_var([acc[tile, c] for c in range(4)])
                    T.ptx[mma](
                        *four, ws[a, i], ws[a + loads, i], ws[a, i + 1], ws[a + loads, i + 1],
                        xs[b, i], xs[b, i + 1], *four,
                    )  # fmt: skip

    @T.inline
    def store(word: Any, row: Any, column: Any) -> None:
        if DTYPES[spec.out_dtype].itemsize == 2:
            arithmetic.round_pair(word, word, word, spec.out_dtype)
        T.ptx[f"st.global.b{DTYPES[spec.out_dtype].bits}"](address(io.y, row, column), word)

    @T.prim_func
    def main() -> None:
        io.match(x, w, bias, x_scale, w_scale, y)
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # or ptxas saves on loads in flight
        block = T.cta_id([rows * columns])
        warp = T.warp_id([warps])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        partial = pool.alloc((warps, tile_m, tile_n + 4), acc_type, align=16)
        pool.commit()
        row: T.int32 = T.truncmod(block, rows) * tile_m
        column: T.int32 = T.truncdiv(block, rows) * tile_n

        if config.early_start:
            if warp == 0 and lane < tile_n and column + lane < io.n:
                ahead = T.meta_var(T.min(io.stored_k, _PREFETCH_BYTES // itemsize) * itemsize)
                T.ptx["cp.async.bulk.prefetch.L2.global"](
                    address(io.w, column + lane, 0), T.cast(ahead, "uint32")
                )
            pdl.wait()

        # The elements of the tile that this thread finishes are in one column.
        i, j = T.meta_var(((warp * 32 + lane) // tile_n, lane % tile_n))
        apart = T.meta_var(warps * 32 // tile_n)
        x_scales, vectors = T.alloc_local((iterations,), "uint32"), T.alloc_local((2,), "uint32")
        if spec.scales_result("x"):
            for it in T.unroll(iterations):
                arithmetic.fetch(x_scales[it], io.x_scale, row + i + it * apart)
        if spec.scales_result("w"):
            arithmetic.fetch(vectors[0], io.w_scale, column + j)
        if spec.bias:
            arithmetic.fetch(vectors[1], io.bias, column + j)

        acc = T.alloc_local((w_groups // 2 * x_groups, 4), acc_type)
        for s in T.unroll(acc.shape[0] * 4):
            acc[s // 4, s % 4] = T.cast(0, acc_type)
        multiply(acc, row, column, warp, lane)
        for s in T.unroll(acc.shape[0] * 4):
            own_row = T.meta_var(s // 4 % x_groups * 8 + lane % 4 * 2 + s % 2)
            own_column = T.meta_var(s // 4 // x_groups * 16 + lane // 4 + s // 2 % 2 * 8)
            partial[warp, own_row, own_column] = acc[s // 4, s % 4]
        T.cuda.cta_sync()

        total, word = T.alloc_local((1,), acc_type), T.alloc_local((1,), "uint32")
        for it in T.unroll(iterations):
            at: T.let = i + it * apart
            if at < tile_m and row + at < io.m and column + j < io.n:
                total[0] = partial[0, at, j]
                for other in T.unroll(1, warps):
                    total[0] += partial[other, at, j]
                arithmetic.finish(word[0], spec, total[0], x_scales[it], vectors[0], vectors[1])
                store(word[0], row + at, column + j)

    return pdl.entry(main, workload, config.early_start)
