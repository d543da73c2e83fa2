"""`mma.sync`: one warp's product of a 16-row and an 8-column tile, both in registers."""

from collections.abc import Sequence

from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.cuda.ptx.arithmetic import PTX_TYPES


def _form(b: Sequence[Expr], dtype: str) -> str:
    """An instruction's shape, layouts and types."""
    k, kind = 16 * len(b) // DTYPES[dtype].itemsize, PTX_TYPES[dtype]
    acc = "s32" if kind == "s8" else "f32"
    return f"m16n8k{k}.row.col.{acc}.{kind}.{kind}.{acc}"


def multiply(
    result: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr], start: Sequence[Expr], dtype: str
) -> None:
    """Set four accumulators to `start + a @ b.T`. Each word of b covers 16 bytes of K."""
    name = f"mma.sync.aligned.{_form(b, dtype)}"
    T.evaluate(T.ptx[name](*result, *a, *b, *start))


def multiply_sparse(
    result: Sequence[Expr],
    a: Sequence[Expr],
    b: Sequence[Expr],
    start: Sequence[Expr],
    metadata: Expr,
    selector: int,
    dtype: str,
) -> None:
    """Likewise for a 2:4 `a`. In 16 bits, `selector` says which two of four lanes have metadata."""
    name = f"mma.sp::ordered_metadata.sync.aligned.{_form(b, dtype)}"
    T.evaluate(T.ptx[name](*result, *a, *b, *start, metadata, selector))


def load_matrices(into: Sequence[Expr], shared: Expr, transposed: bool = False) -> None:
    """Load a matrix of 8 rows of 16 bytes into each register. Eight lanes address each."""
    name = f"ldmatrix.sync.aligned.m8n8.x{len(into)}{'.trans' * transposed}.shared.b16"
    T.evaluate(T.ptx[name](*into, shared))


def position(index: Expr, lane: Expr) -> tuple[Expr, Expr]:
    """The row (of a warp's 16) and the column of a lane's accumulator, in mma and wgmma alike."""
    return lane // 4 + index // 2 % 2 * 8, index // 4 * 8 + lane % 4 * 2 + index % 2
