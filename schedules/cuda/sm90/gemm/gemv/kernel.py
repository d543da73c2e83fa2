"""The streaming GEMV: each lane loads 16 bytes of a row, and hands them to mma as they are.

That is not mma's own order of K, but a sum does not care, as long as x and w are in the same one.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Per
from tuner.ops.gemm.options import spec_of
from tuner.schedules.cuda.collective import split_k
from tuner.schedules.cuda.collective.epilogue import Loaded
from tuner.schedules.cuda.ptx import memory, mma, pdl, tma
from tuner.schedules.cuda.ptx.memory import address, evict_first
from tuner.schedules.cuda.signature import entry
from tuner.schedules.cuda.sm90.gemm.gemv.config import LOAD_BYTES, GemvConfig
from tuner.schedules.cuda.sm90.gemm.gemv.norm import GemvNorm
from tuner.schedules.cuda.sm90.gemm.operands import Operands
from tuner.schedules.device import Device

_PREFETCH_BYTES = 2048  # of each row of w, while the previous kernel finishes
_Matrix = tuple[Expr, Callable[[Expr, Expr], Expr]]  # its rows, and an element's address


def trace(config: GemvConfig, workload: Workload, device: Device) -> PrimFunc:
    spec = spec_of(workload)
    has_norm = spec.norm is not None
    io, itemsize = Operands(spec), DTYPES[spec.x_dtype].itemsize
    tile_m, tile_n, warps, loads = config.tile_m, config.tile_n, config.warps, config.loads
    x_groups, w_groups = tile_m // 8, tile_n // 8  # a load covers eight rows
    iterations = -(-tile_m * tile_n // (warps * 32))
    apart = warps * 32 // tile_n  # rows between those that one thread finishes
    load_w = memory.streaming_load(config.evict_w)
    width = LOAD_BYTES // itemsize
    rows, columns = T.truncdiv(io.m - 1, tile_m) + 1, T.truncdiv(io.n - 1, tile_n) + 1

    def x_address(row: Expr, k: Expr) -> Expr:
        return address(io.x, row, k)

    @T.inline
    def load(
        name: str, into: Buffer, at: Expr, matrix: _Matrix, row: Expr, k: Expr, *policy: Expr
    ) -> None:
        """Load 16 bytes of a row, or zeros beyond the matrix."""
        for i in T.unroll(4):
            into[at, i] = T.uint32(0)
        inside = T.meta_var(T.And(row < matrix[0], k < io.stored_k))
        four = T.meta_var([into[at, i] for i in range(4)])
        T.ptx[name](*four, matrix[1](row, k), *policy, pred=inside, preserve_dst=True)

    @T.inline
    def multiply(acc: Buffer, norm: Any, row: Expr, column: Expr, warp: Expr, lane: Expr) -> None:
        xs = T.alloc_local((loads * x_groups, 4), "uint32")
        ws = T.alloc_local((loads * w_groups, 4), "uint32")
        policy = T.meta_var([evict_first()] if config.evict_w else [])
        span = T.meta_var(loads * width)
        for first in T.serial(warp * span, io.stored_k, step=warps * span, unroll=False):
            k: T.let = first + lane % 4 * (width // 4)
            for at in T.unroll(loads * w_groups):
                own = T.meta_var(column + at // loads * 8 + lane // 4)
                load(load_w, ws, at, (io.n, io.w_address), own, k + at % loads * width, *policy)
            for at in T.unroll(loads * x_groups):
                own = T.meta_var(row + at // loads * 8 + lane // 4)
                load("ld.global.v4.b32", xs, at, (io.m, x_address), own, k + at % loads * width)
            if has_norm:
                for at in T.unroll(loads):
                    load("ld.global.v4.b32", norm.gains, at, (1, norm.address), 0, k + at * width)
            if config.early_start:
                if first + warps * span >= io.stored_k:
                    pdl.launch_dependents()
            T.cuda.warp_sync()  # keeps every load ahead of the first wait for one
            if has_norm:
                norm.apply(xs)
            for step in T.unroll(2 * loads):
                for tile in T.unroll(w_groups // 2 * x_groups):
                    a = T.meta_var(tile // x_groups * 2 * loads + step // 2)
                    b, i = T.meta_var((tile % x_groups * loads + step // 2, step % 2 * 2))
                    four = T.meta_var([acc[tile, c] for c in range(4)])
                    of_w = T.meta_var([ws[a + c % 2 * loads, i + c // 2] for c in range(4)])
                    mma.multiply(four, of_w, (xs[b, i], xs[b, i + 1]), four, spec.x_dtype)

    def reduce_and_store(
        partial: Buffer, norm: Any, preloaded: list[Loaded], row: Expr, column: Expr, thread: Expr
    ) -> None:
        """Sum the warps' parts and apply the epilogue. A thread's elements are in one column."""
        epilogue, j, span = io.epilogue, thread % tile_n, io.epilogue.epilogue.span
        for it, loaded in enumerate(preloaded):
            i = thread // tile_n + it * apart
            inside = tirx.all(i < tile_m, row + i < io.m, column + j < io.n, epilogue.has_result(j))
            with T.If(inside), T.Then():
                places = ((i, j // span * span + at) for at in range(span))
                totals = [split_k.sum_across_warps(partial, place) for place in places]
                totals = norm.scaled(totals, i) if norm else totals
                to = address(io.y, row + i, epilogue.epilogue.narrowed(column + j))
                memory.store_values(to, [epilogue.finish_own(totals, loaded, j)], spec.out_dtype)

    def fetch_operands(row: Expr, column: Expr, thread: Expr) -> list[Loaded]:
        """Start loading the epilogue's operands, for each element that this thread finishes."""
        epilogue, steps = io.epilogue, io.epilogue.epilogue.operands(Per.ROW)
        place = column + thread % tile_n, epilogue.epilogue.span
        by_column = epilogue.fetch_columns(*place)
        return [
            {step.name: [epilogue.fetch(step, own)] for step in steps}
            | epilogue.fetch_elements(own, *place)
            | by_column
            for own in (row + thread // tile_n + it * apart for it in range(iterations))
        ]

    @T.prim_func
    def main() -> None:
        io.declare()
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})  # or ptxas saves on loads in flight
        block = T.cta_id([rows * columns])
        warp = T.warp_id([warps])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        partial = pool.alloc((warps, tile_m, tile_n + 4), io.acc_type, align=16)
        norm = T.meta_var(GemvNorm(io, config, pool) if has_norm else None)
        pool.commit()
        row: T.int32 = T.truncmod(block, rows) * tile_m
        column: T.int32 = T.truncdiv(block, rows) * tile_n

        if config.early_start:
            if warp == 0 and lane < tile_n and column + lane < io.n:
                ahead = T.meta_var(T.min(io.stored_k, _PREFETCH_BYTES // itemsize) * itemsize)
                tma.prefetch_bytes(io.w_address(column + lane, 0), ahead)
            pdl.wait()

        preloaded = T.meta_var(fetch_operands(row, column, warp * 32 + lane))
        acc = T.alloc_local((w_groups // 2 * x_groups, 4), io.acc_type)
        for s in T.unroll(acc.shape[0] * 4):
            acc[s // 4, s % 4] = T.cast(0, io.acc_type)
        if has_norm:
            norm.start()
        multiply(acc, norm, row, column, warp, lane)
        for s in T.unroll(acc.shape[0] * 4):
            own_row = T.meta_var(s // 4 % x_groups * 8 + lane % 4 * 2 + s % 2)
            own_column = T.meta_var(s // 4 // x_groups * 16 + lane // 4 + s // 2 % 2 * 8)
            partial[warp, own_row, own_column] = acc[s // 4, s % 4]
        if has_norm:
            norm.publish(warp, lane)
        T.cuda.cta_sync()

        reduce_and_store(partial, norm, preloaded, row, column, warp * 32 + lane)

    return entry(main, workload, config.early_start)
