"""Grouped products and experts on Hopper. A layer sorts, multiplies twice and combines."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.moe.declaration import Given, parameters
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.ptx.memory import View
from tuner.schedules.cuda.signature import launched, scratch_argument
from tuner.schedules.cuda.sm90.experts import routing
from tuner.schedules.cuda.sm90.experts.config import ExpertsConfig
from tuner.schedules.cuda.sm90.experts.operands import Product
from tuner.schedules.cuda.sm90.experts.product import launch
from tuner.schedules.cuda.sm90.experts.quantizing import quantize
from tuner.schedules.cuda.sm90.experts.scratch import Matrix, matrices
from tuner.schedules.device import Device

Multiply = Callable[[Product], None]


def trace(
    config: ExpertsConfig, workload: Workload, device: Device, kernel: Callable[..., None] = launch
) -> tirx.PrimFunc:
    """`kernel` launches one grouped product."""
    op, spec = get_operator(workload.op), ExpertsSpec.of(workload)
    multiply = partial(kernel, config=config, device=device)

    def body() -> None:
        given, sizes = parameters(op, workload, "int32", TMA_ALIGNMENT)
        given = {**given, **_carved(matrices(op.name, spec, sizes))}
        (_moe if op.name == "moe" else _grouped_gemm)(given, spec, config, multiply)

    @T.prim_func
    def main() -> None:
        body()

    return launched(main, config.early_start)


def _grouped_gemm(
    given: Given, spec: ExpertsSpec, config: ExpertsConfig, multiply: Multiply
) -> None:
    x, x_scale, w = given["x"], given.get("x_scales"), given["w"]
    if x_scale:
        quantize(x, x := given["x_codes"], x_scale, spec, config.early_start)
    ends = View(given["offsets"].data, (w.shape[0], 1), tvm_ffi.dtype("int32"))
    others = given.get("w_scale"), given.get("bias"), given["y"], ends
    multiply(Product(spec, x, x_scale, w, *others, is_sorted=False))


def _moe(given: Given, spec: ExpertsSpec, config: ExpertsConfig, multiply: Multiply) -> None:
    rows, inner, places, ends = (given[name] for name in ("rows", "inner", "places", "ends"))
    k, early_start = given["ids"].shape[1], config.early_start

    tokens = given["tokens"] if config.gathers else None

    def product(x: str, floats: View, w: str, y: View) -> Product:
        factors = given.get(f"{x}_codes", floats), given.get(f"{x}_scales"), given[w]
        return Product(spec, *factors, given.get(f"{w}_scale"), given.get(f"{w}_bias"), y, ends)

    routing.sort(given["ids"], places, tokens, ends, early_start)
    if spec.scaled:
        spreading = {} if tokens else {"places": partial(routing.each_place, places, k)}
        quantize(given["x"], given["x_codes"], given["x_scales"], spec, early_start, **spreading)
    elif not tokens:
        routing.spread(given["x"], k, places, rows, early_start)
    first = product("x", given["x"] if tokens else rows, "gate_up", inner)
    multiply(replace(first, parts=spec.parts, activates=True, tokens=tokens))
    if spec.scaled:
        codes, scales = given["inner_codes"], given["inner_scales"]
        last_end = partial(routing.load_word, ends, ends.shape[0] - 1, 0)
        quantize(inner, codes, scales, spec, early_start, last_end=last_end)
    multiply(product("inner", inner, "down", rows))
    routing.combine(rows, places, given["weights"], given["y"], spec.dtype, early_start)


def _carved(held: Mapping[str, Matrix]) -> dict[str, View]:
    """Declare any scratch parameter, and lay these out in it one after the other."""
    scratch, start, views = scratch_argument().data if held else None, T.int64(0), {}
    for name, (dtype, *shape) in held.items():
        kind = tvm_ffi.dtype(DTYPES[dtype].kernel_name)
        views[name] = View(T.handle_add_byte_offset(scratch, start), (*shape,), kind)
        start += T.cast(shape[0], "int64") * shape[1] * DTYPES[dtype].itemsize
    return views
