"""The host's part of a main loop: describing x and w to TMA."""

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.schedules.cuda.ptx import tma
from tuner.schedules.cuda.sm90.gemm.base import BATCH_COLUMNS
from tuner.schedules.cuda.sm90.gemm.mainloop import ggml, halves, lifting
from tuner.schedules.cuda.sm90.gemm.mainloop.base import Source
from tuner.schedules.cuda.sm90.gemm.operands import Operands


@T.inline
def _encode_lifted(x_map: Expr, io: Operands, box: tuple[int, int], early_start: bool) -> None:
    if io.windows == 0:
        tma.encode(x_map, io.x, box)
    else:
        tma.encode(x_map, io.lifted, box)
        lifting.lift(io, io.windows, early_start)


def sources(io: Operands, x_rows: int, w_rows: int, early_start: bool) -> tuple[Expr, Source]:
    """On the host: what the main loop loads x and w from, in boxes of so many rows.

    A dense operand has a descriptor. If a group of a sparse w has `windows`, x is lifted first.
    """
    x_map, tf32 = tma.new_descriptor(), io.spec.allow_tf32
    if io.spec.sparse:
        _encode_lifted(x_map, io, (x_rows, io.stride), early_start)
        return x_map, io.w_parts
    tma.encode(x_map, io.x, (x_rows, BATCH_COLUMNS if io.spec.expanded else io.stride), tf32=tf32)
    if io.spec.low_bit:
        return x_map, io.w_parts
    w_maps, rows = [tma.new_descriptor() for _ in io.w_parts], io.box_rows(w_rows)
    for w_map, part in zip(w_maps, io.w_parts, strict=True):
        if io.spec.ggml:
            ggml.encode(w_map, part, io.spec.ggml, rows, io.stride)
        elif io.spec.w_parts == 1:
            tma.encode(w_map, part, (rows, io.stride), tf32=tf32)
        else:
            halves.encode(w_map, part, rows, io.stride, tf32)
    return x_map, w_maps
