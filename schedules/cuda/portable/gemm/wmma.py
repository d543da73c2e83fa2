"""Tensor intrinsics for 16x16x16 wmma on row-major x and w, with fp32 accumulators.

TVM ships similar ones, but importing them takes 20 seconds and they lack bf16.
"""

from functools import cache, partial

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.tir.expressions import as_float
from tuner.schedules.common.intrinsics import Body, Tile, register_intrinsic
from tuner.schedules.cuda.portable.gemm.config import FRAGMENT

SHARED = "shared.dyn"
X_SCOPE, W_SCOPE, ACC_SCOPE = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
_SHAPE = (FRAGMENT, FRAGMENT, FRAGMENT)


@cache
def intrinsics(dtype: str) -> dict[str, str]:
    """Register the intrinsics for an operand type, and return their names by role."""

    x, w, staged = (partial(_tile, dtype, scope) for scope in (X_SCOPE, W_SCOPE, SHARED))
    acc, result = (partial(_tile, "float32", scope) for scope in (ACC_SCOPE, SHARED))
    roles: dict[str, tuple[list[Tile], str, Body, Body]] = {
        "load_x": ([staged, x], "SS", _copy, partial(_load, "row_major")),
        "load_w": ([staged, w], "SS", _copy, partial(_load, "col_major")),
        "zero": ([acc], "SS", _zero, _fill),
        "multiply": ([x, w, acc], "SSR", _multiply_add, _mma),
        "store": ([acc, result], "SS", _copy, _store),
    }
    names = {role: f"tuner_wmma_{role}_{dtype}" for role in roles}
    for role, (tiles, axes, meaning, code) in roles.items():
        register_intrinsic(names[role], tiles, axes, meaning, code)
    return names


def _tile(dtype: str, scope: str, strided: bool) -> Buffer:
    strides = [tirx.Var("row", "int32"), tirx.Var("column", "int32")] if strided else None
    handle, shape = T.arg("tile", T.handle()), (FRAGMENT, FRAGMENT)
    return T.match_buffer(handle, shape, dtype, strides=strides, scope=scope, offset_factor=4)


def _index(tile: Buffer) -> Expr:
    """A tile's position in its array of fragments."""
    row, column = tile.elem_offset // tile.strides[0], tile.elem_offset % tile.strides[0]
    return row // FRAGMENT * (tile.strides[0] // FRAGMENT) + column // FRAGMENT


def _copy(a: Buffer, b: Buffer, i: Expr, j: Expr) -> None:
    T.buffer_store(b, a[i, j], [i, j])


def _load(layout: str, memory: Buffer, fragment: Buffer) -> None:
    source = memory.access_ptr("r", ptr_type=str(memory.dtype)), memory.strides[0]
    T.evaluate(T.tvm_load_matrix_sync(fragment.data, *_SHAPE, _index(fragment), *source, layout))


def _store(fragment: Buffer, memory: Buffer) -> None:
    to = memory.access_ptr("w", ptr_type="float32"), memory.strides[0]
    T.evaluate(T.tvm_store_matrix_sync(fragment.data, *_SHAPE, _index(fragment), *to, "row_major"))


def _zero(c: Buffer, i: Expr, j: Expr) -> None:
    T.buffer_store(c, T.float32(0), [i, j])


def _fill(c: Buffer) -> None:
    T.evaluate(T.tvm_fill_fragment(c.data, *_SHAPE, _index(c), T.float32(0)))


def _multiply_add(a: Buffer, b: Buffer, c: Buffer, i: Expr, j: Expr, r: Expr) -> None:
    T.buffer_store(c, c[i, j] + as_float(a[i, r]) * as_float(b[j, r]), [i, j])


def _mma(a: Buffer, b: Buffer, c: Buffer) -> None:
    fragments = (part for tile in (c, a, b, c) for part in (tile.data, _index(tile)))
    T.evaluate(T.tvm_mma_sync(*fragments))
