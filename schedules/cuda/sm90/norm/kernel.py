"""The row operators: load a row, run its recipe's passes over the registers, and store it."""

from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.norm.recipes import RECIPES, Pass, Row, combine, finished, identity
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.ptx import arithmetic, pdl, vectors
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.signature import argument, entry, size
from tuner.schedules.cuda.sm90.norm.config import HopperRowsConfig
from tuner.schedules.device import Device


def trace(config: HopperRowsConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    dtype, recipe, lanes = workload.dtype, RECIPES[workload.op], vectors.lanes(workload.dtype)
    given = {operand.name for operand in get_operator(workload.op).inputs(workload)}
    row_threads, count, cluster = config.threads_per_row, config.vectors, config.cluster
    apart = row_threads * cluster * lanes  # columns between a thread's vectors
    # With few vectors there are registers to load the weight and the bias beside the row.
    early = config.values(dtype) <= 16 or config.threads <= 256
    m, k = size("m"), size("k")

    @T.inline
    def load_row(
        values: Any, x: Any, residual: Any, total: Any, row: Any, first: Any, end: Any
    ) -> None:
        words, acc = T.alloc_local((2 * count, 4), "uint32"), T.alloc_local((lanes,), "float32")
        for v in T.unroll(count):
            at = T.meta_var(first + v * apart)
            vectors.load(words, v, address(x, row, at), at < end)
            if "residual" in given:
                vectors.load(words, count + v, address(residual, row, at), at < end)
        if config.early_start:
            pdl.launch_dependents()
        for v in T.unroll(count):
            if "residual" in given:
                for i in T.unroll(lanes):
                    acc[i] = vectors.value(words, v, i, dtype) + vectors.value(
                        words, count + v, i, dtype
                    )
                vectors.pack(words, v, acc, dtype)
                if first + v * apart < end:
                    vectors.store(address(total, row, first + v * apart), words, v)
            for i in T.unroll(lanes):
                values[v, i] = vectors.value(words, v, i, dtype)

    @T.inline
    def run(
        step: Pass, phase: int, row: Row, values: Any, reducer: BlockReduce, where: Any
    ) -> None:
        thread, rank, first, end = T.meta_var(where)
        totals = T.alloc_local((len(step.terms),), "float32")
        for t in T.unroll(len(step.terms)):
            totals[t] = identity(step.reducer)
        for v in T.unroll(count):
            if first + v * apart < end:
                for i in T.unroll(lanes):
                    values[v, i] = step.update(row, values[v, i])
                    totals[0] = combine(step.reducer, totals[0], step.terms[0](values[v, i]))
                    if len(step.terms) == 2:
                        totals[1] = combine(step.reducer, totals[1], step.terms[1](values[v, i]))
        reducer.reduce(
            totals, phase, partial(combine, step.reducer), identity(step.reducer), thread, rank
        )
        totals[0] = step.number(row, *[totals[t] for t in range(len(step.terms))])
        row.numbers.append(totals[0])

    def run_all(row: Row, values: Any, reducer: BlockReduce, where: Any) -> None:
        for phase, step in enumerate(recipe):
            run(step, phase, row, values, reducer, where)

    @T.inline
    def load_vectors(words: Any, v: Any, weight: Any, bias: Any, column: Any) -> None:
        if "weight" in given:
            vectors.load(words, v, weight.ptr_to([column]), column < k)
        if "bias" in given:
            vectors.load(words, count + v, bias.ptr_to([column]), column < k)

    def result(row: Row, value: Any, words: Any, v: Any, i: Any, offset: Any) -> Any:
        weight, bias = (
            vectors.value(words, at, i, dtype) if name in given else None
            for name, at in (("weight", v), ("bias", count + v))
        )
        return finished(row, value, weight, offset if "weight_offset" in given else None, bias)

    @T.prim_func
    def main(eps: T.float32, weight_offset: T.float32) -> None:
        x = argument("x", (m, k), dtype)
        weight = argument("weight", (k,), dtype)
        bias = argument("bias", (k,), dtype)
        residual = argument("residual", (m, k), dtype)
        out = argument("out", (m, k), dtype)
        total = argument("total", (m, k), dtype)
        T.device_entry()
        block = T.cta_id([(T.truncdiv(m - 1, config.threads // row_threads) + 1) * cluster])
        if cluster > 1:
            T.cta_id_in_cluster([cluster])
        thread = T.thread_id([config.threads])
        pool = T.SMEMPool()
        reducer = BlockReduce(pool, row_threads, config.threads, cluster, len(recipe), "float32")
        pool.commit()
        own: T.int32 = block // cluster * (config.threads // row_threads) + thread // row_threads
        first: T.int32 = (block % cluster * row_threads + thread % row_threads) * lanes
        end: T.int32 = T.Select(own < m, k, 0)
        reducer.start()
        if config.early_start:
            pdl.wait()

        values, words = (
            T.alloc_local((count, lanes), "float32"),
            T.alloc_local((2 * count, 4), "uint32"),
        )
        leading = T.alloc_local((1,), "uint32")
        if workload.op == "layer_norm":
            T.ptx[f"ld.global.b{128 // lanes}"](leading[0], address(x, T.min(own, m - 1), 0))
        if early:
            for v in T.unroll(count):
                load_vectors(words, v, weight, bias, first + v * apart)
        load_row(values, x, residual, total, own, first, end)
        row = T.meta_var(
            Row(T.cast(k, "float32"), arithmetic.to_float(leading[0], dtype), eps, arithmetic.exp)
        )
        run_all(row, values, reducer, (thread, block % cluster, first, end))

        results, packed = T.alloc_local((lanes,), "float32"), T.alloc_local((1, 4), "uint32")
        for v in T.unroll(count):
            if first + v * apart < end:
                if not early:
                    load_vectors(words, v, weight, bias, first + v * apart)
                for i in T.unroll(lanes):
                    results[i] = result(row, values[v, i], words, v, i, weight_offset)
                vectors.pack(packed, 0, results, dtype)
                vectors.store(address(out, own, first + v * apart), packed, 0)

    return entry(main, workload, config.early_start)
