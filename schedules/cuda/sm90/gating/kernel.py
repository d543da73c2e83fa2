"""Gating: find each expert's place in the order, and let the first k write themselves there."""

import operator
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gating.declaration import ABSENT, key_of, logit_of
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.ptx import arithmetic, pdl
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.ptx.shuffles import ALL_LANES, warp_reduce
from tuner.schedules.cuda.signature import argument, entry, size
from tuner.schedules.cuda.sm90.gating.config import HopperGatingConfig
from tuner.schedules.device import Device

_INDEX = 1023  # the bits of a 16-bit logit's key that are free for its expert's index


def trace(config: HopperGatingConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    dtype, renormalize = workload.dtype, bool(workload.options)
    token_threads, count = config.threads_per_token, config.values
    block_tokens, unique = config.threads // token_threads, dtype != "fp32"
    tokens, experts, k = map(size, ("tokens", "experts", "k"))

    def order_of(key: Any, expert: Any) -> Any:
        """With the index in it, no two are equal."""
        return key & ~_INDEX | _INDEX - expert if unique else key

    @T.inline
    def warp_max(best: Any) -> None:
        if token_threads == 32:
            T.ptx.redux_sync.max.s32(best[0], best[0], T.uint32(ALL_LANES))
        else:
            warp_reduce(best, token_threads, T.max)

    @T.inline
    def by_rounds(orders: Any, places: Any, member: Any) -> None:
        best, first = T.alloc_local((1,), "int32"), T.alloc_local((1,), "int32")
        for iteration in T.serial(k, unroll=False):
            best[0] = orders[0]
            for i in T.unroll(1, count):
                best[0] = T.max(best[0], orders[i])
            warp_max(best)
            if not unique:  # negated, so that the largest is the lowest index
                first[0] = ABSENT
                for i in T.unroll(count):
                    own = T.meta_var(
                        T.Select(orders[i] == best[0], -member - i * token_threads, ABSENT)
                    )
                    first[0] = T.max(first[0], own)
                warp_max(first)
            for i in T.unroll(count):
                if orders[i] == best[0] if unique else member + i * token_threads == -first[0]:
                    places[i] = iteration
                    orders[i] = ABSENT

    @T.inline
    def by_counting(orders: Any, places: Any, shared: Any, thread: Any) -> None:
        own, member = T.meta_var((thread // token_threads, thread % token_threads))
        for i in T.unroll(count):
            shared[own, member + i * token_threads] = orders[i]
            places[i] = 0
        T.cuda.cta_sync()
        for first in T.serial(0, experts, step=min(token_threads, 8), unroll=False):
            for j in T.unroll(min(token_threads, 8)):
                other: T.int32 = shared[own, first + j]
                for i in T.unroll(count):
                    tied = T.meta_var(
                        T.And(other == orders[i], first + j < member + i * token_threads)
                    )
                    beats = T.meta_var(
                        other > orders[i] if unique else T.Or(other > orders[i], tied)
                    )
                    places[i] += T.cast(beats, "int32")

    @T.prim_func
    def main() -> None:
        logits = argument("logits", (tokens, experts), dtype, align=DTYPES[dtype].itemsize)
        weights = argument("weights", (tokens, k), "fp32", align=4)
        ids = argument("ids", (tokens, k), "int32", align=4)
        T.device_entry()
        block = T.cta_id([T.truncdiv(tokens - 1, block_tokens) + 1])
        thread = T.thread_id([config.threads])
        pool = T.SMEMPool()
        reducer = BlockReduce(pool, token_threads, config.threads, 1, 2, "float32")
        shared = pool.alloc(
            (block_tokens, config.span * (config.selection == "counting") + 4), "int32", align=16
        )
        pool.commit()
        token: T.int32 = block * block_tokens + thread // token_threads
        member: T.int32 = thread % token_threads
        if config.early_start:
            pdl.wait()

        bits, values = T.alloc_local((count,), "uint32"), T.alloc_local((count,), "float32")
        orders, places = T.alloc_local((count,), "int32"), T.alloc_local((count,), "int32")
        largest, total = T.alloc_local((1,), "float32"), T.alloc_local((1,), "float32")
        for i in T.unroll(count):  # past the end, the last again
            at = T.meta_var(
                (T.min(token, tokens - 1), T.min(member + i * token_threads, experts - 1))
            )
            T.ptx[f"ld.global.b{DTYPES[dtype].bits}"](bits[i], address(logits, *at))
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
        reducer.reduce(largest, 0, T.max, T.min_value("float32"), thread)
        if config.selection == "rounds":
            by_rounds(orders, places, member)
        else:
            by_counting(orders, places, shared, thread)

        total[0] = T.float32(0)
        for i in T.unroll(count):
            values[i] = arithmetic.exp(values[i] - largest[0])
            counts = T.meta_var(
                places[i] < k if renormalize else member + i * token_threads < experts
            )
            total[0] += T.Select(counts, values[i], T.float32(0))
        reducer.reduce(total, 1, operator.add, T.float32(0), thread)
        total[0] = T.float32(1) / total[0]
        for i in T.unroll(count):
            if places[i] < k and token < tokens:
                T.ptx["st.global.f32"](address(weights, token, places[i]), values[i] * total[0])
                T.ptx["st.global.b32"](address(ids, token, places[i]), member + i * token_threads)

    return entry(main, workload, config.early_start)
