"""The quantised GEMV: each warp copies its own k-tiles into its pipeline, and multiplies them."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.quant_gemv.reference import X_GROUP, format_of
from tuner.ops.weights.ggml.formats import PANEL
from tuner.schedules.cuda.collective import split_k
from tuner.schedules.cuda.collective.pipeline import WarpPipeline
from tuner.schedules.cuda.ptx import barriers, cp_async, memory, pdl, tma
from tuner.schedules.cuda.ptx.memory import View, address, evict_first
from tuner.schedules.cuda.signature import argument, entry, size
from tuner.schedules.cuda.sm90.quant_gemv.config import TILE_K, QuantConfig
from tuner.schedules.cuda.sm90.quant_gemv.products import Products
from tuner.schedules.device import Device


def trace(config: QuantConfig, workload: Workload, device: Device) -> PrimFunc:
    format, dtype = format_of(workload), workload.dtype
    tile_m, tile_n, warps, stages = config.tile_m, config.tile_n, config.warps, config.stages
    m, n, k, stored_panels, steps = map(size, ("m", "n", "k", "panels", "steps"))
    rows, columns = T.truncdiv(m - 1, tile_m) + 1, T.truncdiv(n - 1, tile_n) + 1
    k_tiles, panels = T.truncdiv(k - 1, TILE_K) + 1, tile_n // PANEL
    tile_steps = TILE_K // format.step
    step_words, has_tma = format.words * PANEL, device.has("tma")

    def piece(w: Buffer, panel: Expr, k_tile: Expr) -> tuple[Expr, Expr]:
        """The address and bytes of a panel's k-tile. The last panel stands in for any beyond it."""
        by_panel = View(w.data, (stored_panels, T.cast(steps, "int64") * step_words), w.dtype)
        first = T.cast(k_tile, "int64") * tile_steps * step_words
        count = T.min(steps - k_tile * tile_steps, tile_steps) * step_words * 4
        return address(by_panel, T.min(panel, stored_panels - 1), first), count

    @T.inline
    def fill(
        staged: Buffer, pipeline: WarpPipeline, stage: Expr, w: Buffer, first: Expr, k_tile: Expr
    ) -> None:
        """One lane starts the copies into a stage."""
        barrier, nbytes = T.meta_var((pipeline.barrier(stage), piece(w, first, k_tile)[1]))
        policy = T.meta_var(evict_first() if config.evict_w else None)
        barriers.expect_bytes(barrier, nbytes * panels)
        for panel in T.unroll(panels):
            to = T.meta_var(staged.ptr_to([pipeline.warp, stage, panel, 0]))
            tma.load_bytes(to, piece(w, first + panel, k_tile)[0], nbytes, barrier, None, policy)

    def copy(
        staged: Buffer, place: tuple[Expr, Expr], w: Buffer, first: Expr, k_tile: Expr, lane: Expr
    ) -> None:
        """Without TMA, every lane copies. A stage beyond K is an empty group."""
        for panel in range(panels):
            source, nbytes = piece(w, first + panel, k_tile)
            with T.serial(lane * 16, nbytes, step=32 * 16, unroll=False) as byte:
                to = memory.shared_address(staged.ptr_to([*place, panel, byte // 4]))
                cp_async.copy(to, T.handle_add_byte_offset(source, byte), True)
        cp_async.commit()

    def multiply(products: Products, staged: Buffer, warp: Expr, stage: Expr, k_tile: Expr) -> None:
        """Multiply one stage, while loading x one iteration ahead."""

        def word(row: Expr, at: Expr) -> Expr:
            return staged[warp, stage, row // PANEL, at * PANEL + row % PANEL]

        span = products.spread * X_GROUP
        for first in range(0, TILE_K, span):
            xs = products.round_x()
            following = first + span if first + span < TILE_K else warps * TILE_K
            products.load_x(k_tile * TILE_K + following)
            products.add(xs, word, first, k - k_tile * TILE_K)

    @T.prim_func
    def main() -> None:
        x = argument("x", (m, k), dtype)
        w = argument("w", (stored_panels, steps, format.words, PANEL), "int32")
        y = argument("y", (m, n), dtype, align=DTYPES[dtype].itemsize)
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": config.least_blocks})
        block = T.cta_id([rows * columns])
        warp = T.warp_id([warps])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        staged = pool.alloc((warps, stages, panels, tile_steps * step_words), "int32", align=16)
        partial = pool.alloc((warps, tile_m, tile_n + 4), "float32", align=16)
        pipeline = WarpPipeline(pool, warps, stages, warp)
        pool.commit()
        row: T.int32 = T.truncmod(block, rows) * tile_m
        panel: T.int32 = T.truncdiv(block, rows) * panels

        if has_tma:
            pipeline.initialise(lane)
        if config.early_start:
            if lane < stages * panels and warp + lane // panels * warps < k_tiles:
                ahead = T.meta_var(piece(w, panel + lane % panels, warp + lane // panels * warps))
                tma.prefetch_bytes(*ahead)
            pdl.wait()
        for s in T.unroll(stages):
            if not has_tma:
                copy(staged, (warp, s), w, panel, warp + s * warps, lane)
            elif lane == 0 and warp + s * warps < k_tiles:
                fill(staged, pipeline, s, w, panel, warp + s * warps)
        T.cuda.warp_sync()

        products = T.meta_var(Products(format, dtype, tile_m, tile_n, x, row, lane))
        products.load_x(warp * TILE_K)
        for iteration in T.serial(T.truncdiv(k_tiles - warp + warps - 1, warps), unroll=False):
            k_tile: T.int32 = iteration * warps + warp
            stage: T.int32 = T.truncmod(iteration, stages)
            if config.early_start:
                if k_tile + stages * warps >= k_tiles:
                    pdl.launch_dependents()
            if has_tma:
                pipeline.wait_full(stage, iteration)
            else:
                cp_async.wait_for_own(stages - 1)
                T.cuda.warp_sync()
            multiply(products, staged, warp, stage, k_tile)
            if has_tma:
                pipeline.release()
                if lane == 0 and k_tile + stages * warps < k_tiles:
                    fill(staged, pipeline, stage, w, panel, k_tile + stages * warps)
            else:
                T.cuda.warp_sync()
                copy(staged, (warp, stage), w, panel, k_tile + stages * warps, lane)
            T.cuda.warp_sync()
        products.write(partial, warp)
        T.cuda.cta_sync()

        for it in T.unroll(-(-tile_m * tile_n // (warps * 32))):
            at = T.meta_var((it * warps + warp) * 32 + lane)
            i, j = T.meta_var((at // tile_n, at % tile_n))
            if i < tile_m and row + i < m and panel * PANEL + j < n:
                total = T.meta_var(split_k.sum_across_warps(partial, (i, j)))
                to = T.meta_var(address(y, row + i, panel * PANEL + j))
                memory.store_values(to, [T.reinterpret("uint32", total)], dtype)

    return entry(main, workload, config.early_start)
