"""The main loop of latent attention (MLA) on Hopper. The rest is paged attention's own.

Two consumers have the same 64 rows, and half of the output's columns each. The first computes the
scores and their softmax, and hands P to the second. If v is a view of k's first columns, one load
serves both products.
"""

from functools import reduce

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.schedules.cuda.ptx import pdl, wgmma
from tuner.schedules.cuda.ptx.memory import evict_first
from tuner.schedules.cuda.signature import entry
from tuner.schedules.cuda.sm90.attention import epilogue, paging
from tuner.schedules.cuda.sm90.attention.block import Block, launch
from tuner.schedules.cuda.sm90.attention.softmax import Softmax
from tuner.schedules.cuda.sm90.attention.tiles import describe
from tuner.schedules.cuda.sm90.mla.config import MlaConfig
from tuner.schedules.cuda.sm90.mla.halves import HalfProblem, HalvedTiles, Handover
from tuner.schedules.device import Device


def _lies_apart(v: Buffer, k: Buffer) -> Expr:
    """Only a call can tell. The stride of a dimension of one means nothing."""
    starts = T.reinterpret("int64", v.data) != T.reinterpret("int64", k.data)
    steps = (T.And(k.shape[axis] > 1, v.strides[axis] != k.strides[axis]) for axis in range(3))
    return T.cast(reduce(T.Or, steps, starts), "int32")


def _words(*registers: Buffer) -> list[Expr]:
    return [own[at] for own in registers for at in range(int(own.shape[0]))]


def trace(config: MlaConfig, workload: Workload, device: Device) -> PrimFunc:
    io = paging.PagedProblem(config, workload, device.units)
    acc_count = io.heads.v_dim // 4

    @T.inline
    def produce(tiles: HalvedTiles, maps: list[Expr], apart: Expr, block: Expr) -> None:
        policy = T.meta_var(evict_first() if config.evict_kv else None)
        task = io.new_task()
        for iteration in T.serial(io.rounds(block), unroll=False):
            task.seek(block, iteration)
            for step in T.serial(task.steps, unroll=False):
                tiles.load((maps[1], io.heads.strips), task, step, policy)
                if step == 0:
                    tiles.load_q(maps[0], task)
                if apart != 0:
                    tiles.load((maps[2], io.heads.v_strips), task, step, policy)
        if config.early_start:
            pdl.launch_dependents()

    @T.inline
    def consume(
        whole: HalvedTiles, handover: Handover, consumer: int, scale: Expr, apart: Expr,
        block: Expr, thread: Expr,
    ) -> None:  # fmt: skip
        half = T.meta_var(HalfProblem(io, consumer))
        tiles, pipeline = T.meta_var((whole.seen_by(half), whole.pipeline))
        exchange = T.meta_var(handover.send if consumer == 0 else handover.receive)
        task = io.new_task()
        softmax = Softmax(half, scale, thread)
        acc = T.alloc_local((1, acc_count), "float32")
        for iteration in T.serial(io.rounds(block), unroll=False):
            task.seek(block, iteration)
            for s in T.unroll(acc_count):
                acc[0, s] = T.float32(0)
            if consumer == 0:
                softmax.start(task)
                tiles.q_pipeline.wait_full()
            for step in T.serial(task.steps, unroll=False):
                pipeline.wait_full()
                if consumer == 0:
                    tiles.multiply_qk(softmax.scores, 0)
                    wgmma.wait(0)
                    softmax.update(task.key(step))
                    softmax.pack()
                exchange(_words(softmax.weights, softmax.factors), thread)
                if step == task.steps - 1:
                    tiles.q_pipeline.pop(thread)
                for s in T.unroll(acc_count):
                    acc[0, s] *= softmax.factors[s // 2 % 2]
                if apart != 0:
                    pipeline.pop(thread)
                    pipeline.wait_full()
                tiles.clear_padding(task, step, 128 * consumer + thread)
                tiles.multiply_pv(acc, softmax.weights)
                wgmma.wait(0)
                pipeline.pop(thread)
            exchange(_words(softmax.largest, softmax.totals), thread)
            epilogue.write(half, task, softmax, acc)

    @T.inline
    def attend(block: Block, maps: list[Expr], scale: Expr) -> None:
        warp, lane = T.meta_var((block.warp, block.lane))
        tiles = HalvedTiles(block.pool, io, warp, lane)
        handover = Handover(block.pool, config.handed_pairs)
        block.pool.commit()
        apart: T.int32 = _lies_apart(io.v, io.k)
        block.start(maps, [*tiles.pipelines, handover.pipeline])
        if warp < 4:
            block.keep_registers(block.roles.producer)
            if warp < tiles.producer_warps:
                produce(tiles, maps, apart, block.index)
        else:
            block.keep_registers(block.roles.consumer)
            if warp < 8:
                consume(tiles, handover, 0, scale, apart, block.index, warp % 4 * 32 + lane)
            else:
                consume(tiles, handover, 1, scale, apart, block.index, warp % 4 * 32 + lane)

    @T.prim_func
    def main(scale: T.float32) -> None:
        io.declare()
        paging.plan(io)
        launch(io, attend, describe(io), scale)
        if config.splits > 1:
            epilogue.combine_paged(io, scale)

    return entry(main, workload, config.early_start, ["scratch"])
