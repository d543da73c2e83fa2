"""Attention on Hopper: a producer thread streams k and v past warpgroups that hold the queries."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.schedules.cuda.collective.ordered_barrier import OrderedBarrier
from tuner.schedules.cuda.ptx import pdl, wgmma
from tuner.schedules.cuda.ptx.memory import View, address, evict_first
from tuner.schedules.cuda.signature import entry
from tuner.schedules.cuda.sm90.attention import epilogue, paging
from tuner.schedules.cuda.sm90.attention.block import Block, launch
from tuner.schedules.cuda.sm90.attention.config import STRIP, AttentionConfig
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task
from tuner.schedules.cuda.sm90.attention.softmax import Softmax
from tuner.schedules.cuda.sm90.attention.tiles import PagedTiles, Tiles, describe
from tuner.schedules.device import Device

Action = Callable[..., None]


def trace(config: AttentionConfig, workload: Workload, device: Device, full_row: bool) -> PrimFunc:
    is_paged, consumers = workload.op == "paged_attention", config.consumers
    io: Any = (paging.PagedProblem if is_paged else Problem)(config, workload, device.units)
    acc_count, quads = io.heads.v_strips * STRIP // 2, config.tile_keys // 8
    combine = epilogue.combine_paged if is_paged else epilogue.combine
    order = OrderedBarrier(consumers, config.take_turns)

    @T.inline
    def in_order(block: Expr, on_q: Action, on_k: Action, on_v: Action) -> None:
        """Go through a block's tiles in the order in which the consumers use them."""
        task = io.new_task()
        for iteration in T.serial(io.rounds(block), unroll=False):
            task.seek(block, iteration)
            on_k(task, 0)
            on_q(task)
            for step in T.serial(1, task.steps, unroll=False):
                on_k(task, step)
                if not full_row:
                    on_v(task, step - 1)
            for step in T.serial(0 if full_row else task.steps - 1, task.steps, unroll=False):
                on_v(task, step)

    def produce(tiles: Tiles, maps: list[Expr], block: Expr) -> None:
        load = partial(tiles.load, policy=evict_first() if config.evict_kv else None)
        k, v = (maps[1], io.heads.strips), (maps[2], io.heads.v_strips)
        in_order(block, partial(tiles.load_q, maps[0]), partial(load, k), partial(load, v))
        if config.early_start:
            pdl.launch_dependents()

    def convert(tiles: Tiles, block: Expr, thread: Expr) -> None:
        in_order(
            block,
            lambda _: None,
            lambda *_: tiles.convert(io.heads.strips, io.dtype, thread),
            lambda *_: tiles.convert(io.heads.v_strips, io.pv_dtype, thread),
        )

    @T.inline
    def compute_scores(tiles: Tiles, softmax: Softmax) -> None:
        """Compute a tile's QK product, with nothing else in flight."""
        tiles.pipeline.wait_full()
        order.wait(softmax.thread)
        tiles.multiply_qk(softmax.scores, softmax.thread // 128)
        order.arrive(softmax.thread)
        wgmma.wait(0)
        tiles.pipeline.pop(softmax.thread)

    @T.inline
    def multiply_pv(tiles: Tiles, task: Task, step: Expr, softmax: Softmax, acc: Buffer) -> None:
        """Compute a tile's PV product, with nothing else in flight."""
        tiles.pipeline.wait_full()
        tiles.clear_padding(task, step, softmax.thread)
        tiles.multiply_pv(acc, softmax.weights)
        wgmma.wait(0)
        tiles.pipeline.pop(softmax.thread)

    @T.inline
    def online(tiles: Tiles, task: Task, softmax: Softmax, acc: Buffer) -> None:
        """A tile's softmax runs while the tensor cores compute the previous tile's PV product."""
        pipeline, thread = T.meta_var((tiles.pipeline, softmax.thread))
        softmax.fetch(task, task.key(0))
        compute_scores(tiles, softmax)
        softmax.update(task.key(0))
        softmax.pack()
        for step in T.serial(1, task.steps, unroll=False):
            k_stage: T.int32 = pipeline.stage
            softmax.fetch(task, task.key(step))
            pipeline.wait_full()
            order.wait(thread)
            tiles.multiply_qk(softmax.scores, thread // 128)
            pipeline.advance()
            pipeline.wait_full()
            tiles.multiply_pv(acc, softmax.weights)
            order.arrive(thread)
            wgmma.wait(1)
            pipeline.release(k_stage, thread)
            softmax.update(task.key(step))
            pipeline.wait_full()  # over at once, but it keeps ptxas from moving the next wait up
            wgmma.wait(0)
            pipeline.pop(thread)
            softmax.pack()
            for s in T.unroll(acc_count):
                acc[0, s] *= softmax.factors[s // 2 % 2]
        tiles.q_pipeline.pop(thread)
        multiply_pv(tiles, task, task.steps - 1, softmax, acc)

    def stored(softmax: Softmax, block: Expr, step: Expr, quad: Expr) -> tuple[Expr, list[Expr]]:
        """Four of a thread's scores, and their place in scratch. No other thread reads them."""
        tile = block * (T.truncdiv(io.keys - 1, config.tile_keys) + 1) + step
        view = View.of_words(io.scratch, io.plan_words, 4 * 128 * consumers)
        four = [softmax.scores[0, 4 * quad + i] for i in range(4)]
        return address(view, tile * quads + quad, 4 * softmax.thread), four

    @T.inline
    def whole_row(tiles: Tiles, task: Task, softmax: Softmax, acc: Buffer, block: Expr) -> None:
        for step in T.serial(task.steps, unroll=False):
            softmax.fetch(task, task.key(step))
            compute_scores(tiles, softmax)
            softmax.mask(task.key(step))
            softmax.update_max()
            for quad in T.unroll(quads):
                place, four = T.meta_var(stored(softmax, block, step, quad))
                T.ptx["st.global.v4.f32"](place, *four)
        tiles.q_pipeline.pop(softmax.thread)
        softmax.reduce_max()
        for step in T.serial(task.steps, unroll=False):
            for quad in T.unroll(quads):
                place, four = T.meta_var(stored(softmax, block, step, quad))
                T.ptx["ld.global.v4.f32"](*four, place)
            softmax.exponentiate()
            softmax.pack()
            multiply_pv(tiles, task, step, softmax, acc)

    @T.inline
    def pass_over(tiles: Tiles, task: Task, thread: Expr) -> None:
        """A consumer that has no rows only keeps its place among the others."""
        for step in T.serial(task.steps + 1, unroll=False):
            for _ in T.serial(
                1 + T.cast(T.And(step > 0, step < task.steps), "int32"), unroll=False
            ):
                tiles.pipeline.wait_full()
                tiles.pipeline.pop(thread)
            if step < task.steps:
                order.wait(thread)
                order.arrive(thread)
        tiles.q_pipeline.pop(thread)

    @T.inline
    def consume(tiles: Tiles, scale: Expr, block: Expr, thread: Expr) -> None:
        task = io.new_task()
        softmax = Softmax(io, scale, thread)
        acc = T.alloc_local((1, acc_count), "float32")
        order.start(thread // 128 == consumers - 1)
        for iteration in T.serial(io.rounds(block), unroll=False):
            task.seek(block, iteration)
            softmax.start(task)
            for s in T.unroll(acc_count):
                acc[0, s] = T.float32(0)
            tiles.q_pipeline.wait_full()
            if thread // 128 * 64 >= task.rows if io.may_idle and not full_row else False:
                pass_over(tiles, task, thread)
            else:
                if full_row:
                    whole_row(tiles, task, softmax, acc, block)
                else:
                    online(tiles, task, softmax, acc)
                softmax.finish(acc)
                epilogue.write(io, task, softmax, acc)

    @T.inline
    def attend(block: Block, maps: list[Expr], scale: Expr) -> None:
        warp, lane = T.meta_var((block.warp, block.lane))
        tiles = PagedTiles(block.pool, io, warp, lane) if is_paged else Tiles(block.pool, io)
        block.pool.commit()
        block.start(maps, tiles.pipelines)
        if warp < 4:
            block.keep_registers(block.roles.producer)
            if warp < tiles.producer_warps if tiles.producer_warps > 1 else warp == 0:
                if True if is_paged else T.cuda.elect_sync():
                    produce(tiles, maps, block.index)
        elif warp >= 4 + 4 * consumers if io.heads.is_fp8 else False:
            block.keep_registers(block.roles.converter)
            convert(tiles, block.index, (warp - 4 - 4 * consumers) * 32 + lane)
        else:
            block.keep_registers(block.roles.consumer)
            consume(tiles, scale, block.index, (warp - 4) * 32 + lane)

    @T.prim_func
    def main(scale: T.float32) -> None:
        io.declare()
        if is_paged:
            paging.plan(io)
        launch(io, attend, describe(io), scale)
        if config.splits > 1:
            combine(io, scale)

    extras = ["scratch"] * (is_paged or full_row or config.splits > 1)
    return entry(main, workload, config.early_start, extras)
