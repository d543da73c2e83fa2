"""The panel GEMM with its products on AMX, whose second operand has just a panel's layout.

Of the eight tile registers, four hold sums, two hold rows and two hold vectors of a panel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.gemm.options import spec_of
from tuner.ops.tir.blocks import block_buffer, grid_block
from tuner.schedules.cpu.gemm.amx.config import SIDE, AmxConfig
from tuner.schedules.cpu.gemm.panel.kernel import declared, finished
from tuner.schedules.cpu.gemm.panel.machine import RowOfTiles
from tuner.schedules.device import Device

_ROWS, _VECTORS = 4, 6  # the first register of each
_PRODUCTS = {"bf16": "tdpbf16ps", "int8": "tdpbssd"}
# What `ldtilecfg` reads, in words: palette 1, each register's bytes in a row, and each one's rows.
_PALETTE = (1, 0, 0, 0, *[0x400040] * 4, 0, 0, 0, 0, *[0x10101010] * 2, 0, 0)
_L1_WORDS = 256  # of each row, while 32 of them stay in L1


def instruction(name: str, *operands: Any) -> None:
    T.evaluate(T.call_llvm_intrin("void", f"llvm.x86.{name}", *operands))


def _move(name: str, register: int, first: Any, stride: int) -> None:
    """Load or store a register. Its rows are `stride` words apart."""
    instruction(name, T.int8(register), T.address_of(first), T.int64(4 * stride))


class _Unit:
    def __init__(self, config: AmxConfig, dtype: str) -> None:
        self._config, self._product = config, _PRODUCTS[dtype]
        self._sums = [*product(range(config.rows // SIDE), range(config.vectors))]

    @contextmanager
    def configured(self) -> Iterator[None]:
        palette = block_buffer("int32", len(_PALETTE))
        with grid_block("configure", 1):
            for at, word in enumerate(_PALETTE):
                T.buffer_store(palette, T.int32(word), [at])
            instruction("ldtilecfg", T.address_of(palette[0]))
        yield
        with grid_block("release", 1):
            instruction("tilerelease")

    def multiply(self, row: RowOfTiles) -> None:
        """The rows are copied first. In place, a stride of 4 KB would put all in one set of L1."""
        config, whole, lines = self._config, row.depth // SIDE, T.ceildiv(row.depth, SIDE)
        copy = block_buffer("int32", config.rows, config.tile_k + SIDE)
        with grid_block("outlast_padding", 1):  # or TVM would trim it
            T.buffer_store(copy, T.int32(0), [0, config.tile_k + SIDE - 1])
        with grid_block("copy", config.rows, whole, SIDE) as (own, line, word):
            r = line * SIDE + word
            T.buffer_store(copy, row.word(own, r), [own, r])
        with grid_block("copy_rest", config.rows, lines * SIDE - whole * SIDE) as (own, word):
            r = whole * SIDE + word
            T.buffer_store(copy, T.if_then_else(r < row.depth, row.word(own, r), 0), [own, r])
        with grid_block("tile", row.columns) as column:
            with T.If(row.goes_on):
                with T.Then():
                    self._move_sums("tileloadd64", row, row.places[0], column)
                with T.Else():
                    for register in range(len(self._sums)):
                        instruction("tilezero", T.int8(register))
            with T.serial(lines) as line:
                self._step(row, copy, column, line * SIDE)
                if row.fetch:
                    row.fetch(column, line * SIDE)
            self._move_sums("tilestored64", row, row.places[1], column)

    def _step(self, row: RowOfTiles, copy: Any, column: Any, r: Any) -> None:
        """Each load comes just before its first use, since tile registers are not renamed."""
        stream = "tileloaddt164" if self._config.tile_k <= _L1_WORDS else "tileloadd64"
        for register, (half, vector) in enumerate(self._sums):
            if not vector:
                _move("tileloadd64", _ROWS + half, copy[half * SIDE, r], int(copy.shape[1]))
            if not half:
                first = row.panel_word(column, vector, r, 0)
                _move(stream, _VECTORS + vector, first, row.panel_stride)
            instruction(self._product, *map(T.int8, (register, _ROWS + half, _VECTORS + vector)))

    def _move_sums(self, name: str, row: RowOfTiles, place: Any, column: Any) -> None:
        for register, (half, vector) in enumerate(self._sums):
            first = row.acc[place, column, half * SIDE, vector, 0]
            _move(name, register, first, self._config.vectors * SIDE)


def trace(config: AmxConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    spec, blocking = spec_of(workload), config.blocking(device)
    sch = declared(spec, blocking, config.prefetch, _Unit(config, spec.x_dtype))
    sch.vectorize(sch.get_loops(sch.get_sblock("copy"))[-1])
    return finished(sch, spec, blocking)
