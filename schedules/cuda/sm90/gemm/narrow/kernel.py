"""The Hopper GEMM for few rows: each block of a cluster sums w @ x.T over its own part of K.

The blocks then add up their parts from each other's shared memory, always in the same order, so
the result has the same bits at every call and no scratch is needed.
"""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.gemm.options import spec_of
from tuner.schedules.cuda.collective.pipeline import Pipeline
from tuner.schedules.cuda.ptx import arithmetic, pdl, tma, wgmma
from tuner.schedules.cuda.ptx.memory import Operands, address, evict_first
from tuner.schedules.cuda.sm90.gemm.mainloop import lifting
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import BlockScales, ColumnFactors
from tuner.schedules.cuda.sm90.gemm.mainloop.dense import DenseMainloop
from tuner.schedules.cuda.sm90.gemm.mainloop.sparse import SparseMainloop
from tuner.schedules.cuda.sm90.gemm.narrow.config import ROW_PADDING, NarrowGemmConfig
from tuner.schedules.device import Device


def trace(config: NarrowGemmConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    spec = spec_of(workload)
    io, acc_type = Operands(spec), arithmetic.acc_type(spec)
    tile_m, tile_n, split = config.tile_m, config.tile_n, config.split_k
    warps = tile_n // 16  # that multiply; the producer's comes after them, and then the scales'
    threads, per_row = warps * 32, tile_n // 4  # a thread finishes four columns at a time
    row_iterations = -(-tile_m // threads)

    rows, columns = T.truncdiv(io.m - 1, tile_m) + 1, T.truncdiv(io.n - 1, tile_n) + 1

    @T.inline
    def sync_cluster() -> None:
        if split > 1:
            T.ptx.barrier.cluster.arrive.aligned()
            T.ptx.barrier.cluster.wait.aligned()
        else:
            T.cuda.cta_sync()

    @T.inline
    def fetch_vectors(
        x_scale: Any, w_scale: Any, bias: Any, thread: Any, row: Any, at: Any
    ) -> None:
        if spec.scales_result("x"):
            for it in T.unroll(row_iterations):
                arithmetic.fetch(x_scale[it], io.x_scale, row + it * threads + thread)
        for c in T.unroll(4):
            if spec.scales_result("w"):
                arithmetic.fetch(w_scale[c], io.w_scale, at + c)
            if spec.bias:
                arithmetic.fetch(bias[c], io.bias, at + c)

    @T.inline
    def publish(partial: Any, acc: Any, x_scale: Any, warp: Any, lane: Any) -> None:
        """The block's sums as a tile of y, with each row's scale in its padding."""
        T.ptx.bar.sync(T.uint32(1), T.uint32(threads))  # no warp is still reading a stage
        for s in T.unroll(tile_m // 2):
            i, j = T.meta_var(wgmma.position(s, lane))
            partial[j, warp * 16 + i] = acc[0, s]
        if spec.scales_result("x"):
            for it in T.unroll(row_iterations):
                if it * threads + warp * 32 + lane < tile_m:
                    own = T.meta_var(T.reinterpret(acc_type, x_scale[it]))
                    partial[it * threads + warp * 32 + lane, tile_n] = own

    @T.inline
    def reduce_and_store(partial: Any, w_scale: Any, bias: Any, i: Any, j: Any, to: Any) -> None:
        """Four columns of the tile's row `i`, from `j` on."""
        parts, words = T.alloc_local((split, 4), acc_type), T.alloc_local((4,), "uint32")
        remote = T.local_scalar("uint32")
        local: T.let = T.cuda.cvta_generic_to_shared(partial.ptr_to([i, j]))
        for rank in T.unroll(split):
            four = T.meta_var([parts[rank, c] for c in range(4)])
            if split > 1:
                T.ptx.mapa.shared__cluster.u32(remote, local, T.cast(rank, "uint32"))
                T.ptx.ld.shared__cluster.v4.b32(*four, remote)
            else:
                T.ptx.ld.shared.v4.b32(*four, local)
        x_scale = T.meta_var(T.reinterpret("uint32", partial[i, tile_n]))
        for c in T.unroll(4):
            for rank in T.unroll(1, split):
                parts[0, c] += parts[rank, c]
            arithmetic.finish(words[c], spec, parts[0, c], x_scale, w_scale[c], bias[c])
        if io.traits.out_bytes == 4:
            T.ptx["st.global.v4.b32"](to, *[words[c] for c in range(4)])
        else:
            for c in T.unroll(2):
                arithmetic.round_pair(words[c], words[2 * c], words[2 * c + 1], spec.out_dtype)
            T.ptx["st.global.v2.b32"](to, words[0], words[1])

    def make_mainloop(pool: Any) -> Any:
        if spec.sparse:
            return SparseMainloop(pool, config, spec, threads)
        return DenseMainloop(pool, config, spec, threads, swapped=True)

    @T.prim_func
    def main() -> None:
        io.match(x, w, bias, x_scale, w_scale, y, scratch)
        x_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        w_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        w_source = T.meta_var(io.w if spec.sparse else w_map)
        lifting.encode_x(x_map, io, windows, tile_m, config.early_start)
        if not spec.sparse:
            tma.encode(w_map, io.w, tile_n, io.traits.loaded_bytes, spec.allow_tf32)

        T.device_entry()
        block = T.cta_id([rows * columns * split])
        if split > 1:
            T.cta_id_in_cluster([split])
        warp = T.warp_id([warps + 1 + spec.blocked])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        partial = pool.alloc((tile_m, tile_n + ROW_PADDING), acc_type, align=16)
        pool.move_base_to(0)
        mainloop = make_mainloop(pool)
        scales = T.meta_var(BlockScales(pool, config, io, 1) if spec.blocked else None)
        pipeline = Pipeline(pool, config.stages, io.traits, warps)
        pool.commit()

        rank: T.let = block % split
        row: T.int32 = T.truncmod(block // split, rows) * tile_m
        column: T.int32 = T.truncdiv(block // split, rows) * tile_n
        first: T.int32 = io.steps * rank // split
        steps: T.int32 = io.steps * (rank + 1) // split - first
        j: T.let = lane % per_row * 4
        x_scales = T.alloc_local((row_iterations,), "uint32")
        w_scales, biases = T.alloc_local((4,), "uint32"), T.alloc_local((4,), "uint32")

        if warp == warps and lane == 0:
            tma.prefetch_descriptors(x_map, *[w_map][spec.sparse :])
            if config.early_start:
                mainloop.prefetch_w(
                    w_source, column, first, T.min(steps, config.stages), tma.Multicast()
                )
        pipeline.initialise(warp == 0 and lane == 0)
        if config.early_start:
            pdl.wait()

        if warp < warps:
            acc = T.alloc_local((1, tile_m // 2), acc_type)
            factors = T.meta_var(ColumnFactors(scales, lane) if spec.blocked else None)
            fetch_vectors(x_scales, w_scales, biases, warp * 32 + lane, row, column + j)
            mainloop.start(warp // 4 * wgmma.ROWS)
            mainloop.multiply(pipeline, acc, steps, warp * 32 + lane, factors)
            publish(partial, acc, x_scales, warp, lane)
        elif warp == warps:
            if T.cuda.elect_sync():
                policy = T.meta_var(evict_first() if config.evict_w else None)
                for step in T.serial(steps, unroll=False):
                    pipeline.acquire(mainloop.stage_bytes)
                    mainloop.load_w(
                        pipeline, w_source, column, first + step, tma.Multicast(), policy
                    )
                    at = T.meta_var((first + step) * io.stride)
                    tma.load(mainloop.x_box(pipeline.stage), x_map, row, at, pipeline.barrier())
                    pipeline.advance()
                if config.early_start:
                    pdl.launch_dependents()
        elif spec.blocked:
            scales.start(0)
            scales.produce(pipeline, row, column, first, steps, lane)
            scales.drain()

        T.cuda.warp_sync()
        sync_cluster()
        if warp < warps:
            for iteration in T.unroll(-(-tile_m * per_row // (threads * split))):
                i: T.let = (((iteration * warps + warp) * split + rank) * 32 + lane) // per_row
                if i < tile_m and row + i < io.m and column + j < io.n:
                    to = T.meta_var(address(io.y, row + i, column + j))
                    reduce_and_store(partial, w_scales, biases, i, j, to)
        if split > 1:
            sync_cluster()  # a block's shared memory goes when it exits

    return pdl.entry(main, workload, config.early_start, io.extras)
