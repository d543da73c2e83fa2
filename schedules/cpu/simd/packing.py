"""The two operands of a register tile, each packed by a block whose last loops are (row, K)."""

from typing import Any

from tvm import s_tir

from tuner.schedules.common import edges


def pack_panels(sch: s_tir.Schedule, block: Any, width: int, lanes: int) -> None:
    """Pack transposed, so that the tile reads its vectors from one panel of `width` rows."""
    sch.transform_layout(block, ("write", 0), lambda v, r: (v // width, r, v % width))
    v, r = sch.get_loops(block)[-2:]
    v_outer, v_inner = sch.split(v, [None, lanes])
    r_outer, r_inner = sch.split(r, [None, 8])
    sch.reorder(v_outer, r_outer, r_inner, v_inner)
    sch.unroll(r_inner)
    sch.vectorize(v_inner)
    edges.mark(sch, r_inner)


def pack_rows(sch: s_tir.Schedule, block: Any, lanes: int) -> None:
    """Pack in row order, for the values that the tile broadcasts."""
    _, r_inner = sch.split(sch.get_loops(block)[-1], [None, lanes])
    sch.vectorize(r_inner)
    edges.mark(sch, r_inner)
    # An odd number of cache lines between rows, or all of a tile's rows land in one L1 set.
    sch.storage_align(block, 0, axis=0, factor=32, offset=16)
