"""The dot product: blocks stride over the vectors, and a second launch adds up their sums."""

import operator

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.ptx import memory, pdl, vectors
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.ptx.shuffles import warp_reduce
from tuner.schedules.cuda.signature import argument, entry, size
from tuner.schedules.cuda.sm90.dot.config import DotConfig
from tuner.schedules.device import Device


def trace(config: DotConfig, workload: Workload, device: Device) -> PrimFunc:
    dtype, lanes, n = workload.dtype, vectors.lanes(workload.dtype), size("n")
    blocks, threads, count = config.blocks, config.threads, config.vectors

    def place(tensor: Buffer, vector: Expr) -> Expr:
        return address(View(tensor.data, (n // lanes, lanes), tensor.dtype), vector, 0)

    def store(out: Buffer, total: Expr) -> None:
        memory.store_values(out.ptr_to([0]), [T.reinterpret("uint32", total)], dtype)

    @T.inline
    def sum_parts(x: Buffer, y: Buffer, out: Buffer, scratch: Buffer) -> None:
        with T.attr({"tirx.device_entry": True}):
            block = T.cta_id([blocks])
            thread = T.thread_id([threads])
            pool = T.SMEMPool()
            reducer = BlockReduce(pool, threads, threads, 1, 1, "float32")
            pool.commit()
            pdl.wait_and_launch_dependents(config.early_start)
            words, total = T.alloc_local((2 * count, 4), "uint32"), T.alloc_local((1,), "float32")
            total[0] = T.float32(0)
            span = T.meta_var(threads * count)
            start = T.meta_var(block * span + thread)
            for first in T.serial(start, n // lanes, step=blocks * span, unroll=False):
                for v in T.unroll(count):
                    own = T.meta_var(first + v * threads)
                    vectors.load(words, v, place(x, own), own < n // lanes)
                    vectors.load(words, count + v, place(y, own), own < n // lanes)
                part: T.float32 = T.float32(0)
                for at in T.unroll(count * lanes):
                    v, i = T.meta_var((at // lanes, at % lanes))
                    a = T.meta_var(vectors.value(words, v, i, dtype))
                    part += a * vectors.value(words, count + v, i, dtype)
                total[0] += part
            reducer.reduce(total, 0, operator.add, thread)
            if thread == 0:
                if blocks > 1:
                    T.ptx["st.global.f32"](scratch.ptr_to([block * 4]), total[0])
                else:
                    store(out, total[0])

    @T.inline
    def sum_blocks(out: Buffer, scratch: Buffer) -> None:
        with T.attr({"tirx.device_entry": True}):
            T.cta_id([1])
            lane = T.thread_id([32])
            pdl.wait_and_launch_dependents(config.early_start)
            iterations = T.meta_var(-(-blocks // 32))
            parts, total = T.alloc_local((iterations,), "float32"), T.alloc_local((1,), "float32")
            for it in T.unroll(iterations):
                T.ptx["ld.global.f32"](parts[it], scratch.ptr_to([(it * 32 + lane) % blocks * 4]))
            total[0] = T.float32(0)
            for it in T.unroll(iterations):
                total[0] += parts[it]
            warp_reduce(total, min(blocks, 32), operator.add)
            if lane == 0:
                store(out, total[0])

    @T.prim_func
    def main() -> None:
        x = argument("x", (n,), dtype)
        y = argument("y", (n,), dtype)
        out = argument("out", (1,), dtype, align=16 // lanes)
        scratch = argument("scratch", (4 * blocks,), "int8")
        sum_parts(x, y, out, scratch)
        if blocks > 1:
            sum_blocks(out, scratch)

    return entry(main, workload, config.early_start, ["scratch"] * (blocks > 1))
