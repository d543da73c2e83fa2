"""The launches around the experts' products: sorting the slots, and moving their rows.

A slot is one of a token's k choices. Its place among its expert's rows may differ from call to
call, but no value depends on that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import add

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.moe.declaration import is_expert
from tuner.schedules.cuda.ptx import pdl, shuffles, vectors
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.sm90.experts.config import MOST_GROUPS
from tuner.schedules.generic.lowering.machine import only_if

THREADS, LANES = 256, 8
_MOST_SORTERS = 64  # blocks
_BATCH = 8  # loads that a thread starts before it waits for the first


def load_word(matrix: Buffer | View, row: Expr, column: Expr, dtype: str = "int32") -> Expr:
    """By PTX, since the compiler may move a plain load above the wait for the previous kernel."""
    return instruction("ld.global.b32", address(matrix, row, column), dtype=dtype)


def _load_batch(words: Buffer | View, first: Expr, step: int, end: Expr) -> list[Expr]:
    """Some words of a tensor, by their flat indices. Those from `end` on are -1."""
    at = [first + own * step for own in range(_BATCH)]
    loaded = [load_word(words, 0, T.min(own, end - 1)) for own in at]
    return in_registers(
        [T.Select(i < end, own, -1) for i, own in zip(at, loaded, strict=True)], "int32"
    )


def _store_word(vector: View, at: Expr, value: Expr) -> None:
    T.evaluate(T.ptx["st.global.b32"](address(vector, at, 0), value))


def sort(ids: Buffer, places: View, tokens: View | None, ends: View, early_start: bool) -> None:
    """Find each expert's end, each place's token, and each slot's place: -1 if it has no expert.

    Every block counts all the slots, so that none waits for another, and then places its own.
    """
    slots, experts = ids.shape[0] * ids.shape[1], ends.shape[0]
    share = T.ceildiv(slots, MOST_GROUPS * _MOST_SORTERS) * MOST_GROUPS
    with T.attr({"tirx.device_entry": True}):
        block = T.cta_id([T.ceildiv(slots, share)])
        thread = T.thread_id([MOST_GROUPS])
        pool = T.SMEMPool()
        counts, totals = (pool.alloc((size,), "int32", align=16) for size in (2 * MOST_GROUPS, 32))
        pool.commit()

        def take(expert: Expr) -> Expr:
            return instruction("atom.shared.add.s32", counts.ptr_to([expert]), 1, dtype="int32")

        start, later = block * share, MOST_GROUPS + thread  # `later` counts from `start` on
        for at in (thread, later):
            T.buffer_store(counts, 0, [at])
        pdl.wait_and_launch_dependents(early_start)
        T.evaluate(T.cuda.cta_sync())
        with T.serial(thread, slots, step=_BATCH * MOST_GROUPS) as first:
            for at, expert in enumerate(_load_batch(ids, first, MOST_GROUPS, slots)):
                with only_if(is_expert(expert, experts)):
                    take(expert + T.Select(first + at * MOST_GROUPS < start, 0, MOST_GROUPS))
        T.evaluate(T.cuda.cta_sync())
        end = _running_total(counts[thread] + counts[later], totals, thread)
        T.buffer_store(counts, end - counts[later], [thread])
        with only_if(T.And(block == 0, thread < experts)):
            _store_word(ends, thread, end)
        T.evaluate(T.cuda.cta_sync())
        with T.serial(start + thread, T.min(start + share, slots), step=MOST_GROUPS) as slot:
            expert, (place,) = load_word(ids, 0, slot), in_registers([-1], "int32")
            with only_if(is_expert(expert, experts)):
                T.buffer_store(place.source, take(expert), [0])
                if tokens:
                    _store_word(tokens, place, T.truncdiv(slot, ids.shape[1]))
            _store_word(places, slot, place)


def _running_total(own: Expr, totals: Buffer, thread: Expr) -> Expr:
    """The sum of a value over the block's threads up to this one. `totals` gets each warp's."""
    (total,), (other,), lane = in_registers([own], "int32"), in_registers([0], "int32"), thread % 32
    for distance in (1, 2, 4, 8, 16):
        shuffles.from_lane(other, total, T.max(lane - distance, 0))
        T.buffer_store(total.source, total + T.Select(lane >= distance, other, 0), [0])
    with only_if(lane == 31):
        T.buffer_store(totals, total, [thread // 32])
    T.evaluate(T.cuda.cta_sync())
    T.buffer_store(other.source, T.Select(lane < thread // 32, totals[lane], 0), [0])
    shuffles.warp_reduce(other.source, 32, add)
    return total + other


def each_place(places: View, k: Expr, token: Expr) -> Iterator[Expr]:
    """Yield a token's places. What is traced for one runs only if its slot has an expert."""
    with T.serial(token * k, (token + 1) * k, step=_BATCH) as first:
        for place in _load_batch(places, first, 1, (token + 1) * k):
            with only_if(place >= 0):
                yield place


@contextmanager
def _each_vector(matrix: Buffer, early_start: bool) -> Iterator[list[Expr]]:
    """Launch a thread for each 16 bytes of a matrix, and yield their row and first column."""
    rows, per_row = matrix.shape[0], T.truncdiv(matrix.shape[1], LANES)
    with T.attr({"tirx.device_entry": True}):
        block = T.cta_id([T.ceildiv(rows * per_row, THREADS)])
        index = block * THREADS + T.thread_id([THREADS])
        pdl.wait_and_launch_dependents(early_start)
        with only_if(index < rows * per_row):
            place = T.truncdiv(index, per_row), T.truncmod(index, per_row) * LANES
            yield in_registers(place, "int32")


def spread(x: Buffer, k: Expr, places: View, rows: View, early_start: bool) -> None:
    """Copy each token to the places of its k slots."""
    with _each_vector(x, early_start) as (token, column):
        words = T.alloc_local((1, 4), "uint32")
        vectors.load(words, 0, address(x, token, column), True)
        for place in each_place(places, k, token):
            vectors.store(address(rows, place, column), words, 0)


def combine(
    rows: View, places: View, weights: Buffer, y: Buffer, dtype: str, early_start: bool
) -> None:
    """Add up each token's weighted rows, in the order of its slots."""
    k = weights.shape[1]
    with _each_vector(y, early_start) as (token, column):
        words, totals = T.alloc_local((_BATCH, 4), "uint32"), T.alloc_local((LANES,), "float32")
        with T.unroll(LANES) as lane:
            T.buffer_store(totals, T.float32(0), [lane])
        with T.serial(token * k, (token + 1) * k, step=_BATCH) as first:
            factors = _load_batch(weights, first, 1, (token + 1) * k)
            batch = _load_batch(places, first, 1, (token + 1) * k)
            for at, place in enumerate(batch):
                vectors.load(words, at, address(rows, place, column), place >= 0)
            for at, place in enumerate(batch):
                weight = T.reinterpret("float32", T.Select(place >= 0, factors[at], 0))
                with T.unroll(LANES) as lane:
                    term = weight * vectors.value(words, at, lane, dtype)
                    T.buffer_store(totals, totals[lane] + term, [lane])
        vectors.pack(words, 0, totals, dtype)
        vectors.store(address(y, token, column), words, 0)
