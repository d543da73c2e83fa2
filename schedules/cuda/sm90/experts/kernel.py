"""Grouped products and experts on Hopper. A layer sorts, spreads, multiplies twice and combines."""

from functools import partial
from itertools import accumulate

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.moe.declaration import Given, gate_up_row, mixed
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.tir.parameters import operand_parameters
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.ptx.memory import View
from tuner.schedules.cuda.signature import launched, scratch_argument, size
from tuner.schedules.cuda.sm90.experts import routing
from tuner.schedules.cuda.sm90.experts.config import ExpertsConfig
from tuner.schedules.cuda.sm90.experts.product import Product, launch, rows_of
from tuner.schedules.device import Device

_INT32 = tvm_ffi.dtype("int32")


def trace(config: ExpertsConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    op, spec = get_operator(workload.op), ExpertsSpec.of(workload)

    def body() -> None:
        given = operand_parameters(op, workload, [*map(size, op.size_names)], TMA_ALIGNMENT)
        (_moe if op.name == "moe" else _grouped_gemm)(given, spec, config, config.slots(device))

    @T.prim_func
    def main() -> None:
        body()

    return launched(main, config.early_start)


def _grouped_gemm(given: Given, spec: ExpertsSpec, config: ExpertsConfig, slots: int) -> None:
    w, offsets = given["w"], given["offsets"]
    weights, ends = [rows_of(w, 0, 1, w.shape[1])], View(offsets.data, (w.shape[0], 1), _INT32)
    bias = (lambda _, *at: given["bias"][at]) if spec.bias else None
    product = Product(given["x"], weights, given["y"], ends, spec.dtype, bias, clears_rest=True)
    launch(product, config, slots)


def _moe(given: Given, spec: ExpertsSpec, config: ExpertsConfig, slots: int) -> None:
    x, ids, down, early_start = given["x"], given["ids"], given["down"], config.early_start
    (tokens, k), (experts, hidden, inner) = ids.shape, down.shape
    rows, values, places, ends = _carved(
        ((tokens * k, hidden), x.dtype), ((tokens * k, inner), x.dtype),
        ((tokens * k, 1), _INT32), ((experts, 1), _INT32),
    )  # fmt: skip

    def first_bias(part: int, expert: Expr, column: Expr) -> Expr:
        return given["gate_up_bias"][expert, gate_up_row(part, column, inner, spec)]

    def second_bias(part: int, expert: Expr, column: Expr) -> Expr:
        return given["down_bias"][expert, column]

    first, second = (first_bias, second_bias) if spec.bias else (None, None)
    gate_up = [
        rows_of(given["gate_up"], gate_up_row(part, 0, inner, spec), 1 + spec.interleaved, inner)
        for part in range(spec.parts)
    ]
    routing.sort(ids, places, ends, early_start)
    routing.spread(x, k, places, rows, early_start)
    for product in (
        Product(rows, gate_up, values, ends, spec.dtype, first, partial(mixed, spec=spec)),
        Product(values, [rows_of(down, 0, 1, hidden)], rows, ends, spec.dtype, second),
    ):
        launch(product, config, slots)
    routing.combine(rows, places, given["weights"], given["y"], spec.dtype, early_start)


def _carved(*matrices: tuple[tuple[Expr, Expr], tvm_ffi.dtype]) -> list[View]:
    """Declare the scratch parameter, and lay these out in it one after the other."""
    sizes = (T.cast(m, "int64") * n * (dtype.bits // 8) for (m, n), dtype in matrices)
    scratch, starts = scratch_argument().data, accumulate(sizes, initial=T.int64(0))
    return [
        View(T.handle_add_byte_offset(scratch, start), shape, dtype)
        for start, (shape, dtype) in zip(starts, matrices, strict=False)
    ]
