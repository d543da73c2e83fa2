"""The main loop: copies run some stages ahead, and reads one turn ahead of the products.

A turn has one slice of a k-tile, and all or a part of the warp's tiles of x.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import cp_async, memory, mma
from tuner.schedules.cuda.ptx.arithmetic import in_registers, opaque
from tuner.schedules.cuda.sm80.gemm.config import ROW_PADDING
from tuner.schedules.cuda.sm80.gemm.ggml import GgmlWeights
from tuner.schedules.cuda.sm80.gemm.stages import Copy, Rows
from tuner.schedules.cuda.sm80.gemm.tile import Tile
from tuner.schedules.cuda.sm80.gemm.transposed import TransposedWeights
from tuner.schedules.cuda.sm80.gemm.weights import (
    DenseWeights,
    LowBitWeights,
    TwoFourWeights,
    Weights,
)
from tuner.schedules.cuda.sm80.panels import CHUNK, Panels, at_byte, swizzled
from tuner.schedules.cuda.sm90.gemm.base import traits_for
from tuner.schedules.generic.lowering.machine import only_if

F = TypeVar("F")

_BATCH = 4  # rows whose epilogue operands a thread loads at once


def _kind_of_w(tile: Tile) -> Callable[[Tile, int], Weights]:
    """Each is given w's first byte in a stage."""
    if tile.spec.expanded:
        return GgmlWeights if tile.spec.ggml else LowBitWeights
    if tile.spec.sparse:
        return TwoFourWeights
    return DenseWeights if tile.w_pitch is None else TransposedWeights


