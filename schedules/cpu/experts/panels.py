"""A product with a quantised or a sparse weight, which is decoded a few rows at a time."""

from dataclasses import replace
from itertools import product
from typing import Any

from tvm.script import tirx as T

from tuner.ops.moe.declaration import scale_place, unscaled
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.tir.blocks import block_buffer, opaque_block
from tuner.ops.weights.lowbit.format import BLOCK_COLUMNS, BLOCK_ROWS as W_ROWS, THREADS
from tuner.schedules.cpu.experts.config import BLOCK_ROWS, PANEL_ROWS
from tuner.schedules.cpu.experts.product import Product, kept
from tuner.schedules.cpu.gemm.lowbit import decoding
from tuner.schedules.cpu.gemm.lowbit.config import LANES
from tuner.schedules.cpu.simd import prefetch

_FLOATS = ExpertsSpec.given("fp32", "dense", {})


def run_decoded(whole: Product, scale: Any) -> None:
    """Each panel of w becomes fp32 in the cache, and is multiplied as a plain weight is."""
    format, first, end = whole.spec.low_bit, whole.first, whole.first + whole.columns
    own = _with_x_in_place_order(whole) if format else whole
    panel = block_buffer("float32", 1, PANEL_ROWS, own.x.shape[1])
    sums = block_buffer("float32", BLOCK_ROWS, PANEL_ROWS)
    own = replace(
        own, config=replace(own.config, prefetch=False), spec=_FLOATS, w=panel, expert=0,
        first=T.int64(0), columns=T.int64(PANEL_ROWS), sums=lambda *at: (sums, [*at]),
    )  # fmt: skip
    with T.serial(first // PANEL_ROWS, T.ceildiv(end, PANEL_ROWS)) as index, opaque_block("panel"):
        (top,) = kept(index * PANEL_ROWS)
        if format:
            _decode_blocks(whole, panel, top)
        else:
            _decode_elements(whole, scale, panel, top)
        own.run()
        growth = T.float32(decoding.growth(format) if format else 1)
        with (
            T.serial(whole.rows) as i,
            T.serial(T.max(top, first), T.min(top + PANEL_ROWS, end)) as j,
        ):
            into, place = whole.sums(i, j - first)
            T.buffer_store(into, sums[i, j - top] * growth, place)


def _with_x_in_place_order(whole: Product) -> Product:
    k, format = whole.x.shape[1], whole.spec.low_bit
    assert format
    steps = T.ceildiv(k, BLOCK_COLUMNS)
    copy = block_buffer("float32", BLOCK_ROWS, steps * BLOCK_COLUMNS)
    places = T.decl_buffer((BLOCK_ROWS, steps, decoding.PLACES, LANES), "float32", copy.data)
    with T.serial(whole.rows) as i, T.serial(steps) as step, opaque_block("copy"):
        (row,) = kept(whole.row_of(i))
        values = decoding.in_place_order(lambda column: whole.x[row, column], step, k, format)
        for place, columns in enumerate(values):
            decoding.spread(places, [i, step, place], columns)
    return replace(whole, x=copy, row_of=lambda i: i)


def _decode_blocks(whole: Product, panel: Any, top: Any) -> None:
    w, format, first = whole.w, whole.spec.low_bit, top % W_ROWS
    assert format
    with T.serial(w.shape[2]) as step, opaque_block("block"):
        block, words = (whole.expert, top // W_ROWS, step), decoding.viewed(w, 4)
        of_rows = decoding.numbers(w, block, first, PANEL_ROWS, format)
        with T.serial(T.int64(PANEL_ROWS // 2)) as pair, opaque_block("pair"):
            at = (first // 2 + pair) * LANES
            for vector in range(decoding.PLACES // format.per_word * whole.config.prefetch):
                ahead = words[(*block[:2], step + 2, at + vector * THREADS * 4)]
                T.evaluate(prefetch.hint(ahead, 1))
            for place, half in product(range(decoding.PLACES), range(2)):
                values = decoding.decoded(
                    lambda word: words[(*block, at + word)],
                    place, half, of_rows(pair * 2 + half), format,
                )  # fmt: skip
                with T.vectorized(T.int64(LANES)) as lane:
                    column = step * BLOCK_COLUMNS + place * LANES + lane
                    T.buffer_store(panel, values[lane], [0, half * 8 + pair, column])


def _decode_elements(whole: Product, scale: Any, panel: Any, top: Any) -> None:
    """Rows that follow the product's last one repeat it."""
    spec, k, lanes = whole.spec, whole.x.shape[1], 2 * whole.lanes
    with T.serial(T.int64(PANEL_ROWS)) as i, opaque_block("row"):
        (row,) = kept(T.min(top + i, whole.first + whole.columns - 1))

        def decode(start: Any, lane: Any) -> None:
            value = unscaled(whole.w, whole.expert, row, start + lane, spec)
            if spec.scaled:
                value *= scale[scale_place(whole.expert, row, start, spec)]
            T.buffer_store(panel, value, [0, i, start + lane])

        with T.serial(k // lanes) as vector:
            if whole.config.prefetch and not spec.sparse:
                T.evaluate(prefetch.hint(whole.w[whole.expert, row + 2, vector * lanes], 1))
            with (T.unroll if spec.sparse else T.vectorized)(T.int64(lanes)) as lane:
                decode(vector * lanes, lane)
        with T.serial(k // lanes * lanes, k) as column:
            decode(column, 0)
