"""The Hopper GEMM for few rows: each block of a cluster sums w @ x.T over its own part of K.

The blocks then add up their parts from each other's shared memory, always in the same order, so
the result has the same bits at every call and no scratch is needed.
"""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.gemm.options import spec_of
from tuner.schedules.cuda.collective.pipeline import Ring
from tuner.schedules.cuda.ptx import arithmetic, pdl, tma, wgmma
from tuner.schedules.cuda.ptx.memory import Operands, address, evict_first
from tuner.schedules.cuda.sm90.gemm.mainloop import lifting
from tuner.schedules.cuda.sm90.gemm.mainloop.block_scales import BlockScales, ColumnFactors
from tuner.schedules.cuda.sm90.gemm.mainloop.dense import Stages
from tuner.schedules.cuda.sm90.gemm.mainloop.sparse import SparseStages
from tuner.schedules.cuda.sm90.gemm.narrow.config import ROW_PADDING, NarrowGemmConfig
from tuner.schedules.device import Device


def trace(config: NarrowGemmConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    spec = spec_of(workload)
    io, sum_type = Operands(spec), arithmetic.sum_type(spec)
    tile_m, tile_n, split = config.tile_m, config.tile_n, config.split_k
    warps = tile_n // 16  # that multiply; the producer's comes after them, and then the scales'
    threads, per_row = warps * 32, tile_n // 4  # a thread finishes four columns at a time
    row_laps = -(-tile_m // threads)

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
            for lap in T.unroll(row_laps):
                arithmetic.fetch(x_scale[lap], io.x_scale, row + lap * threads + thread)
        for c in T.unroll(4):
            if spec.scales_result("w"):
                arithmetic.fetch(w_scale[c], io.w_scale, at + c)
            if spec.bias:
                arithmetic.fetch(bias[c], io.bias, at + c)

    @T.inline
    def publish(partial: Any, sums: Any, x_scale: Any, warp: Any, lane: Any) -> None:
        """The block's sums as a tile of y, with each row's scale in its padding."""
        T.ptx.bar.sync(T.uint32(1), T.uint32(threads))  # no warp is still reading a stage
        for s in T.unroll(tile_m // 2):
            i, j = T.meta_var(wgmma.position(s, lane))
            partial[j, warp * 16 + i] = sums[0, s]
        if spec.scales_result("x"):
            for lap in T.unroll(row_laps):
                if lap * threads + warp * 32 + lane < tile_m:
                    own = T.meta_var(T.reinterpret(sum_type, x_scale[lap]))
                    partial[lap * threads + warp * 32 + lane, tile_n] = own

    @T.inline
    def reduce_and_store(partial: Any, w_scale: Any, bias: Any, i: Any, j: Any, to: Any) -> None:
        """Four columns of the tile's row `i`, from `j` on."""
        parts, words = T.alloc_local((split, 4), sum_type), T.alloc_local((4,), "uint32")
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
        if io.pipeline.out_bytes == 4:
            T.ptx["st.global.v4.b32"](to, *[words[c] for c in range(4)])
        else:
            for c in T.unroll(2):
                arithmetic.round_pair(words[c], words[2 * c], words[2 * c + 1], spec.out_dtype)
            T.ptx["st.global.v2.b32"](to, words[0], words[1])

    def make_stages(pool: Any) -> Any:
        if spec.sparse:
            return SparseStages(pool, config, spec, threads)
        return Stages(pool, config, spec, threads, swapped=True)

    @T.prim_func
    def main(
        x: T.handle, w: T.handle, bias: T.handle, x_scale: T.handle, w_scale: T.handle, y: T.handle,
        scratch: T.handle, windows: T.int32,
    ) -> None:  # fmt: skip
        io.match(x, w, bias, x_scale, w_scale, y, scratch)
        x_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        w_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        w_source = T.meta_var(io.w if spec.sparse else w_map)
        lifting.encode_x(x_map, io, windows, tile_m, config.early_start)
        if not spec.sparse:
            tma.encode(w_map, io.w, tile_n, io.pipeline.loaded_bytes, spec.allow_tf32)

        T.device_entry()
        block = T.cta_id([rows * columns * split])
        if split > 1:
            T.cta_id_in_cluster([split])
        warp = T.warp_id([warps + 1 + spec.blocked])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        partial = pool.alloc((tile_m, tile_n + ROW_PADDING), sum_type, align=16)
        pool.move_base_to(0)
        stages = make_stages(pool)
        scales = T.meta_var(BlockScales(pool, config, io, 1) if spec.blocked else None)
        ring = Ring(pool, config.stages, io.pipeline, warps)
        pool.commit()

        rank: T.let = block % split
        row: T.int32 = T.truncmod(block // split, rows) * tile_m
        column: T.int32 = T.truncdiv(block // split, rows) * tile_n
        first: T.int32 = io.steps * rank // split
        steps: T.int32 = io.steps * (rank + 1) // split - first
        j: T.let = lane % per_row * 4
        x_scales = T.alloc_local((row_laps,), "uint32")
        w_scales, biases = T.alloc_local((4,), "uint32"), T.alloc_local((4,), "uint32")

        if warp == warps and lane == 0:
            tma.prefetch_descriptors(x_map, *[w_map][spec.sparse :])
            if config.early_start:
                stages.prefetch_w(w_source, column, first, T.min(steps, config.stages), tma.Share())
        ring.initialise(warp == 0 and lane == 0)
        if config.early_start:
            pdl.wait_for_previous()

        if warp < warps:
            sums = T.alloc_local((1, tile_m // 2), sum_type)
            factors = T.meta_var(ColumnFactors(scales, lane) if spec.blocked else None)
            fetch_vectors(x_scales, w_scales, biases, warp * 32 + lane, row, column + j)
            stages.start(warp // 4 * wgmma.ROWS)
            stages.multiply(ring, sums, steps, warp * 32 + lane, factors)
            publish(partial, sums, x_scales, warp, lane)
        elif warp == warps:
            if T.cuda.elect_sync():
                policy = T.meta_var(evict_first() if config.evict_w else None)
                for step in T.serial(steps, unroll=False):
                    ring.acquire(stages.stage_bytes)
                    stages.load_w(ring, w_source, column, first + step, tma.Share(), policy)
                    at = T.meta_var((first + step) * io.stride)
                    tma.load(stages.x_box(ring.stage), x_map, row, at, ring.barrier())
                    ring.advance()
                if config.early_start:
                    pdl.let_next_start()
        elif spec.blocked:
            scales.start(0)
            scales.produce(ring, row, column, first, steps, lane)
            scales.drain()

        T.cuda.warp_sync()
        sync_cluster()
        if warp < warps:
            for turn in T.unroll(-(-tile_m * per_row // (threads * split))):
                i: T.let = (((turn * warps + warp) * split + rank) * 32 + lane) // per_row
                if i < tile_m and row + i < io.m and column + j < io.n:
                    to = T.meta_var(address(io.y, row + i, column + j))
                    reduce_and_store(partial, w_scales, biases, i, j, to)
        if split > 1:
            sync_cluster()  # a block's shared memory goes when it exits

    return pdl.entry(main, workload, config.early_start, io.extras)
