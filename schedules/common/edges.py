"""Keep bounds checks out of the interior of a matrix.

With run-time sizes, every copy between a matrix and a tile checks each element's position, and TVM
will not vectorise a loop with such a check. `mark` a copy while scheduling, and `split_edges` gives
it two bodies: an unchecked one for when its last element is in bounds, and the checked one.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

_MARK = "tuner.split_edges"


def mark(sch: s_tir.Schedule, loop: s_tir.schedule.LoopRV, gpu: bool = False) -> None:
    """Mark a perfect nest around one block, whose indices never decrease as its loops advance.

    On a GPU a vector access must lie on a multiple of its size, so there the unchecked body
    also needs the matrix's rows to be whole vectors.
    """
    sch.annotate(loop, _MARK, int(gpu))


def split_edges(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Rewrite every marked nest. No schedule primitive can be applied afterwards."""
    matrices = list(func.params)

    def split(loop: tirx.For) -> tirx.Stmt:
        return _split(loop, matrices) if _MARK in loop.annotations else loop

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, split)))


def _split(nest: Any, matrices: list[tirx.Buffer]) -> tirx.Stmt:
    gpu = int(nest.annotations[_MARK])
    loops = []
    while isinstance(nest, tirx.For):
        loops.append(nest)
        nest = nest.body
    block = nest.block
    checks = [nest.predicate]
    bound = {axis.var: value for axis, value in zip(block.iter_vars, nest.iter_values, strict=True)}

    def drop_check(call: tvm.ir.Call) -> Any:
        if not getattr(call.op, "name", "").endswith("if_then_else"):
            return call
        checks.append(_substitute(call.args[0], bound))
        return call.args[1]

    def drop_branch(branch: tirx.IfThenElse) -> Any:
        checks.append(_substitute(branch.condition, bound))
        return branch.then_case

    def in_whole_vectors(load: tvm.ir.TensorLoad) -> Any:
        # TVM emits a vector load only where the index's own form proves its alignment.
        if not any(load.source.same_as(matrix) for matrix in matrices):
            return load
        lanes, width, (row, column) = loops[-1].extent, load.source.shape[1], load.indices
        checks.append(width % lanes == 0)
        return load.source[0, row * (width // lanes) * lanes + column]

    interior = tvm_ffi.structural_map(block, (tvm.ir.Call, drop_check))
    interior = tvm_ffi.structural_map(interior, (tirx.IfThenElse, drop_branch))
    if gpu and int(loops[-1].extent) > 1:
        interior = tvm_ffi.structural_map(interior, (tvm.ir.TensorLoad, in_whole_vectors))
    unchecked = s_tir.SBlockRealize(nest.iter_values, True, interior)
    inside = _substitute(tirx.all(*checks), {loop.loop_var: loop.extent - 1 for loop in loops})
    checked = nest
    for loop in reversed(loops):
        unchecked = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, unchecked)
        # A GPU overlaps the loads of an unrolled body, checked or not.
        kind = tirx.ForKind.UNROLLED if gpu else tirx.ForKind.SERIAL
        checked = tirx.For(loop.loop_var, loop.min, loop.extent, kind, checked)
    # A variable is defined in one place only.
    defined = [*(loop.loop_var for loop in loops), *(axis.var for axis in block.iter_vars)]
    checked = _substitute(checked, {var: tirx.Var(var.name, var.ty) for var in defined})
    return tirx.IfThenElse(inside, unchecked, checked)


def _substitute(expr: Any, values: dict[tirx.Var, Any]) -> Any:
    return tvm_ffi.structural_map(expr, (tirx.Var, lambda var: values.get(var, var)))
