"""The GEMM in TensorIR."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder
from tvm.sym import Analyzer

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import Per
from tuner.ops.gemm.epilogue import epilogue_of, operand_names
from tuner.ops.gemm.options import BLOCK, GemmSpec
from tuner.ops.quant_gemv import decode
from tuner.ops.tir import expressions
from tuner.ops.tir.blocks import grid_block
from tuner.ops.tir.epilogue import store_results
from tuner.ops.tir.parameters import parameter, prim_func, size_vars
from tuner.ops.weights.ggml.formats import PANEL
from tuner.ops.weights.lowbit import declaration as lowbit
from tuner.ops.weights.prepacked.format import per_word
from tuner.ops.weights.sparse import declaration as sparse, format as sparse_format
from tuner.ops.weights.sparse.patterns import step_k


def _element(operand: Any, row: Any, column: Any, dtype: str) -> Any:
    """Read an element of a plain or a prepacked matrix."""
    if len(operand.shape) == 2:
        return operand[row, column]
    count = per_word(dtype)
    return operand[row // PANEL, column // count, row % PANEL * count + column % count]


def rows_of_w(spec: GemmSpec, size_dtype: str) -> Any:
    """N, in terms of y's width, since a packed weight's shape does not give it."""
    epilogue = epilogue_of(spec)
    return tirx.Var("n", size_dtype) * (epilogue.span // epilogue.results)


class Interleaved:
    """A matrix whose rows alternate between two others."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.shape = parts, (2 * parts[0].shape[0], parts[0].shape[1])

    def __getitem__(self, place: tuple[Any, Any]) -> Any:
        row, column = place
        return T.Select(row % 2 == 0, *(part[row // 2, column] for part in self.parts))


def w_parameters(spec: GemmSpec, shape: Sequence[Any], dtype: str) -> list[Any]:
    """Declare w, or each of its parts."""
    rows = shape[0] if spec.in_blocks else Analyzer().simplify(shape[0] // spec.w_parts)
    return [parameter(name, (rows, *shape[1:]), dtype) for name in spec.w_names]


def later_parameters(
    spec: GemmSpec, m: Any, n: Any, size_dtype: str = "int64", align: int | None = None
) -> dict[str, tirx.Buffer]:
    """Declare what follows x and w: any scales, the epilogue's other operands, and y."""
    epilogue, given = epilogue_of(spec), {}
    steps = {step.name: step for step in epilogue.operands()}

    def sizes(name: str, count: int) -> list[tirx.Var]:
        return [tirx.Var(f"{name}{axis}", size_dtype) for axis in range(count)]

    for name in operand_names(spec):
        if spec.blocked and name.endswith("_scale"):
            shape, strides = sizes(f"{name}_size", 2), sizes(f"{name}_stride", 2)
            given[name] = parameter(name, shape, "fp32", strides)
        elif (step := steps.get(name)) and step.may_be_scalar:
            given[name] = parameter(name, sizes(f"{name}_size", 1), step.dtype)
        elif step:
            columns = [Analyzer().simplify(epilogue.narrowed(n, step))] * (step.per != Per.ROW)
            shape = [m] * (step.per != Per.COLUMN) + columns
            given[name] = parameter(name, shape, step.dtype, align=align)
    shape = [m, Analyzer().simplify(epilogue.narrowed(n))]
    return given | {"y": parameter("y", shape, spec.out_dtype, align=align)}


def declare(spec: GemmSpec) -> tirx.PrimFunc:
    """A scale of one element serves every row. With a sparse weight, K is the lifted one."""
    m, stored_k, blocks, steps = size_vars("m", "k", "blocks", "steps")
    n, span = rows_of_w(spec, "int64"), epilogue_of(spec).span
    x_count, w_count = (DTYPES[dtype].per_element for dtype in (spec.x_dtype, spec.w_dtype))
    k = x_k = stored_k * x_count
    w_shape: tuple[Any, ...] = (n, stored_k if x_count == w_count else k // w_count)
    if spec.sparse:
        k = steps * step_k(spec.w_dtype)
        w_shape = (blocks, steps, sparse_format.block_of(spec.w_dtype).nbytes)
    if spec.prepacked:
        w_shape = (blocks, steps, PANEL * per_word(spec.w_dtype))
    if spec.expanded:
        w_shape = (blocks, steps, *spec.expanded.packed_shape(0, 0)[2:])
    wide = spec.acc_dtype

    def dequantized(operand: Any, dtype: str, row: Any, r: Any) -> Any:
        stored = _element(operand, row, r // DTYPES[dtype].per_element, dtype)
        if dtype == "fp4":
            return expressions.fp4_value(stored, r % 2)
        return expressions.fp8_value(stored) if dtype == "fp8" else T.cast(stored, wide)

    def source(r: Any) -> Any:
        """x is narrower than the lifted K unless it comes lifted."""
        slides = spec.sparse and spec.pattern.slides
        return T.Select(x_k < k, spec.pattern.source(r), r) if slides else r

    def x_column(r: Any) -> Any:
        return T.min(source(r), x_k - 1) if spec.sparse else r

    def x_value(x: Any, given: dict[str, Any], i: Any, r: Any) -> Any:
        value = dequantized(x, spec.x_dtype, i, x_column(r))
        value = value * given["x_scale"][i, x_column(r) // BLOCK] if spec.blocked else value
        return T.Select(source(r) < x_k, value, T.cast(0, wide)) if spec.sparse else value

    def w_value(w: Any, given: dict[str, Any], j: Any, r: Any) -> Any:
        if spec.expanded and isinstance(w, Interleaved):
            return T.Select(j % 2 == 0, *(w_value(part, given, j // 2, r) for part in w.parts))
        if spec.low_bit:
            return lowbit.element(w, j, r, spec.low_bit)
        if spec.ggml:
            return expressions.rounded(decode.element(spec.ggml, w, j, r), spec.x_dtype)
        if spec.sparse:
            value = T.cast(sparse.element(w, j, r, spec.w_dtype), wide)
        else:
            value = dequantized(w, spec.w_dtype, j, r)
        return value * given["w_scale"][j // BLOCK, x_column(r) // BLOCK] if spec.blocked else value

    @prim_func
    def main() -> None:
        x = parameter("x", (m, stored_k), spec.x_dtype)
        parts = w_parameters(spec, w_shape, spec.stored_dtype)
        w = Interleaved(parts) if parts[1:] else parts[0]
        given = later_parameters(spec, m, n)
        x32, w32, acc = (
            IRBuilder.name(name, T.sblock_alloc_buffer(shape, wide))  # schedules use the names
            for name, shape in (("x32", (m, k)), ("w32", (n, k)), ("acc", (m, n)))
        )
        with grid_block("dequantize_x", m, k) as (i, r):
            T.buffer_store(x32, x_value(x, given, i, r), [i, r])
        with grid_block("dequantize_w", n, k) as (j, r):
            T.buffer_store(w32, w_value(w, given, j, r), [j, r])
        with grid_block("product", m, n, reduced=[k]) as (i, j, r):
            with T.init():
                T.buffer_store(acc, T.cast(0, wide), [i, j])
            T.buffer_store(acc, acc[i, j] + x32[i, r] * w32[j, r], [i, j])
        with grid_block("epilogue", m, Analyzer().simplify(n // span)) as (i, j):
            store_results(epilogue_of(spec), given, i, j, lambda at: acc[i, j * span + at])

    return main
