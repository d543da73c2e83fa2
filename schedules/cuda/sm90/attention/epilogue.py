"""Attention's epilogue: store the normalised output, or split-KV parts and their combination."""

import operator

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx import arithmetic, pdl, shuffles, vectors
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.ptx.shuffles import warp_reduce
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task
from tuner.schedules.cuda.sm90.attention.softmax import Softmax, rate_of

_THREADS = 128  # in a block of the combine kernel
_PARTS = 4  # the most splits that one thread combines


def _parts(io: Problem) -> tuple[View, View]:
    """View the scratch: each row's and split's accumulators, and then its maximum and total."""
    count, dim = io.batch * io.head_count * io.queries * io.config.splits, io.heads.dim
    return View.of_words(io.scratch, 0, dim), View.of_words(io.scratch, count * dim, 2)


def _row_address(io: Problem, *place: Expr) -> Expr:
    """The address, as an int64, of the output row of a sequence, a head and a query."""
    steps = zip(place, io.out.strides, strict=False)
    offset = sum(T.cast(index, "int64") * stride for index, stride in steps)
    return T.reinterpret("int64", io.out.data) + 2 * offset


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
    for at in T.unroll(-(-io.heads.dim // 16)):
        for i in T.unroll(2):
            values = T.meta_var([acc[0, 8 * at + 4 * i + 2 * half + j] * inverse for j in range(2)])
            arithmetic.round_pair(pairs[i], *[T.reinterpret("uint32", v) for v in values], io.dtype)
        spare = T.meta_var(T.Select(odd, pairs[0], pairs[1]))
        shuffles.butterfly(other[0], spare, 1)
        T.ptx["st.global.v2.b32"](
            T.reinterpret("handle", start + T.cast(32 * at, "int64")),
            T.Select(odd, other[0], pairs[0]), T.Select(odd, pairs[1], other[0]),
            pred=T.And(inside, T.Or(16 * at + 16 <= io.heads.dim, column < 8)),
        )  # fmt: skip


@T.inline
def _write_part(task: Task, softmax: Softmax, acc: Buffer, half: Expr, place: list[Expr]) -> None:
    io, (rows, states) = T.meta_var((softmax.io, _parts(softmax.io)))
    row: T.int32 = (place[0] * io.head_count + place[1]) * io.queries + place[2]
    part: T.int32 = row * io.config.splits + task.split
    for at in T.unroll(io.heads.dim // 8):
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
        place = T.meta_var([task.batch, head, task.query + member])
        inside = T.meta_var(T.And(member < io.tile_queries, task.query + member < io.queries))
        if io.config.splits > 1:
            if inside:
                _write_part(task, softmax, acc, half, place)
        else:
            _write_row(softmax, acc, half, _row_address(io, *place), inside)


@T.inline
def combine(io: Problem, scale: Expr) -> None:
    """The split-KV combine kernel. A few lanes sum eight columns of a row, in a fixed order."""
    splits, groups8 = T.meta_var((io.config.splits, io.heads.dim // 8))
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
            T.ptx["ld.global.v2.f32"](states[i, 0], states[i, 1], address(_parts(io)[1], part, 0))
            for j in T.unroll(2):
                source = T.meta_var(address(_parts(io)[0], part, index % groups8 * 8 + 4 * j))
                vectors.load(words, 2 * i + j, source, split < splits)
        for i in T.unroll(count):
            largest[0] = T.max(largest[0], states[i, 0])
        warp_reduce(largest, row_lanes, T.max)
        for j in T.unroll(9):  # the last is the total
            acc[j] = T.float32(0)
        for i in T.unroll(count):
            factor: T.float32 = arithmetic.exp2((states[i, 0] - largest[0]) * rate_of(scale))
            is_split = T.meta_var(i * row_lanes + thread % row_lanes < splits)
            acc[8] += T.Select(is_split, factor * states[i, 1], 0.0)
            for j in T.unroll(8):
                acc[j] += factor * vectors.value(words, 2 * i + j // 4, j % 4, "fp32")
        warp_reduce(acc, row_lanes, operator.add)
        acc[8] = _inverse(acc[8])
        for j in T.unroll(8):
            acc[j] *= acc[8]
        vectors.pack(words, 0, acc, io.dtype)
        if thread % row_lanes == 0 and index // groups8 < rows:
            head: T.int32 = T.truncdiv(row, io.queries)
            batch: T.int32 = T.truncdiv(head, io.head_count)
            place = T.meta_var((batch, head - batch * io.head_count, row - head * io.queries))
            start = T.meta_var(_row_address(io, *place))
            to = T.meta_var(T.reinterpret("handle", start + T.cast(index % groups8 * 16, "int64")))
            vectors.store(to, words, 0)
