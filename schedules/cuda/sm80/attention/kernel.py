"""Attention for sm_80 and later: every warp copies k and v, and then multiplies its own rows.

mma's accumulators lie in a warp as wgmma's do, so the tasks, softmax and epilogue are Hopper's.
"""

from typing import Any

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tuner.ops import Workload
from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cuda.ptx import cp_async, memory, pdl
from tuner.schedules.cuda.signature import entry
from tuner.schedules.cuda.sm80.attention.config import FlashConfig, PagedFlashConfig
from tuner.schedules.cuda.sm80.attention.decoding import DecodingProblem
from tuner.schedules.cuda.sm80.attention.softmax import update
from tuner.schedules.cuda.sm80.attention.tiles import Tiles
from tuner.schedules.cuda.sm80.launch import launch
from tuner.schedules.cuda.sm90.attention import epilogue, paging
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task
from tuner.schedules.cuda.sm90.attention.softmax import Softmax
from tuner.schedules.device import Device

_MOST_BLOCKS = 1 << 20  # up to this many, each task that no plan deals has its own


def trace(config: FlashConfig, workload: Workload, device: Device) -> PrimFunc:
    has_plan = isinstance(config, PagedFlashConfig)
    io: Any = (
        paging.PagedProblem(config, workload, device.units)
        if has_plan
        else (Problem if workload.op == "attention" else DecodingProblem)(
            config, workload, _MOST_BLOCKS
        )
    )

    def body(scale: Expr) -> None:
        io.declare()
        if has_plan:
            paging.plan(io)
        _attend(config, io, scale, device)
        if config.splits > 1:
            (epilogue.combine_paged if has_plan else epilogue.combine)(io, scale)

    @T.prim_func
    def main(scale: T.float32) -> None:
        body(scale)

    return entry(main, workload, config.early_start, ["scratch"] * (has_plan or config.splits > 1))


def _attend(config: FlashConfig, io: Problem, scale: Expr, device: Device) -> None:
    with launch(io.blocks, config.threads) as (block, thread):
        pool = T.SMEMPool()
        shared = pool.alloc((config.shared_bytes(io.heads),), "uint8", align=128)
        pool.commit()
        task = io.new_task()
        tiles = Tiles(config, task, memory.shared_address(shared.ptr_to([0])), thread, device)
        # For each of a warp's tiles of rows, the thread that would have it if warps had one each.
        softmaxes = [
            Softmax(io, scale, (thread // 32 * config.row_tiles + at) * 32 + thread % 32)
            for at in range(config.row_tiles)
        ]
        if config.early_start:
            pdl.wait()
        with T.serial(io.rounds(block), unroll=False) as iteration:
            task.seek(block, iteration)
            _run(config, task, tiles, softmaxes)
        if config.early_start:
            pdl.launch_dependents()


def _run(config: FlashConfig, task: Task, tiles: Tiles, softmaxes: list[Softmax]) -> None:
    """Each wait leaves no warp reading the tile before, whose place the next copy takes."""
    io, depth = task.problem, config.stages // 2
    count = ceil_div(io.heads.v_dim, 16) * 8
    accs = [T.alloc_local((1, count), "float32") for _ in softmaxes]
    tiles.copy_q()
    for ahead in range(depth):
        if ahead:
            tiles.copy_v()
        tiles.seek(ahead)
        tiles.copy_k()
    for softmax, acc in zip(softmaxes, accs, strict=True):
        softmax.start(task)
        with T.unroll(count) as at:
            T.buffer_store(acc, T.float32(0), [0, at])
    if config.keeps_q(io.heads):
        cp_async.wait(config.stages - 2)
        tiles.keep_q()
    with T.serial(task.steps, unroll=False) as step:
        tiles.wait_for_k(step)
        tiles.copy_v()
        tiles.seek(step + depth)
        for softmax in softmaxes:
            softmax.fetch(task, task.key(step))
        tiles.multiply_qk([softmax.scores for softmax in softmaxes], step)
        tiles.wait_for_v(step)
        tiles.copy_k()
        update(softmaxes, accs, task.key(step))
        tiles.multiply_pv(accs, [softmax.weights for softmax in softmaxes], step)
    cp_async.wait(0)
    for softmax, acc in zip(softmaxes, accs, strict=True):
        softmax.finish(acc)
        epilogue.write(io, task, softmax, acc)