class Mainloop:
    """w is mma's first operand, as a sparse or an expanded one must be, so it sums w @ x.T."""

    def __init__(self, tile: Tile) -> None:
        self._tile, self._config, traits = tile, tile.config, traits_for(tile.spec)
        config, pool = tile.config, T.SMEMPool()
        self._acc_type = "uint32" if tile.spec.x_dtype == "int8" else "float32"
        stages = pool.alloc((config.shared_bytes(traits),), "uint8", align=128)
        pool.move_base_to(0)
        self._sums = pool.alloc((config.tile_m, config.tile_n + ROW_PADDING), self._acc_type)
        pool.commit()
        self._shared = memory.shared_address(stages.ptr_to([0]))
        panels = Panels(0, config.tile_m, traits.loaded_bytes // ROW_BYTES)
        self._x = Rows(
            panels, config.threads, tile.thread, tile.x_start, tile.row_bytes, config.tile_m
        )
        self._w = _kind_of_w(tile)(tile, self._x.end)
        self._chunks = traits.loaded_bytes // CHUNK // self._w.slices  # of x, in a slice
        self._x_parts = config.x_parts(traits)
        self._x_tiles = config.x_tiles // self._x_parts  # in a turn
        self._xs = T.alloc_local((2, self._x_tiles * self._chunks), "uint32")
        matrix = tile.lane // 8 % min(self._x_tiles * self._chunks, 4)
        row = tile.x_top + matrix // self._chunks * 8 + tile.lane % 8
        self._own_x = opaque(swizzled(row, matrix % self._chunks))
        self._acc = self._accumulators()
        self._partial = self._accumulators() if traits.promotes else self._acc

    def run(self, first: Expr, end: Expr) -> None:
        """Sum some k-tiles. Afterwards no copy is in flight, and no warp reads a stage."""
        stages, turns = self._config.stages, self._w.slices * self._x_parts
        with T.unroll(self._acc.shape[0]) as at:
            T.buffer_store(self._acc, T.cast(0, self._acc_type), [at])
        with T.serial(stages - 1, unroll=False) as ahead:
            for copy in self._copies(ahead, first + ahead, end):
                copy()
            cp_async.commit()
        read, written = in_registers([0, stages - 1], "int32")
        cp_async.wait(stages - 2)
        self._read(read, 0)
        with T.serial(first, end, unroll=False) as step:
            copies = self._copies(written, step + stages - 1, end)
            scales = self._block_scales(step) if self._tile.spec.blocked else None
            for turn in range(turns):
                if turn == turns - 1:  # after this wait, no warp reads the stage that it leaves
                    cp_async.commit()
                    cp_async.wait(stages - 2)
                    T.buffer_store(written.source, read, [1])
                    T.buffer_store(read.source, T.Select(read == stages - 1, 0, read + 1), [0])
                self._read(read, (turn + 1) % turns)
                for copy in copies[turn :: turns - 1] if turn < turns - 1 else ():
                    copy()
                self._multiply(turn)
            if self._partial is not self._acc:
                self._promote(scales)
        cp_async.wait(0)

    def publish(self, is_gated: bool) -> None:
        """Turn the sums into rows of y in shared memory. Gated blocks' rows then take turns."""
        tile, per_tile = self._tile, 4 * self._config.x_tiles
        with T.unroll(self._acc.shape[0]) as at:
            i, j = mma.position(at % per_tile, tile.lane)
            own = tile.w_top + at // per_tile * 16 + i
            if is_gated:
                pair = 2 * BLOCK_ROWS
                own = own // pair * pair + own % BLOCK_ROWS * 2 + own // BLOCK_ROWS % 2
            T.buffer_store(self._sums, self._acc[at], [tile.x_top + j, own])
        T.evaluate(T.cuda.cta_sync())

    @property
    def own_column(self) -> Expr:
        """The first of the four published columns that a thread finishes."""
        return self._tile.thread % (self._config.tile_n // 4) * 4

    def own_rows(
        self, count: Expr, fetch: Callable[[Expr], F]
    ) -> Iterator[tuple[Expr, F, list[Expr]]]:
        """Yield a thread's rows below `count`, each with what was fetched for it and its sums."""
        config, per_row = self._config, self._config.tile_n // 4
        apart, end = config.threads // per_row, T.min(count, config.tile_m)
        batch = min(max(config.tile_m // apart, 1), _BATCH)
        start = self._tile.thread // per_row
        with T.serial(start, end, step=batch * apart, unroll=False) as first:
            rows = [first + at * apart for at in range(batch)]
            for row, fetched in zip(rows, [*map(fetch, rows)], strict=True):
                with only_if(row < end):
                    sums = in_registers([0] * 4, self._acc_type)
                    place = T.cuda.cvta_generic_to_shared(self._sums.ptr_to([row, self.own_column]))
                    T.evaluate(T.ptx.ld.shared.v4.b32(*sums, place))
                    yield row, fetched, sums

    def _accumulators(self) -> Buffer:
        """Four for each tile of x, for each tile of w."""
        return T.alloc_local((4 * self._config.x_tiles * self._config.w_tiles,), self._acc_type)

    def _stage(self, index: Expr) -> Expr:
        return at_byte(self._shared, index * self._w.staged.end)

    def _copies(self, index: Expr, step: Expr, end: Expr) -> list[Copy]:
        asked = self._stage(index), step, step < end
        return self._x.copies(*asked) + self._w.staged.copies(*asked)

    def _read(self, index: Expr, turn: int) -> None:
        stage, chunks, (part, x_part) = (
            self._stage(index),
            self._chunks,
            divmod(turn, self._x_parts),
        )
        words = [self._xs[turn % 2, at] for at in range(self._x_tiles * chunks)]
        for at in range(0, len(words), 4):
            top = (x_part * self._x_tiles + at // chunks) * 8
            self._x.panels.read(words[at : at + 4], stage, top, self._own_x, part * chunks)
        for w_tile in range(0 if x_part else self._config.w_tiles):
            self._w.read(stage, part, w_tile)

    def _multiply(self, turn: int) -> None:
        """fp8's partial sums start afresh in each k-tile, since the tensor cores round them."""
        chunks, (part, x_part) = self._chunks, divmod(turn, self._x_parts)
        for w_tile in range(self._config.w_tiles):
            first = w_tile * self._config.x_tiles + x_part * self._x_tiles
            with T.unroll(self._x_tiles) as x_tile:
                acc = [self._partial[(first + x_tile) * 4 + at] for at in range(4)]
                x = [self._xs[turn % 2, x_tile * chunks + at] for at in range(chunks)]
                is_fresh = part == 0 and self._partial is not self._acc
                self._w.multiply(acc, part, w_tile, x, [T.float32(0)] * 4 if is_fresh else acc)

    def _block_scales(self, step: Expr) -> tuple[Buffer, Buffer]:
        """Start loading a k-tile's: for each of the thread's rows of x, and each tile of w."""
        tile, config = self._tile, self._config
        of_x, of_w = (T.alloc_local((n,), "float32") for n in (2 * config.x_tiles, config.w_tiles))
        with T.unroll(2 * config.x_tiles) as at:
            row = tile.x_top + at // 2 * 8 + tile.lane % 4 * 2 + at % 2
            T.evaluate(T.ptx["ld.global.f32"](of_x[at], tile.x_scale(row, step)))
        with T.unroll(config.w_tiles) as at:
            T.evaluate(T.ptx["ld.global.f32"](of_w[at], tile.w_scale(tile.w_top + 16 * at, step)))
        return of_x, of_w

    def _promote(self, scales: tuple[Buffer, Buffer] | None) -> None:
        per_tile = 4 * self._config.x_tiles
        with T.unroll(self._acc.shape[0]) as at:
            part = self._partial[at]
            if scales:
                part *= scales[0][at % per_tile // 4 * 2 + at % 2] * scales[1][at // per_tile]
            T.buffer_store(self._acc, self._acc[at] + part, [at])
