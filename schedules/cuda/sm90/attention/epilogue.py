"""Attention's epilogue: store the normalised output, or split-KV parts and their combination."""

import operator

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx import arithmetic, pdl, shuffles, vectors
from tuner.schedules.cuda.ptx.memory import address, row_address
from tuner.schedules.cuda.ptx.shuffles import warp_reduce
from tuner.schedules.cuda.sm90.attention.paging import PagedProblem
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task
from tuner.schedules.cuda.sm90.attention.softmax import Softmax, rate_of, sink_weight

_THREADS, _PAGED_THREADS = 128, 512  # in a block of each combine kernel
_PARTS = 4  # the most splits that one thread combines


def _inverse(total: Expr) -> Expr:
    """A row that has seen no key is zero."""
    return T.Select(total == 0, T.float32(0), T.float32(1) / total)


@T.inline
def _write_row(softmax: Softmax, acc: Buffer, half: Expr, row: Expr, inside: Expr) -> None:
    """Neighbouring lanes swap a pair, so that each store fills whole sectors of 32 bytes."""
    io = T.meta_var(softmax.io)
    inverse: T.float32 = _inverse(softmax.totals[half])
    odd = T.meta_var(softmax.thread % 2 == 1)
    column: T.int32 = softmax.thread % 2 * 8 + softmax.thread % 4 // 2 * 4
    start: T.int64 = row + 2 * T.cast(column, "int64")
    pairs, other = T.alloc_local((2,), "uint32"), T.alloc_local((1,), "uint32")
    for at in T.unroll(-(-io.heads.v_dim // 16)):
        for i in T.unroll(2):
            values = T.meta_var([acc[0, 8 * at + 4 * i + 2 * half + j] * inverse for j in range(2)])
            arithmetic.round_pair(pairs[i], *[T.reinterpret("uint32", v) for v in values], io.dtype)
        spare = T.meta_var(T.Select(odd, pairs[0], pairs[1]))
        shuffles.butterfly(other[0], spare, 1)
        T.ptx["st.global.v2.b32"](
            T.reinterpret("handle", start + T.cast(32 * at, "int64")),
            T.Select(odd, other[0], pairs[0]), T.Select(odd, pairs[1], other[0]),
            pred=T.And(inside, T.Or(16 * at + 16 <= io.heads.v_dim, column < 8)),
        )  # fmt: skip


@T.inline
def _write_part(task: Task, softmax: Softmax, acc: Buffer, half: Expr, place: list[Expr]) -> None:
    io, (rows, states) = T.meta_var((softmax.io, softmax.io.parts()))
    part: T.int32 = task.part(softmax.row(half), place)
    for at in T.unroll(io.heads.v_dim // 8):
        to = T.meta_var(address(rows, part, 8 * at + softmax.thread % 4 * 2))
        T.ptx["st.global.v2.f32"](to, acc[0, 4 * at + 2 * half], acc[0, 4 * at + 2 * half + 1])
    if softmax.thread % 4 == 0:
        state = T.meta_var((softmax.largest[half], softmax.totals[half]))
        T.ptx["st.global.v2.f32"](address(states, part, 0), *state)


@T.inline
def write(io: Problem, task: Task, softmax: Softmax, acc: Buffer) -> None:
    warp_reduce(softmax.totals, 4, operator.add)
    for half in T.unroll(2):
        member: T.int32 = softmax.row(half) // io.heads.packed
        head = T.meta_var(task.head + softmax.row(half) % io.heads.packed)
        place = T.meta_var(task.row(head, member))
        inside = T.meta_var(T.And(member < io.tile_queries, task.query + member < task.queries))
        if task.is_part != 0 if io.config.splits > 1 else False:
            if inside:
                _write_part(task, softmax, acc, half, place)
        else:
            if io.variant.sinks is not None:
                softmax.totals[half] += sink_weight(io, head, softmax.largest[half], softmax.scale)
            _write_row(softmax, acc, half, row_address(io.out, *place), inside)


@T.inline
def _normalise(io: Problem, words: Buffer, acc: Buffer, head: Expr, state: list[Expr]) -> None:
    """Round eight sums, over the total that follows them. `state` is the maximum and the scale."""
    if io.variant.sinks is not None:
        acc[8] += sink_weight(io, head, *state)
    acc[8] = _inverse(acc[8])
    for j in T.unroll(8):
        acc[j] *= acc[8]
    vectors.pack(words, 0, acc, io.dtype)


@T.inline
def combine(io: Problem, scale: Expr) -> None:
    """The split-KV combine kernel. A few lanes sum eight columns of a row, in a fixed order."""
    splits, groups8 = T.meta_var((io.config.splits, io.heads.v_dim // 8))
    row_lanes = T.meta_var(1 << (-(-splits // _PARTS) - 1).bit_length())
    count, rows = T.meta_var((-(-splits // row_lanes), io.batch * io.head_count * io.queries))
    with T.attr({"tirx.device_entry": True}):
        block = T.cta_id([T.truncdiv(rows * groups8 * row_lanes - 1, _THREADS) + 1])
        thread = T.thread_id([_THREADS])
        index: T.int32 = (block * _THREADS + thread) // row_lanes
        row: T.int32 = T.min(index // groups8, rows - 1)
        words = T.alloc_local((2 * count, 4), "uint32")
        states = T.alloc_local((count, 2), "float32")
        largest, acc = T.alloc_local((1,), "float32"), T.alloc_local((9,), "float32")
        pdl.wait_and_launch_dependents(io.config.early_start)
        largest[0] = T.min_value("float32")
        for i in T.unroll(count):
            split = T.meta_var(i * row_lanes + thread % row_lanes)
            part = T.meta_var(row * splits + T.min(split, splits - 1))
            T.ptx["ld.global.v2.f32"](states[i, 0], states[i, 1], address(io.parts()[1], part, 0))
            for j in T.unroll(2):
                source = T.meta_var(address(io.parts()[0], part, index % groups8 * 8 + 4 * j))
                vectors.load(words, 2 * i + j, source, split < splits)
        for i in T.unroll(count):
            largest[0] = T.max(largest[0], states[i, 0])
        warp_reduce(largest, row_lanes, T.max)
        for j in T.unroll(9):  # the last is the total
            acc[j] = T.float32(0)
        for i in T.unroll(count):
            factor: T.float32 = arithmetic.exp2((states[i, 0] - largest[0]) * rate_of(io, scale))
            is_split = T.meta_var(i * row_lanes + thread % row_lanes < splits)
            acc[8] += T.Select(is_split, factor * states[i, 1], 0.0)
            for j in T.unroll(8):
                acc[j] += factor * vectors.value(words, 2 * i + j // 4, j % 4, "fp32")
        warp_reduce(acc, row_lanes, operator.add)
        own = T.meta_var(T.truncmod(T.truncdiv(row, io.queries), io.head_count))
        _normalise(io, words, acc, own, [largest[0], scale])
        if thread % row_lanes == 0 and index // groups8 < rows:
            head: T.int32 = T.truncdiv(row, io.queries)
            batch: T.int32 = T.truncdiv(head, io.head_count)
            place = T.meta_var((batch, head - batch * io.head_count, row - head * io.queries))
            start = T.meta_var(row_address(io.out, *place))
            to = T.meta_var(T.reinterpret("handle", start + T.cast(index % groups8 * 16, "int64")))
            vectors.store(to, words, 0)


@T.inline
def _merge(largest: Buffer, acc: Buffer, other: Expr, rate: Expr) -> None:
    """Bring some sums to a maximum that is at least `other`."""
    factor: T.float32 = arithmetic.exp2((largest[0] - T.max(largest[0], other)) * rate)
    largest[0] = T.max(largest[0], other)
    for j in T.unroll(9):
        acc[j] *= factor


@T.inline
def combine_paged(io: PagedProblem, scale: Expr) -> None:
    """A block for each part finishes a share of that part's tile, in a fixed order."""
    lanes, groups8, rate = T.meta_var((io.config.splits, io.heads.v_dim // 8, rate_of(io, scale)))
    with T.attr({"tirx.device_entry": True}):
        split = T.cta_id([2 * io.blocks])
        thread = T.thread_id([_PAGED_THREADS])
        block, each = T.meta_var((split // 2, _PAGED_THREADS // lanes))
        task = io.new_task()
        words, state = T.alloc_local((2, 4), "uint32"), T.alloc_local((2,), "float32")
        largest, acc = T.alloc_local((1,), "float32"), T.alloc_local((9,), "float32")
        pdl.wait_and_launch_dependents(io.config.early_start)
        rounds: T.int32 = io.rounds(block)
        rows: T.int32 = 0
        first: T.int32 = 0
        if rounds > 0:
            task.seek(block, split % 2 * (rounds - 1))
            if task.split == split and task.parts > 1:
                rows = task.rows
                first = task.rank * each
        while first < rows * groups8:
            index: T.int32 = first + thread // lanes
            first += task.parts * each
            row: T.int32 = T.min(index // groups8, rows - 1)
            largest[0] = T.min_value("float32")
            for j in T.unroll(9):  # the last is the total
                acc[j] = T.float32(0)
            for later in T.serial(thread % lanes, task.parts, step=lanes, unroll=False):
                own = T.meta_var(2 * (block - task.rank + later) + T.cast(later == 0, "int32"))
                part: T.int32 = own * io.config.rows + row
                T.ptx["ld.global.v2.f32"](state[0], state[1], address(io.parts()[1], part, 0))
                for j in T.unroll(2):
                    source = T.meta_var(address(io.parts()[0], part, index % groups8 * 8 + 4 * j))
                    vectors.load(words, j, source, T.bool(True))
                _merge(largest, acc, state[0], rate)
                factor: T.float32 = arithmetic.exp2((state[0] - largest[0]) * rate)
                acc[8] += factor * state[1]
                for j in T.unroll(8):
                    acc[j] += factor * vectors.value(words, j // 4, j % 4, "fp32")
            most = T.alloc_local((1,), "float32")
            most[0] = largest[0]
            warp_reduce(most, lanes, T.max)
            _merge(largest, acc, most[0], rate)
            warp_reduce(acc, lanes, operator.add)
            head: T.int32 = task.head + row % io.heads.packed
            _normalise(io, words, acc, head, [largest[0], scale])
            if thread % lanes == 0 and index // groups8 < rows:
                start = T.meta_var(row_address(io.out, *task.row(head, row // io.heads.packed)))
                to = T.meta_var(start + T.cast(index % groups8 * 16, "int64"))
                vectors.store(T.reinterpret("handle", to), words, 0)
