"""The main loop for ggml's formats. Each warp of an MMA tile expands one panel of w."""

from tvm.backend.cuda.lang.alloc_pool import SMEMPool
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.weights.ggml.formats import PANEL, Format
from tuner.schedules.cuda.ptx import tma
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.memory import View, shared_address
from tuner.schedules.cuda.sm90.gemm.base import BATCH_COLUMNS, MainloopConfig
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Share
from tuner.schedules.cuda.sm90.gemm.mainloop.boxed import BoxedMainloop, Boxes
from tuner.schedules.cuda.sm90.gemm.mainloop.expanding import ExpandingMainloop, Expansion
from tuner.schedules.cuda.sm90.gemm.mainloop.ggml_reader import PanelReader
from tuner.schedules.cuda.sm90.gemm.operands import Operands

_MOST_BOX_SIDE = 256


def _runs(format: Format) -> tuple[int, int]:
    """A step of a panel is too long for one side of a box, so it is so many runs of such words."""
    words = format.words * PANEL
    length = max(own for own in range(4, _MOST_BOX_SIDE + 1, 4) if words % own == 0)
    return words // length, length


def encode(descriptor: Expr, part: Buffer, format: Format, rows: int, columns: int) -> None:
    """On the host: describe a part of w. What lies past its ends loads as zeros, which are 0."""
    (panels, steps, *_), (runs, length) = part.shape, _runs(format)
    strides = T.cast(steps, "int64") * (runs * length), length, 1
    view = View(part.data, (panels, steps * runs, length), part.dtype, strides)
    box = rows // PANEL, columns // format.step * runs, length
    tma.encode(descriptor, view, box, swizzled=False)


@T.meta_class
class GgmlMainloop(BoxedMainloop, ExpandingMainloop):
    """A k-tile has whole steps of each panel, as they lie in memory, in a slot of w."""

    def __init__(self, pool: SMEMPool, config: MainloopConfig, io: Operands, threads: int) -> None:
        assert io.spec.ggml
        super().__init__(config, io)
        self.io, self.format, self.w_rows = io, io.spec.ggml, config.tile_n
        self.allocate_x(pool, config, io)
        self.steps = io.stride // self.format.step
        shape = self.w_slots, self.w_rows // PANEL, self.steps, self.format.words, PANEL * 4
        self.w = pool.alloc(shape, "uint8", align=128)
        (self._slot,) = in_registers([0], "int32")

    @property
    def slot(self) -> Expr:
        return self._slot if self.parts > 1 else self.pipeline.stage

    def _move_slot(self, slot: Expr) -> None:
        T.buffer_store(self._slot.source, slot, [0])

    def _next_slot(self) -> None:
        self._move_slot(T.Select(self._slot == self.w_slots - 1, 0, self._slot + 1))

    def w_boxes(self, w: Share, step: Expr) -> Boxes:
        run = step * (self.steps * _runs(self.format)[0])
        for descriptor, own, row in self.io.w_boxes(w.source, w.first, self.w_rows, w.multicast):
            box = self.w.ptr_to([self.slot, own // PANEL, 0, 0, 0])
            yield descriptor, box, (row // PANEL, run, 0)

    def load(self, x: Share | None, w: Share, step: Expr, policy: Expr | None) -> None:
        assert x, "no kernel gathers for ggml's formats"
        x_bytes = self.traits.stage_bytes(self.x_rows, 0) // self.parts
        for part in range(self.parts):
            self.pipeline.acquire(x_bytes + self.traits.stage_bytes(0, self.w_rows) * (part == 0))
            if part == 0:
                self.load_w(w, step, policy)
            self.load_x(x, step, part)
            self.pipeline.advance()
        self._next_slot()

    def skip(self, steps: Expr) -> None:
        super().skip(steps * self.parts)
        self._move_slot(T.truncmod(self._slot + steps, self.w_slots))

    def multiply_tile(self, acc: Buffer, step: Expr, previous: Expr, thread: Expr) -> None:
        super().multiply_tile(acc, step, previous, thread)
        self._next_slot()

    def expansion(self, mma_tile: Expr, thread: Expr) -> Expansion:
        panel, byte = mma_tile * 4 + thread // 32, thread % 32 // 4 * 4
        own_row = shared_address(self.w.ptr_to([self.slot, panel, 0, 0, byte]))
        reader, count = PanelReader(self.io.spec, own_row, thread % 4), min(self.format.group, 32)

        def expand(batch: int) -> list[Expr]:
            firsts = range(batch * BATCH_COLUMNS, (batch + 1) * BATCH_COLUMNS, count)
            return [register for first in firsts for register in reader.fragments(first, count)]

        return expand
