"""Rows of k and v in vectors of 16 bytes, which an fp8 cache stores in fewer."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.append_kv.declaration import Move
from tuner.schedules.cuda.ptx import vectors


def _address(tensor: Buffer, row: Sequence[Expr], column: Expr = 0) -> Expr:
    offset = sum(index * stride for index, stride in zip(row, tensor.strides, strict=False))
    return T.reinterpret("int64", tensor.data) + (offset + column) * (tensor.dtype.bits // 8)


class Vectors:
    """This thread is number `lane` of the `threads` that share a row."""

    def __init__(self, dtype: str, lane: Expr, threads: int) -> None:
        self._dtype, self._lane, self._threads = dtype, lane, threads
        self._size = vectors.lanes(dtype)

    def takes(self, move: Move) -> bool:
        return not move.is_turned and move.width % self._size == 0

    def are_aligned(self, moves: Sequence[Move]) -> Expr:
        read = [_address(move.source, move.row) & 15 for move in moves]
        written = [_address(move.into, move.place) & 4 * self._words(move) - 1 for move in moves]
        return T.EQ(reduce(or_, read + written), T.int64(0))

    def store(self, moves: Sequence[Move]) -> None:
        """Every load starts before the first store."""
        pieces = [
            (move, first + self._lane * self._size)
            for move in moves
            for first in range(0, move.width, self._threads * self._size)
        ]
        words = T.alloc_local((len(pieces), 4), "uint32")
        for at, (move, column) in enumerate(pieces):
            source = T.reinterpret("handle", _address(move.source, move.row, column))
            vectors.load(words, at, source, column < move.width)
        for at, (move, column) in enumerate(pieces):
            to = T.reinterpret("handle", _address(move.into, move.place, column))
            stored = self._encoded(move, words, at)
            kind = f"v{len(stored)}.b32" if len(stored) > 1 else "b32"
            with T.If(column < move.width), T.Then():
                T.evaluate(T.ptx[f"st.global.{kind}"](to, *stored))

    def _words(self, move: Move) -> int:
        """Count the words that a vector fills in the cache."""
        return int(self._size * move.into.dtype.bits // 32)

    def _encoded(self, move: Move, words: Buffer, at: int) -> list[Expr]:
        if self._words(move) == 4:
            return [words[at, i] for i in range(4)]
        values = (vectors.value(words, at, lane, self._dtype) for lane in range(self._size))
        codes = [T.cast(move.encoded(own), "uint32") << i % 4 * 8 for i, own in enumerate(values)]
        return [reduce(or_, codes[first : first + 4]) for first in range(0, self._size, 4)]
