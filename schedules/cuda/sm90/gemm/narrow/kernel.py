"""The Hopper GEMM for few rows: each block of a cluster sums w @ x.T over its own part of K.

The blocks then add up their parts from each other's shared memory, always in the same order, so
the result has the same bits at every call and no scratch is needed.
"""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.ops.core.epilogue import Per
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import spec_of
from tuner.schedules.cuda.collective import split_k
from tuner.schedules.cuda.collective.epilogue import Loaded
from tuner.schedules.cuda.ptx import barriers, memory, mma, pdl, tma, wgmma
from tuner.schedules.cuda.ptx.memory import address, evict_first
from tuner.schedules.cuda.signature import entry
from tuner.schedules.cuda.sm90.gemm.mainloop import halves
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Share
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import StagedScales
from tuner.schedules.cuda.sm90.gemm.mainloop.kinds import mainloop_for
from tuner.schedules.cuda.sm90.gemm.mainloop.sources import sources
from tuner.schedules.cuda.sm90.gemm.narrow.config import ROW_PADDING, NarrowGemmConfig
from tuner.schedules.cuda.sm90.gemm.operands import Operands
from tuner.schedules.device import Device


def trace(config: NarrowGemmConfig, workload: Workload, device: Device) -> PrimFunc:
    spec = spec_of(workload)
    io = Operands(spec)
    tile_m, tile_n, split = config.tile_m, config.tile_n, config.split_k
    warps = tile_n // 16  # that multiply; the producer's comes after them, and then the scales'
    threads, per_row = warps * 32, tile_n // 4  # a thread finishes four columns at a time
    row_iterations, iterations = -(-tile_m // threads), -(-tile_m * per_row // (threads * split))

    rows, columns = T.truncdiv(io.m - 1, tile_m) + 1, T.truncdiv(io.n - 1, tile_n) + 1

    by_row = epilogue_of(spec).operands(Per.ROW)

    def column_of(row: Expr) -> Expr:
        if spec.w_parts == 2 and spec.in_blocks:
            return row % wgmma.ROWS * 2 + row // wgmma.ROWS
        return row if spec.w_parts == 1 else halves.interleaved_row(row, tile_n)

    def fetch_vectors(of_rows: Buffer, of_columns: Buffer, row: Expr, column: Expr) -> None:
        """Start loading the values for this thread's rows, and for its four columns."""
        for at, step in enumerate(by_row):
            with T.unroll(row_iterations) as it:
                T.buffer_store(of_rows, io.epilogue.fetch(step, row + it * threads), [at, it])
        for at, values in enumerate(io.epilogue.fetch_columns(column, 4).values()):
            for c, value in enumerate(values):
                T.buffer_store(of_columns, value, [at, c])

    @T.inline
    def publish(partial: Buffer, acc: Buffer, of_rows: Buffer, warp: Expr, lane: Expr) -> None:
        """Write the block's part as a tile of y, with each row's operands in its padding."""
        barriers.sync(barriers.BarrierId.MAINLOOP_DONE, threads)
        for s in T.unroll(tile_m // 2):
            i, j = T.meta_var(mma.position(s, lane))
            partial[j, column_of(warp * 16 + i)] = acc[0, s]
        for at in T.unroll(len(by_row)):
            for it in T.unroll(row_iterations):
                own = T.meta_var(it * threads + warp * 32 + lane)
                if own < tile_m:
                    partial[own, tile_n + at] = T.reinterpret(io.acc_type, of_rows[at, it])

    def fetch_elements(row: Expr, column: Expr) -> dict[str, list[Expr]]:
        return io.epilogue.fetch_elements(row, column, 4)

    def reduce_and_store(
        partial: Buffer, vectors: Buffer, elements: Loaded, at: list[Expr], *place: Expr
    ) -> None:
        """Finish the four columns from `at` in the tile, which lie at `place` in the product."""
        epilogue, loaded = io.epilogue.epilogue, {**(elements or fetch_elements(*place))}
        totals = split_k.sum_across_cluster(partial, at, split)
        for own, step in enumerate(by_row):
            loaded[step.name] = [T.reinterpret("uint32", partial[at[0], tile_n + own])]
        for own, step in enumerate(epilogue.operands(Per.COLUMN)):
            loaded[step.name] = [vectors[own, c] for c in range(4)]
        to = address(io.y, place[0], epilogue.narrowed(place[1]))
        memory.store_values(to, io.epilogue.finish(totals, loaded), spec.out_dtype)

    @T.prim_func
    def main() -> None:
        io.declare()
        x_map, w_source = T.meta_var(sources(io, tile_m, tile_n, config.early_start))

        T.device_entry()
        block = T.cta_id([rows * columns * split])
        if split > 1:
            T.cta_id_in_cluster([split])
        warp = T.warp_id([warps + 1 + spec.blocked])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        partial = pool.alloc((tile_m, tile_n + ROW_PADDING), io.acc_type, align=16)
        pool.move_base_to(0)
        mainloop = mainloop_for(spec)(pool, config, io, threads)
        scales = T.meta_var(StagedScales(pool, config, io, lane) if spec.blocked else None)
        pipeline = mainloop.make_pipeline(pool, warps, copiers=int(spec.blocked))
        pool.commit()

        rank: T.let = block % split
        row: T.int32 = T.truncmod(block // split, rows) * tile_m
        column: T.int32 = T.truncdiv(block // split, rows) * tile_n
        first: T.int32 = io.steps * rank // split
        steps: T.int32 = io.steps * (rank + 1) // split - first
        j: T.let = lane % per_row * 4
        of_rows = T.alloc_local((ROW_PADDING, row_iterations), "uint32")
        of_columns = T.alloc_local((len(io.given), 4), "uint32")

        if warp == warps and lane == 0:
            tma.prefetch_descriptors(x_map, *(() if spec.in_blocks else w_source))
            if config.early_start:
                mainloop.prefetch_w(Share(w_source, column), first, T.min(steps, mainloop.w_slots))
        pipeline.initialise(warp == 0 and lane == 0)
        if config.early_start:
            pdl.wait()
        # With one iteration to finish, nothing would hide the wait for its elements afterwards.
        own_row = T.meta_var(row + ((warp * split + rank) * 32 + lane) // per_row)
        elements = T.meta_var(fetch_elements(own_row, column + j) if iterations == 1 else {})

        if warp < warps:
            acc = T.alloc_local((1, tile_m // 2), io.acc_type)
            fetch_vectors(of_rows, of_columns, row + warp * 32 + lane, column + j)
            mainloop.start(warp // 4 * wgmma.ROWS)
            mainloop.multiply(acc, steps, warp * 32 + lane, scales)
            publish(partial, acc, of_rows, warp, lane)
        elif warp == warps:
            if T.cuda.elect_sync():
                policy = T.meta_var(evict_first() if config.evict_w else None)
                for step in T.serial(steps, unroll=False):
                    mainloop.load(Share(x_map, row), Share(w_source, column), first + step, policy)
                if config.early_start:
                    pdl.launch_dependents()
        elif spec.blocked:
            scales.produce(pipeline, row, column, first, steps)

        T.cuda.warp_sync()
        barriers.sync_blocks(split)
        if warp < warps:
            for iteration in T.unroll(iterations):
                i: T.let = (((iteration * warps + warp) * split + rank) * 32 + lane) // per_row
                if i < tile_m and row + i < io.m and column + j < io.n:
                    reduce_and_store(partial, of_columns, elements, [i, j], row + i, column + j)
        if split > 1:
            barriers.sync_blocks(split)

    return entry(main, workload, config.early_start, io.extras)
