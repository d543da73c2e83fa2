"""A grouped product for sm_80 and later. The launches around it are Hopper's.

A group's tiles take the slots from `start // tile_m + group` on, which leaves room for those of the
groups before it with no need to count them. A block whose slot is empty ends at once.
"""

from functools import partial
from typing import Any

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import PrimFunc

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.declaration import gate_up_row, mixed
from tuner.ops.tir.expressions import as_float
from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.schedules.cuda.ptx import memory, pdl, shuffles
from tuner.schedules.cuda.ptx.arithmetic import in_registers, instruction, to_float
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.sm80.experts.config import GroupedConfig
from tuner.schedules.cuda.sm80.gemm.mainloop import Mainloop
from tuner.schedules.cuda.sm80.gemm.tile import Tile, tile_at
from tuner.schedules.cuda.sm80.launch import launch
from tuner.schedules.cuda.sm90.experts import kernel
from tuner.schedules.cuda.sm90.experts.config import as_gemm
from tuner.schedules.cuda.sm90.experts.operands import Product
from tuner.schedules.cuda.sm90.experts.routing import load_word
from tuner.schedules.cuda.sm90.gemm.base import traits_for
from tuner.schedules.device import Device
from tuner.schedules.generic.lowering.machine import only_if


def trace(config: Any, workload: Workload, device: Device) -> PrimFunc:
    return kernel.trace(config, workload, device, _multiply)


def _multiply(product: Product, config: GroupedConfig, device: Device) -> None:
    spec, width = as_gemm(product.spec), config.tile_n // product.parts
    slots = T.truncdiv(product.rows, config.tile_m) + product.groups + 1
    columns = T.ceildiv(product.columns, width)
    k: Expr = product.x.shape[1]
    row_bytes = k * DTYPES[spec.x_dtype].itemsize
    with launch(slots * columns, config.threads) as (block, thread):
        slot, across = tile_at(block, slots, columns)
        slot, column = in_registers([slot, across * width], "int32")
        if config.early_start:
            pdl.wait()
        group, row, end = _find(product, slot, config.tile_m, thread % 32)
        with only_if(row < end):

            def of_x(matrix: Any, own: Expr, step: Expr = 0) -> Expr:
                return address(matrix, product.x_row(T.min(row + own, end - 1)), step)

            def w_row(own: Expr) -> Expr:
                return product.w_row(column, own // BLOCK_ROWS) + own % BLOCK_ROWS

            tile = Tile(
                spec, config, device, thread, partial(of_x, product.x),
                lambda own: _w_start(product, group, w_row(own)), row_bytes,
                partial(of_x, product.x_scale),
                lambda own, step: product.w_scale_at(group, w_row(own), step * BLOCK),
                2 * product.w.shape[2] if product.spec.transposed else None,
            )  # fmt: skip
            mainloop = Mainloop(tile)
            mainloop.run(0, T.ceildiv(row_bytes, traits_for(spec).loaded_bytes))
            if config.early_start:
                pdl.launch_dependents()
            mainloop.publish(product.parts == 2 and not product.interleaved)
            _write(product, mainloop, group, (row, end), column)


def _find(product: Product, slot: Expr, tile_m: int, lane: Expr) -> list[Expr]:
    """A slot's group, its first row and the group's end. A warp looks at 32 groups at a time.

    The ends need not rise, nor lie within x. A group past the last has x's remaining rows.
    """
    found, count = in_registers([0] * 3, "int32"), product.groups
    before, end, start = in_registers([0] * 3, "int32")
    with T.serial(0, count + 1, step=32, unroll=False) as first:
        group = first + lane
        given = T.min(load_word(product.ends, T.min(group, count - 1), 0), product.rows)
        last = 0 if product.is_sorted else product.rows
        T.buffer_store(end.source, T.max(T.Select(group < count, given, last), before), [1])
        for distance in (1, 2, 4, 8, 16):
            shuffles.from_lane(start, end, T.max(lane - distance, 0))
            T.buffer_store(end.source, T.max(end, start), [1])
        shuffles.from_lane(start, end, T.max(lane - 1, 0))
        T.buffer_store(start.source, T.Select(lane == 0, before, start), [2])
        shuffles.from_lane(before, end, 31)
        tile = slot - group - T.truncdiv(start, tile_m)
        with only_if(T.And(tile >= 0, tile < T.ceildiv(end - start, tile_m))):
            for at, value in enumerate((group, start + tile * tile_m, end)):
                T.buffer_store(found[0].source, value, [at])
    shuffles.warp_reduce(found[0].source, 32, T.max)
    return found


def _w_start(product: Product, group: Expr, row: Expr) -> Expr:
    w, (group, own) = product.w, product.nearest(group, row)
    if product.spec.transposed:  # the last whole chunk stands in for any beyond it
        first = T.cast(group, "int64") * w.shape[1] * w.shape[2] + own // 8 * 8
        return T.reinterpret("handle", T.reinterpret("int64", w.data) + 2 * first)
    index = T.cast(group, "int64") * w.shape[1] + (
        own // BLOCK_ROWS if product.spec.packed else own
    )
    values = w.shape[2] * T.cast(w.shape[3] if product.spec.packed else 1, "int64")
    return T.reinterpret(
        "handle", T.reinterpret("int64", w.data) + index * values * (w.dtype.bits // 8)
    )


def _write(
    product: Product, mainloop: Mainloop, group: Expr, rows: tuple[Expr, Expr], left: Expr
) -> None:
    """A thread has four sums of some rows. With two parts, gates and ups take turns in them."""
    spec, parts, (top, end) = product.spec, product.parts, rows
    column = left + mainloop.own_column // parts
    w_rows = [
        gate_up_row(at % 2, column + at // 2, product.columns, spec) if parts == 2 else column + at
        for at in range(4)
    ]
    biases, w_scales = [], []
    for row in w_rows:
        if product.bias is not None:
            source = address(product.bias, *product.nearest(group, row))
            biases.append(to_float(memory.load_values(source, 1, spec.dtype)[0], spec.dtype))
        if spec.w_scale in ("tensor", "row"):
            w_scales.append(instruction("ld.global.f32", product.w_scale_at(group, row, 0)))

    def fetch(row: Expr) -> Expr:
        if not w_scales:
            return None
        assert product.x_scale
        own = product.x_row(T.min(top + row, end - 1))
        return instruction("ld.global.f32", address(product.x_scale, own, 0))

    count = T.Select(column < product.columns, end - top, 0)
    for row, x_scale, sums in mainloop.own_rows(count, fetch):
        if spec.w_dtype == "int8":
            sums = [as_float(T.reinterpret("int32", own)) for own in sums]
        if w_scales:
            sums = [own * x_scale * scale for own, scale in zip(sums, w_scales, strict=True)]
        if biases:
            sums = [own + bias for own, bias in zip(sums, biases, strict=True)]
        values = in_registers(sums, "float32")
        if product.activates:
            pairs = (values[at : at + parts] for at in range(0, 4, parts))
            values = [mixed(pair.__getitem__, spec) for pair in pairs]
        if not product.is_sorted:
            values = [T.Select(group < product.groups, own, T.float32(0)) for own in values]
        words = [T.reinterpret("uint32", own) for own in in_registers(values, "float32")]
        memory.store_values(address(product.y, top + row, column), words, spec.dtype)
