"""The row operators: load a row, run its recipe's passes over the registers, and store it."""

from collections.abc import Sequence
from functools import partial

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.norm.recipes import RECIPES, Pass, Row, combine, finished, identity
from tuner.ops.tir.parameters import operand_parameters
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.ptx import arithmetic, pdl, vectors
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.signature import entry, size
from tuner.schedules.cuda.sm90.norm.config import RowsConfig
from tuner.schedules.device import Device

Where = Sequence[Expr]  # a thread's index, its block's rank, its first column, and the row's end


def trace(config: RowsConfig, workload: Workload, device: Device) -> PrimFunc:
    dtype, recipe, lanes = workload.dtype, RECIPES[workload.op], vectors.lanes(workload.dtype)
    op = get_operator(workload.op)
    row_threads, count, cluster = config.threads_per_row, config.vectors, config.cluster
    apart = row_threads * cluster * lanes  # columns between a thread's vectors
    # With few vectors there are registers to load the weight and the bias beside the row.
    early = config.values(dtype) <= 16 or config.threads <= 256
    m, k = size("m"), size("k")

    @T.inline
    def load_row(
        values: Buffer, given: dict[str, Buffer], row: Expr, first: Expr, end: Expr
    ) -> None:
        words, acc = T.alloc_local((2 * count, 4), "uint32"), T.alloc_local((lanes,), "float32")
        for v in T.unroll(count):
            at = T.meta_var(first + v * apart)
            vectors.load(words, v, address(given["x"], row, at), at < end)
            if "residual" in given:
                vectors.load(words, count + v, address(given["residual"], row, at), at < end)
        if config.early_start:
            pdl.launch_dependents()
        for v in T.unroll(count):
            if "residual" in given:
                for i in T.unroll(lanes):
                    a, b = T.meta_var([vectors.value(words, w, i, dtype) for w in (v, count + v)])
                    acc[i] = a + b
                vectors.pack(words, v, acc, dtype)
                if first + v * apart < end:
                    vectors.store(address(given["total"], row, first + v * apart), words, v)
            for i in T.unroll(lanes):
                values[v, i] = vectors.value(words, v, i, dtype)

    @T.inline
    def run(
        step: Pass, phase: int, row: Row, values: Buffer, reducer: BlockReduce, where: Where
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
        both = T.meta_var(partial(combine, step.reducer))
        reducer.reduce(totals, phase, both, identity(step.reducer), thread, rank)
        totals[0] = step.number(row, *[totals[t] for t in range(len(step.terms))])
        row.numbers.append(totals[0])

    def run_all(row: Row, values: Buffer, reducer: BlockReduce, where: Where) -> None:
        for phase, step in enumerate(recipe):
            run(step, phase, row, values, reducer, where)

    def load_vectors(words: Buffer, v: Expr, given: dict[str, Buffer], column: Expr) -> None:
        for name, at in (("weight", v), ("bias", count + v)):
            if name in given:
                vectors.load(words, at, given[name].ptr_to([column]), column < k)

    def result(
        row: Row, value: Expr, given: dict[str, Expr], words: Buffer, v: Expr, i: Expr
    ) -> Expr:
        weight, bias = (
            vectors.value(words, at, i, dtype) if name in given else None
            for name, at in (("weight", v), ("bias", count + v))
        )
        return finished(row, value, weight, given.get("weight_offset"), bias)

    @T.prim_func
    def main() -> None:
        given = T.meta_var(operand_parameters(op, workload, (m, k), TMA_ALIGNMENT))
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

        values = T.alloc_local((count, lanes), "float32")
        words = T.alloc_local((2 * count, 4), "uint32")
        leading = T.alloc_local((1,), "uint32")
        if workload.op == "layer_norm":
            source = T.meta_var(address(given["x"], T.min(own, m - 1), 0))
            T.ptx[f"ld.global.b{128 // lanes}"](leading[0], source)
        if early:
            for v in T.unroll(count):
                load_vectors(words, v, given, first + v * apart)
        load_row(values, given, own, first, end)
        first_value = T.meta_var(arithmetic.to_float(leading[0], dtype))
        row = T.meta_var(Row(T.cast(k, "float32"), first_value, given.get("eps"), arithmetic.exp))
        run_all(row, values, reducer, (thread, block % cluster, first, end))

        results, packed = T.alloc_local((lanes,), "float32"), T.alloc_local((1, 4), "uint32")
        for v in T.unroll(count):
            if first + v * apart < end:
                if not early:
                    load_vectors(words, v, given, first + v * apart)
                for i in T.unroll(lanes):
                    results[i] = result(row, values[v, i], given, words, v, i)
                vectors.pack(packed, 0, results, dtype)
                vectors.store(address(given["out"], own, first + v * apart), packed, 0)

    return entry(main, workload, config.early_start)
