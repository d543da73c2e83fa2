"""Gating: rank each token's experts, and let each of the first k write itself at its rank."""

import operator
from collections.abc import Callable
from functools import partial

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gating.declaration import ABSENT, key_of, logit_of
from tuner.ops.gating.options import LEAST_TOTAL, GatingSpec
from tuner.ops.tir.parameters import operand_parameters
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.ptx import arithmetic, pdl
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.ptx.shuffles import ALL_LANES, warp_reduce
from tuner.schedules.cuda.signature import entry, size
from tuner.schedules.cuda.sm90.gating.config import GatingConfig
from tuner.schedules.cuda.sm90.gating.groups import Layout, keep_top_groups
from tuner.schedules.device import Device

Counts = Callable[[Expr], Expr]  # whether a thread's i-th value goes into a sum
_INDEX = 1023  # the bits of a 16-bit logit's key that are free for its slot


def _sigmoid(logit: Expr) -> Expr:
    return arithmetic.instruction("rcp.approx.ftz.f32", T.float32(1) + arithmetic.exp(-logit))


def trace(config: GatingConfig, workload: Workload, device: Device) -> PrimFunc:
    op, dtype, spec = get_operator(workload.op), workload.dtype, GatingSpec.of(workload)
    token_threads, count = config.threads_per_token, config.values
    block_tokens, unique = config.threads // token_threads, config.has_unique_keys(workload)
    tokens, experts, k = sizes = tuple(map(size, op.size_names))
    layout, is_softmax = Layout(config, spec.groups, experts), spec.scoring == "softmax"
    is_late = is_softmax and not spec.bias  # whether the scores are found only after the choice
    reductions = 2 + (is_softmax and spec.bias)

    def order_of(key: Expr, slot: Expr) -> Expr:
        """Put the slot in a 16-bit logit's key, so that no two keys are equal."""
        return key & ~_INDEX | _INDEX - slot if unique else key

    def scaled(weight: Expr) -> Expr:
        return weight if spec.scale == 1 else weight * T.float32(spec.scale)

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
                    own = T.meta_var(-layout.slot(member, i))
                    first[0] = T.max(first[0], T.Select(orders[i] == best[0], own, ABSENT))
                warp_max(first)
            for i in T.unroll(count):
                if orders[i] == best[0] if unique else layout.slot(member, i) == -first[0]:
                    places[i] = iteration
                    orders[i] = ABSENT

    @T.inline
    def by_counting(orders: Buffer, places: Buffer, shared: Buffer, thread: Expr) -> None:
        own, member = T.meta_var((thread // token_threads, thread % token_threads))
        for i in T.unroll(count):
            shared[own, layout.slot(member, i)] = orders[i]
            places[i] = 0
        T.cuda.cta_sync()
        for first in T.serial(0, layout.slots, step=min(token_threads, 8), unroll=False):
            for j in T.unroll(min(token_threads, 8)):
                other: T.int32 = shared[own, first + j]
                for i in T.unroll(count):
                    wins, slot = T.meta_var((other > orders[i], layout.slot(member, i)))
                    tied = T.meta_var(T.And(other == orders[i], first + j < slot))
                    places[i] += T.cast(wins if unique else T.Or(wins, tied), "int32")

    @T.inline
    def exponentiate(values: Buffer, largest: Buffer, total: Buffer, counts: Counts) -> None:
        total[0] = T.float32(0)
        for i in T.unroll(count):
            values[i] = arithmetic.exp(values[i] - largest[0])
            total[0] += T.Select(counts(i), values[i], T.float32(0))

    @T.prim_func
    def main() -> None:
        given = T.meta_var(operand_parameters(op, workload, sizes))
        logits, weights, ids = T.meta_var([given[name] for name in ("logits", "weights", "ids")])
        T.device_entry()
        block = T.cta_id([T.truncdiv(tokens - 1, block_tokens) + 1])
        thread = T.thread_id([config.threads])
        pool = T.SMEMPool()
        reducer = BlockReduce(pool, token_threads, config.threads, 1, reductions, "float32")
        width = T.meta_var(config.span * (config.selection == "counting") + 4)
        shared = pool.alloc((block_tokens, width), "int32", align=16)
        of_groups = T.meta_var((block_tokens, token_threads // config.group_threads(spec.groups)))
        scores = T.meta_var(pool.alloc(of_groups, "int32", align=16) if spec.groups > 1 else None)
        pool.commit()
        token: T.int32 = block * block_tokens + thread // token_threads
        member: T.int32 = thread % token_threads
        if config.early_start:
            pdl.wait()

        bits, values = T.alloc_local((count,), "uint32"), T.alloc_local((count,), "float32")
        orders, places = T.alloc_local((count,), "int32"), T.alloc_local((count,), "int32")
        largest, total = T.alloc_local((1,), "float32"), T.alloc_local((1,), "float32")
        biases = T.meta_var(T.alloc_local((count,), "float32") if spec.bias else None)
        exists, is_chosen = T.meta_var((partial(layout.exists, member), lambda i: places[i] < k))
        for i in T.unroll(count):  # for padding, load some expert's again
            expert = T.meta_var(T.min(layout.expert(member, i), experts - 1))
            source = T.meta_var(address(logits, T.min(token, tokens - 1), expert))
            T.ptx[f"ld.global.b{DTYPES[dtype].bits}"](bits[i], source)
            if spec.bias:
                T.ptx["ld.global.f32"](biases[i], given["bias"].ptr_to([expert]))
        if config.early_start:
            pdl.launch_dependents()
        largest[0] = T.min_value("float32")
        for i in T.unroll(count):
            logit: T.float32 = arithmetic.to_float(bits[i], dtype)
            key: T.int32 = key_of(logit)
            values[i] = logit_of(key)
            largest[0] = T.max(largest[0], values[i])
            orders[i] = T.Select(exists(i), order_of(key, layout.slot(member, i)), ABSENT)
            places[i] = k
        if is_softmax:
            reducer.reduce(largest, 0, T.max, thread)
        else:
            for i in T.unroll(count):
                values[i] = _sigmoid(values[i])
        if spec.bias:
            if is_softmax:
                exponentiate(values, largest, total, exists)
                reducer.reduce(total, 2, operator.add, thread)
                total[0] = T.float32(1) / total[0]
            for i in T.unroll(count):
                if is_softmax:
                    values[i] *= total[0]
                biased: T.float32 = values[i] + biases[i]
                orders[i] = T.Select(exists(i), key_of(biased), ABSENT)
        if spec.groups > 1:
            keep_top_groups(orders, scores, thread, config, spec)
        if config.selection == "rounds":
            by_rounds(orders, places, member)
        else:
            by_counting(orders, places, shared, thread)

        if is_late:
            exponentiate(values, largest, total, is_chosen if spec.renormalize else exists)
        else:
            total[0] = T.float32(0 if spec.renormalize else 1)
            if spec.renormalize:
                for i in T.unroll(count):
                    total[0] += T.Select(is_chosen(i), values[i], T.float32(0))
        if is_late or spec.renormalize:
            reducer.reduce(total, 1, operator.add, thread)
            total[0] = T.float32(1) / (total[0] if is_late else total[0] + T.float32(LEAST_TOTAL))
        for i in T.unroll(count):
            if places[i] < k and token < tokens:
                weight = T.meta_var(scaled(values[i] * total[0]))
                T.ptx["st.global.f32"](address(weights, token, places[i]), weight)
                T.ptx["st.global.b32"](address(ids, token, places[i]), layout.expert(member, i))

    return entry(main, workload, config.early_start)
