"""An operand's place in each stage, and a block's copies to it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import cp_async
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction, opaque
from tuner.schedules.cuda.sm80.panels import CHUNK, CHUNKS, Panels, at_byte, swizzled

Copy = Callable[[], None]


class Staged(Protocol):
    end: int  # its last byte in a stage, plus one

    def copies(self, stage: Expr, step: Expr, is_wanted: Expr) -> list[Copy]: ...


def copy_chunk(to: Expr, source: Expr, is_inside: Expr, is_own: Expr | None) -> None:
    """`is_own` is given where there are fewer chunks left than threads."""
    cp_async.copy(to, T.reinterpret("handle", source), is_inside, only_if=is_own)


def _copy_after(to: Expr, first: Expr, chunks: Expr, is_inside: Expr, is_own: Expr | None) -> None:
    """The address is made in PTX, or the compiler would keep each row's in two registers."""
    source = instruction("mad.wide.s32", chunks, T.int32(CHUNK), first, dtype="int64")
    copy_chunk(to, source, is_inside, is_own)


class Rows:
    """Some rows of a matrix. To save registers, most are known by their distance from another."""

    def __init__(
        self, panels: Panels, threads: int, thread: Expr, start_of: Callable[[Expr], Expr],
        row_bytes: Expr, together: int,
    ) -> None:  # fmt: skip
        """`start_of` gives the address of a row of the tile, which must exist.

        Of each `together` rows, those that a thread copies are in one tensor, within `REACH`.
        """
        self.panels, self.end, self._row_bytes = panels, panels.end, row_bytes
        self._apart, self._row, self._chunk = threads // CHUNKS, thread // CHUNKS, thread % CHUNKS
        self._own = opaque(swizzled(self._row, self._chunk))
        self._starts: list[tuple[Expr, Expr]] = []  # an address, and a number of chunks after it
        for top in range(0, panels.rows, self._apart):
            (start,) = in_registers([T.reinterpret("int64", start_of(self._row + top))], "int64")
            first = self._starts[-1][0] if top % together else start
            chunks = T.cast(T.truncdiv(start - first, CHUNK), "int32")
            self._starts.append((first, opaque(chunks) if top % together else T.int32(0)))

    def copies(self, stage: Expr, step: Expr, is_wanted: Expr) -> list[Copy]:
        """A thread's copies of one k-tile. Beyond K it has zeros."""
        found: list[Copy] = []
        panels = self.panels
        is_own = self._row < panels.rows if panels.rows < self._apart else None
        for panel in range(panels.count):
            byte = (step * panels.count + panel) * ROW_BYTES + self._chunk * CHUNK
            is_inside = byte < T.Select(is_wanted, self._row_bytes, 0)
            (offset,) = in_registers([T.Select(is_inside, byte, 0)], "int32")
            for at, (first, chunks) in enumerate(self._starts):
                to = panels.place(stage, panel, at * self._apart, self._own)
                source = first + T.cast(offset, "int64"), chunks
                found.append(partial(_copy_after, to, *source, is_inside, is_own))
        return found


class Blocks:
    """The blocks of a packed w, each of 64 rows, copied as they are."""

    def __init__(
        self, first_byte: int, starts: Sequence[Expr], nbytes: int, threads: int, thread: Expr
    ) -> None:
        """`starts` are the addresses of the tile's blocks in the first k-tile."""
        self._first, self._nbytes, self._threads, self._thread = first_byte, nbytes, threads, thread
        self.end = first_byte + len(starts) * nbytes
        own = T.cast(thread * CHUNK, "int64")
        self._starts = in_registers([T.reinterpret("int64", at) + own for at in starts], "int64")

    def copies(self, stage: Expr, step: Expr, is_wanted: Expr) -> list[Copy]:
        found: list[Copy] = []
        offset = T.cast(T.Select(is_wanted, step, 0), "int64") * self._nbytes
        for block, start in enumerate(self._starts):
            for byte in range(0, self._nbytes, self._threads * CHUNK):
                left = (self._nbytes - byte) // CHUNK
                is_own = self._thread < left if left < self._threads else None
                to = self.place(stage, block, byte + self._thread * CHUNK)
                found.append(partial(copy_chunk, to, start + offset + byte, is_wanted, is_own))
        return found

    def place(self, stage: Expr, block: Expr, byte: Expr) -> Expr:
        return at_byte(stage, self._first + block * self._nbytes + byte)
