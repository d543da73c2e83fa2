"""Lifting: x is expanded into overlapping 2:4 windows, each two neighbouring pairs of values."""

from collections.abc import Callable

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import pdl
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.sm90.gemm.mainloop import fp4
from tuner.schedules.cuda.sm90.gemm.operands import Operands

THREADS = 128
Address = Callable[[Expr], Expr]


@T.inline
def gather(
    words: Buffer, first: Expr, windows: Expr, pairs: Expr, bits: int, space: str, at: Address
) -> None:
    """Fill `words` with a lifted row's windows, from number `first` on.

    A group has `windows` of them. The row has `pairs` pairs of `bits` each, and `at` gives the
    address of one in the state `space`.
    """
    group: T.int32 = T.truncdiv(first, windows)
    place: T.int32 = first - group * windows
    pair = T.local_scalar("uint32")
    for word in T.unroll(words.shape[0]):
        words[word] = T.uint32(0)
    for i in T.unroll(words.shape[0] * 32 // bits):
        source: T.let = first + i // 2 + group + i % 2
        pair = T.uint32(0)
        T.ptx[f"ld.{space}.b{bits}"](pair, at(source), pred=source < pairs, preserve_dst=True)
        words[i * bits // 32] |= pair << T.cast(i * bits % 32, "uint32")
        if i % 2 == 1:
            group = group + T.cast(place == windows - 1, "int32")
            place = T.Select(place == windows - 1, 0, place + 1)


@T.inline
def lift(io: Operands, windows: Expr, early_start: bool) -> None:
    """A separate launch, in which each thread writes 16 bytes of scratch. fp4 becomes int8."""
    dtype, vectors = T.meta_var((DTYPES[io.spec.x_dtype], io.steps * (ROW_BYTES // 16)))
    per_row = T.meta_var(T.truncdiv(vectors - 1, THREADS) + 1)
    pair = T.meta_var(2 // dtype.per_element)  # in elements
    with T.attr({"tirx.device_entry": True}):
        block = T.cta_id([io.m * per_row])
        thread = T.thread_id([THREADS])
        row: T.int32 = T.truncdiv(block, per_row)
        vector: T.int32 = (block - row * per_row) * THREADS + thread
        pdl.wait_and_launch_dependents(early_start)
        words = T.alloc_local((4 // dtype.per_element,), "uint32")
        wide = T.alloc_local((4,), "uint32")
        if vector < vectors:
            gather(
                words, vector * (4 // dtype.itemsize), windows, io.stored_k // pair, 2 * dtype.bits,
                "global", lambda source: address(io.x, row, source * pair),
            )  # fmt: skip
            for i in T.unroll(4):
                if io.spec.x_dtype == "fp4":
                    fp4.four_to_int8(wide[i], words[i // 2] >> T.cast(i % 2 * 16, "uint32"))
                else:
                    wide[i] = words[i]
            to = T.meta_var(address(io.lifted, row, vector * (16 // dtype.itemsize)))
            T.ptx["st.global.v4.b32"](to, *[wide[i] for i in range(4)])
