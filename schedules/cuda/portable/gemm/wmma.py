"""Tensor intrinsics for 16x16x16 wmma on row-major x and w, with fp32 sums.

TVM ships similar ones, but importing them takes 20 seconds and they lack bf16.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

from tvm import s_tir, tirx
from tvm.script import tirx as T

from tuner.schedules.cuda.portable.gemm.config import FRAGMENT

SHARED = "shared.dyn"
X_SCOPE, W_SCOPE, SUM_SCOPE = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
_SHAPE = (FRAGMENT, FRAGMENT, FRAGMENT)


@dataclass(frozen=True)
class Intrinsics:
    """Names for `Schedule.tensorize`."""

    load_x: str
    load_w: str
    zero: str
    multiply: str
    store: str


@cache
def intrinsics(dtype: str) -> Intrinsics:
    """Register the intrinsics for an operand type."""
    pairs = {
        "load_x": _copy(dtype, SHARED, X_SCOPE, "row_major"),
        "load_w": _copy(dtype, SHARED, W_SCOPE, "col_major"),
        "zero": _zero(),
        "multiply": _multiply(dtype),
        "store": _copy("float32", SUM_SCOPE, SHARED, "row_major"),
    }
    names = {role: f"tuner_wmma_{role}_{dtype}" for role in pairs}
    for role, (meaning, code) in pairs.items():
        s_tir.TensorIntrin.register(names[role], meaning, code)
    return Intrinsics(**names)


def _tile(handle: Any, dtype: str, scope: str, strided: bool = False) -> Any:
    strides = [tirx.Var("row", "int32"), tirx.Var("column", "int32")] if strided else None
    shape = (FRAGMENT, FRAGMENT)
    return T.match_buffer(handle, shape, dtype, strides=strides, scope=scope, offset_factor=4)


def _index(tile: Any) -> Any:
    """A tile's position in its array of fragments."""
    row, column = tile.elem_offset // tile.strides[0], tile.elem_offset % tile.strides[0]
    return row // FRAGMENT * (tile.strides[0] // FRAGMENT) + column // FRAGMENT


def _copy(dtype: str, source: str, target: str, layout: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    def move(a: Any, b: Any) -> Any:
        call, fragment, memory, mode = (
            (T.tvm_load_matrix_sync, b, a, "r")
            if source == SHARED
            else (T.tvm_store_matrix_sync, a, b, "w")
        )
        pointer = memory.access_ptr(mode, ptr_type=dtype)
        return call(fragment.data, *_SHAPE, _index(fragment), pointer, memory.strides[0], layout)

    @T.prim_func(s_tir=True)
    def meaning(a_: T.handle, b_: T.handle) -> None:
        a = _tile(a_, dtype, source)
        b = _tile(b_, dtype, target)
        with T.sblock("root"):
            T.reads(a[0:FRAGMENT, 0:FRAGMENT])
            T.writes(b[0:FRAGMENT, 0:FRAGMENT])
            for i, j in T.grid(FRAGMENT, FRAGMENT):
                with T.sblock("copy"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    b[vi, vj] = a[vi, vj]

    @T.prim_func(s_tir=True)
    def code(a_: T.handle, b_: T.handle) -> None:
        a = _tile(a_, dtype, source, strided=True)
        b = _tile(b_, dtype, target, strided=True)
        with T.sblock("root"):
            T.reads(a[0:FRAGMENT, 0:FRAGMENT])
            T.writes(b[0:FRAGMENT, 0:FRAGMENT])
            T.evaluate(move(a, b))

    return meaning, code


def _zero() -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    @T.prim_func(s_tir=True)
    def meaning(c_: T.handle) -> None:
        c = _tile(c_, "float32", SUM_SCOPE)
        with T.sblock("root"):
            T.reads()
            T.writes(c[0:FRAGMENT, 0:FRAGMENT])
            for i, j in T.grid(FRAGMENT, FRAGMENT):
                with T.sblock("zero"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    c[vi, vj] = T.float32(0)

    @T.prim_func(s_tir=True)
    def code(c_: T.handle) -> None:
        c = _tile(c_, "float32", SUM_SCOPE, strided=True)
        with T.sblock("root"):
            T.reads()
            T.writes(c[0:FRAGMENT, 0:FRAGMENT])
            T.evaluate(T.tvm_fill_fragment(c.data, *_SHAPE, _index(c), T.float32(0)))

    return meaning, code


def _multiply(dtype: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    def whole(*tiles: Any) -> list[Any]:
        return [tile[0:FRAGMENT, 0:FRAGMENT] for tile in tiles]

    def fragments(*tiles: Any) -> list[Any]:
        return [part for tile in tiles for part in (tile.data, _index(tile))]

    @T.prim_func(s_tir=True)
    def meaning(a_: T.handle, b_: T.handle, c_: T.handle) -> None:
        a = _tile(a_, dtype, X_SCOPE)
        b = _tile(b_, dtype, W_SCOPE)
        c = _tile(c_, "float32", SUM_SCOPE)
        with T.sblock("root"):
            T.reads(*whole(c, a, b))
            T.writes(*whole(c))
            for i, j, r in T.grid(*_SHAPE):
                with T.sblock("multiply"):
                    vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                    c[vi, vj] += T.cast(a[vi, vr], "float32") * T.cast(b[vj, vr], "float32")

    @T.prim_func(s_tir=True)
    def code(a_: T.handle, b_: T.handle, c_: T.handle) -> None:
        a = _tile(a_, dtype, X_SCOPE, strided=True)
        b = _tile(b_, dtype, W_SCOPE, strided=True)
        c = _tile(c_, "float32", SUM_SCOPE, strided=True)
        with T.sblock("root"):
            T.reads(*whole(c, a, b))
            T.writes(*whole(c))
            T.evaluate(T.tvm_mma_sync(*fragments(c, a, b, c)))

    return meaning, code
