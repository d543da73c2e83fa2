"""The launches around the experts' products: sorting the slots, and moving their rows.

A slot is one of a token's k choices. Its place among its expert's rows may differ from call to
call, but no value depends on that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.moe.declaration import is_expert
from tuner.schedules.cuda.ptx import pdl, vectors
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.sm90.experts.config import MOST_GROUPS
from tuner.schedules.generic.lowering.machine import only_if

_THREADS, _LANES = 256, 8


def load_word(matrix: Buffer | View, row: Expr, column: Expr, dtype: str = "int32") -> Expr:
    """By PTX, since the compiler may move a plain load above the wait for the previous kernel."""
    return instruction("ld.global.b32", address(matrix, row, column), dtype=dtype)


def _store_word(vector: View, at: Expr, value: Expr) -> None:
    T.evaluate(T.ptx["st.global.b32"](address(vector, at, 0), value))


def sort(ids: Buffer, places: View, ends: View, early_start: bool) -> None:
    """One block finds each expert's end, and each slot's place, which is -1 if it has no expert."""
    slots, experts = ids.shape[0] * ids.shape[1], ends.shape[0]
    with T.attr({"tirx.device_entry": True}):
        T.cta_id([1])
        thread = T.thread_id([MOST_GROUPS])
        pool = T.SMEMPool()
        counts, free = (pool.alloc((MOST_GROUPS,), "int32", align=16) for _ in range(2))
        pool.commit()

        def each_slot() -> Iterator[tuple[Expr, Expr]]:
            with T.serial(T.ceildiv(slots - thread, MOST_GROUPS)) as at:
                slot = at * MOST_GROUPS + thread
                yield slot, load_word(ids, 0, slot)

        def take(counters: Buffer, expert: Expr) -> Expr:
            return instruction("atom.shared.add.s32", counters.ptr_to([expert]), 1, dtype="int32")

        T.buffer_store(counts, 0, [thread])
        pdl.wait_and_launch_dependents(early_start)
        T.evaluate(T.cuda.cta_sync())
        for _, expert in each_slot():
            with only_if(is_expert(expert, experts)):
                take(counts, expert)
        T.evaluate(T.cuda.cta_sync())
        with only_if(thread < experts):
            (start,) = in_registers([0], "int32")
            with T.serial(thread) as earlier:
                T.buffer_store(start.source, start + counts[earlier], [0])
            T.buffer_store(free, start, [thread])
            _store_word(ends, thread, start + counts[thread])
        T.evaluate(T.cuda.cta_sync())
        for slot, expert in each_slot():
            (place,) = in_registers([-1], "int32")
            with only_if(is_expert(expert, experts)):
                T.buffer_store(place.source, take(free, expert), [0])
            _store_word(places, slot, place)


@contextmanager
def _each_vector(matrix: Buffer, early_start: bool) -> Iterator[list[Expr]]:
    """Launch a thread for each 16 bytes of a matrix, and yield their row and first column."""
    rows, per_row = matrix.shape[0], T.truncdiv(matrix.shape[1], _LANES)
    with T.attr({"tirx.device_entry": True}):
        block = T.cta_id([T.ceildiv(rows * per_row, _THREADS)])
        index = block * _THREADS + T.thread_id([_THREADS])
        pdl.wait_and_launch_dependents(early_start)
        with only_if(index < rows * per_row):
            place = T.truncdiv(index, per_row), T.truncmod(index, per_row) * _LANES
            yield in_registers(place, "int32")


def spread(x: Buffer, k: Expr, places: View, rows: View, early_start: bool) -> None:
    """Copy each token to the places of its k slots."""
    with _each_vector(x, early_start) as (token, column):
        words = T.alloc_local((1, 4), "uint32")
        vectors.load(words, 0, address(x, token, column), True)
        with T.serial(k) as slot:
            place = load_word(places, token * k + slot, 0)
            with only_if(place >= 0):
                vectors.store(address(rows, place, column), words, 0)


def combine(
    rows: View, places: View, weights: Buffer, y: Buffer, dtype: str, early_start: bool
) -> None:
    """Add up each token's weighted rows, in the order of its slots."""
    k = weights.shape[1]
    with _each_vector(y, early_start) as (token, column):
        words, totals = T.alloc_local((1, 4), "uint32"), T.alloc_local((_LANES,), "float32")
        with T.unroll(_LANES) as lane:
            T.buffer_store(totals, T.float32(0), [lane])
        with T.serial(k) as slot:
            place = load_word(places, token * k + slot, 0)
            weight = T.Select(place >= 0, load_word(weights, token, slot, "float32"), T.float32(0))
            vectors.load(words, 0, address(rows, place, column), place >= 0)
            with T.unroll(_LANES) as lane:
                term = weight * vectors.value(words, 0, lane, dtype)
                T.buffer_store(totals, totals[lane] + term, [lane])
        vectors.pack(words, 0, totals, dtype)
        vectors.store(address(y, token, column), words, 0)
