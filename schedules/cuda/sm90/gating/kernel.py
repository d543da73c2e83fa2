"""Gating: rank each token's experts, and let each of the first k write itself at its rank."""

import operator

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gating.declaration import ABSENT, key_of, logit_of
from tuner.ops.tir.parameters import operand_parameters
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.ptx import arithmetic, pdl
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.ptx.shuffles import ALL_LANES, warp_reduce
from tuner.schedules.cuda.signature import entry, size
from tuner.schedules.cuda.sm90.gating.config import GatingConfig
from tuner.schedules.device import Device

_INDEX = 1023  # the bits of a 16-bit logit's key that are free for its expert's index


def trace(config: GatingConfig, workload: Workload, device: Device) -> PrimFunc:
    op, dtype, renormalize = get_operator(workload.op), workload.dtype, bool(workload.options)
    token_threads, count = config.threads_per_token, config.values
    block_tokens, unique = config.threads // token_threads, dtype != "fp32"
    tokens, experts, k = sizes = tuple(map(size, op.size_names))

    def order_of(key: Expr, expert: Expr) -> Expr:
        """Put the expert's index in a 16-bit logit's key, so that no two keys are equal."""
        return key & ~_INDEX | _INDEX - expert if unique else key

    @T.inline
    def warp_max(best: Buffer) -> None:
        if token_threads == 32:
            T.ptx.redux_sync.max.s32(best[0], best[0], T.uint32(ALL_LANES))
        else:
            warp_reduce(best, token_threads, T.max)

    @T.inline
    def by_rounds(orders: Buffer, places: Buffer, member: Expr) -> None:
        best, first = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")
        for iteration in T.serial(k, unroll=False):
            best[0] = orders[0]
            for i in T.unroll(1, count):
                best[0] = T.max(best[0], orders[i])
            warp_max(best)
            if not unique:  # negated, so that the largest is the lowest index
                first[0] = ABSENT
                for i in T.unroll(count):
                    own = T.meta_var(-member - i * token_threads)
                    first[0] = T.max(first[0], T.Select(orders[i] == best[0], own, ABSENT))
                warp_max(first)
            for i in T.unroll(count):
                if orders[i] == best[0] if unique else member + i * token_threads == -first[0]:
                    places[i] = iteration
                    orders[i] = ABSENT

    @T.inline
    def by_counting(orders: Buffer, places: Buffer, shared: Buffer, thread: Expr) -> None:
        own, member = T.meta_var((thread // token_threads, thread % token_threads))
        for i in T.unroll(count):
            shared[own, member + i * token_threads] = orders[i]
            places[i] = 0
        T.cuda.cta_sync()
        for first in T.serial(0, experts, step=min(token_threads, 8), unroll=False):
            for j in T.unroll(min(token_threads, 8)):
                other: T.int32 = shared[own, first + j]
                for i in T.unroll(count):
                    wins, expert = T.meta_var((other > orders[i], member + i * token_threads))
                    tied = T.meta_var(T.And(other == orders[i], first + j < expert))
                    places[i] += T.cast(wins if unique else T.Or(wins, tied), "int32")

    @T.prim_func
    def main() -> None:
        logits, weights, ids = T.meta_var(operand_parameters(op, workload, sizes).values())
        T.device_entry()
        block = T.cta_id([T.truncdiv(tokens - 1, block_tokens) + 1])
        thread = T.thread_id([config.threads])
        pool = T.SMEMPool()
        reducer = BlockReduce(pool, token_threads, config.threads, 1, 2, "float32")
        width = T.meta_var(config.span * (config.selection == "counting") + 4)
        shared = pool.alloc((block_tokens, width), "int32", align=16)
        pool.commit()
        token: T.int32 = block * block_tokens + thread // token_threads
        member: T.int32 = thread % token_threads
        if config.early_start:
            pdl.wait()

        bits, values = T.alloc_local((count,), "uint32"), T.alloc_local((count,), "float32")
        orders, places = T.alloc_local((count,), "int32"), T.alloc_local((count,), "int32")
        largest, total = T.alloc_local((1,), "float32"), T.alloc_local((1,), "float32")
        for i in T.unroll(count):  # past the end, load the last logit again
            expert = T.meta_var(T.min(member + i * token_threads, experts - 1))
            source = T.meta_var(address(logits, T.min(token, tokens - 1), expert))
            T.ptx[f"ld.global.b{DTYPES[dtype].bits}"](bits[i], source)
        if config.early_start:
            pdl.launch_dependents()
        largest[0] = T.min_value("float32")
        for i in T.unroll(count):
            logit: T.float32 = arithmetic.to_float(bits[i], dtype)
            key: T.int32 = key_of(logit)
            expert = T.meta_var(member + i * token_threads)
            values[i] = logit_of(key)
            largest[0] = T.max(largest[0], values[i])
            orders[i] = T.Select(expert < experts, order_of(key, expert), ABSENT)
            places[i] = k
        reducer.reduce(largest, 0, T.max, thread)
        if config.selection == "rounds":
            by_rounds(orders, places, member)
        else:
            by_counting(orders, places, shared, thread)

        total[0] = T.float32(0)
        for i in T.unroll(count):
            values[i] = arithmetic.exp(values[i] - largest[0])
            expert = T.meta_var(member + i * token_threads)
            counts = T.meta_var(places[i] < k if renormalize else expert < experts)
            total[0] += T.Select(counts, values[i], T.float32(0))
        reducer.reduce(total, 1, operator.add, thread)
        total[0] = T.float32(1) / total[0]
        for i in T.unroll(count):
            if places[i] < k and token < tokens:
                T.ptx["st.global.f32"](address(weights, token, places[i]), values[i] * total[0])
                T.ptx["st.global.b32"](address(ids, token, places[i]), member + i * token_threads)

    return entry(main, workload, config.early_start)
