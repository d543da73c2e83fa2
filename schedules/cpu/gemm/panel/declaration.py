"""A dense GEMM in TensorIR, tile by tile, on 32-bit words: an fp32, two bf16 or four int8.

One operand is read in place. The other is turned into panels, unless it comes prepacked.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.gemm.declaration import Interleaved, later_parameters, rows_of_w, w_parameters
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import GemmSpec
from tuner.ops.tir.blocks import block_buffer, grid_block, opaque_block
from tuner.ops.tir.epilogue import store_results
from tuner.ops.tir.parameters import parameter, prim_func, size_vars
from tuner.ops.weights.ggml.formats import PANEL
from tuner.ops.weights.prepacked.format import per_word
from tuner.schedules.cpu.gemm.panel.blocking import Blocking
from tuner.schedules.cpu.gemm.panel.machine import Machine, RowOfTiles

_LINE = 16  # words in a line of the cache
# How many words ahead are fetched into L1: of a panel, of a row, and of panels that are read once.
_PANEL_AHEAD, _ROW_AHEAD, _STREAM_AHEAD = 16, 32, 512


def _nest(name: str, extents: tuple[Any, ...], write: Callable[..., Any]) -> None:
    """A block that stores what `write` returns: a buffer, a value and a place."""
    with grid_block(name, *extents) as place:
        T.buffer_store(*write(*place))


def _opaque(*values: Any) -> list[Any]:
    """Pass values through memory, or TVM would inline them in every index, which takes seconds."""
    kept = block_buffer("int64", len(values))
    with grid_block("keep", 1):
        for at, value in enumerate(values):
            T.buffer_store(kept, value, [at])
    return [T.Bind(kept[at]) for at in range(len(values))]


def declare(spec: GemmSpec, blocking: Blocking, machine: Machine) -> tirx.PrimFunc:
    """K must be whole words. Rows past an operand's end repeat its last."""
    m, k, stored_panels, stored_words = size_vars("m", "k", "panels", "words")
    n = rows_of_w(spec, "int64")
    across, along, lanes, tile_k = blocking.across, blocking.along, blocking.lanes, blocking.tile_k
    across_size, along_size = (m, n) if blocking.along_n else (n, m)
    words, vectors = k // per_word(spec.x_dtype), along.tile // lanes
    wide, epilogue = spec.acc_dtype, epilogue_of(spec)
    is_stream = spec.prepacked and across.most_tiles == 1  # each panel is read once
    unit = machine.matrix_unit
    flips = wide == "int32" and not unit
    flip = T.int32(-0x7F7F7F80 * flips)

    def as_words(operand: Any) -> Any:
        is_packed = len(operand.shape) == 3
        shape = (*operand.shape[:2], PANEL) if is_packed else (operand.shape[0], words)
        return T.decl_buffer(shape, "int32", operand.data, align=1)

    def prefetch(level: int, places: Iterable[Any]) -> None:
        if machine.prefetch:
            for place in places:
                is_either = isinstance(place, tirx.Select)  # in one of w's two parts
                for own in (place.true_value, place.false_value) if is_either else (place,):
                    machine.prefetch(own, level)

    def pack(source: Any, first: Any, tiles: Any, start: Any, depth: Any) -> Any:
        """Transpose rows into panels a square at a time, with zeros beyond K."""
        panels = block_buffer("int32", along.most_tiles, tile_k, along.tile)
        with grid_block("pack", tiles, vectors, T.ceildiv(depth, lanes)) as (column, vector, at):
            square = block_buffer("int32", lanes, lanes)

            def word(lane: Any, r: Any) -> Any:
                row = first + column * along.tile + vector * lanes + lane
                return source[T.min(row, along_size - 1), start + r]

            def gathered(lane: Any, r: Any) -> Any:
                inside = start + at * lanes + r < words
                return square, T.if_then_else(inside, word(lane, at * lanes + r), 0), [lane, r]

            def transposed(r: Any, lane: Any) -> Any:
                return panels, square[lane, r], [column, at * lanes + r, vector * lanes + lane]

            prefetch(2, (word(lane, at * lanes + 64) for lane in range(lanes)))
            _nest("gather", (lanes, lanes), gathered)
            _nest("transpose", (lanes, lanes), transposed)
        return panels

    def task(index: Any, x: Any, w: Any, given: dict[str, Any]) -> None:
        plain, source = (x, w) if blocking.along_n else (w, x)
        first_row, row_tiles, first, vector_tiles = _opaque(
            *across.share(across_size, index % across.tasks(across_size)),
            *along.share(along_size, index // across.tasks(across_size)),
        )
        # The lines that a tile fetches: of the next block's panels, and of the next rows.
        fetches, each = _opaque(
            T.ceildiv(along.tile, row_tiles), T.ceildiv(across.tile, vector_tiles)
        )
        acc = block_buffer(wide, across.most_tiles, along.most_tiles, across.tile, vectors, lanes)
        excess = block_buffer(wide, 1, along.most_tiles, 1, vectors, lanes)  # what `flip` has added

        def prepacked(vector: Any, r: Any, lane: Any) -> Any:
            at = first // lanes + vector
            panel = T.min(at // (PANEL // lanes), stored_panels - 1)
            return source[panel, r, at % (PANEL // lanes) * lanes + lane]

        def panel_word(column: Any, vector: Any, r: Any, lane: Any) -> Any:
            if panels is None:
                return prepacked(column * vectors + vector, start + r, lane)
            return panels[column, r, vector * lanes + lane]

        def multiply(
            name: str, into: Any, places: tuple[Any, Any], word: Callable[[Any, Any], Any]
        ) -> None:
            """Add this block of K to a row of tiles, loaded from one place and saved to another."""
            with grid_block(name, vector_tiles) as column:
                shape = into.shape[2:]
                tile = block_buffer(wide, *map(int, shape))

                def loaded(*at: Any) -> Any:
                    kept = into[(places[0], column, *at)]
                    return tile, T.if_then_else(start > 0, kept, T.cast(0, wide)), at

                def steps(part: str, first_word: Any, count: Any) -> None:
                    with T.serial(count) as step:
                        fetch_panel(column, first_word + step)
                        with grid_block(f"{name}_{part}", *shape) as (row, vector, lane):
                            r = first_word + T.axis.reduce(count, step, "int64")
                            total = tile[row, vector, lane]
                            with T.init():  # a line goes on from the last
                                T.buffer_store(tile, total, [row, vector, lane])
                            other = panel_word(column, vector, r, lane)
                            total = machine.multiply_add(total, word(row, r), other)
                            T.buffer_store(tile, total, [row, vector, lane])

                _nest(f"{name}_load", shape, loaded)
                with grid_block(f"{name}_line", depth // _LINE) as line:
                    if into is acc and machine.prefetch and not is_stream:
                        ahead = line * _LINE + _ROW_AHEAD
                        prefetch(1, (broadcast(row, ahead) for row in range(across.tile)))
                        fetch_next_block(column, line * _LINE)
                    steps("product", line * _LINE, T.int64(_LINE))
                with grid_block(f"{name}_end", 1):  # a reduction must be its scope's only writer
                    steps("rest", depth // _LINE * _LINE, depth % _LINE)
                _nest(f"{name}_save", shape, lambda *at: (into, tile[at], [places[1], column, *at]))

        def broadcast(row: Any, r: Any) -> Any:
            own = first_row + row_tile * across.tile + row
            return plain[T.min(own, across_size - 1), start + r]

        def fetch_panel(column: Any, r: Any) -> None:
            ahead = _STREAM_AHEAD // vectors if is_stream else _PANEL_AHEAD
            lines = range(0, vectors, _LINE // lanes)
            prefetch(1, (panel_word(column, vector, r + ahead, 0) for vector in lines))

        def on_matrix_unit(places: tuple[Any, Any]) -> RowOfTiles:
            def fetch(column: Any, r: Any) -> None:
                """The columns share out the next row of tiles."""
                fetch_next_block(column, r)
                with T.serial(T.min(each, across.tile - column * each)) as at:
                    prefetch(2, [broadcast(across.tile + column * each + at, r)])

            return RowOfTiles(
                vector_tiles, depth, start > 0, broadcast, panel_word,
                PANEL if spec.prepacked else along.tile, acc, places,
                fetch if machine.prefetch else None,
            )  # fmt: skip

        def fetch_next_block(column: Any, r: Any) -> None:
            """The rows of tiles share the next block out, since a burst of misses would stall."""
            # After the last block comes the next task's first.
            later = first + (column + T.Select(is_last, vector_tiles, T.int64(0))) * along.tile
            ahead = T.Select(is_last, T.int64(0), start + tile_k) + r
            with T.serial(T.min(fetches, along.tile - row_tile * fetches)) as at:
                j = later + row_tile * fetches + at
                place = (j // PANEL, ahead + j % PANEL, 0) if spec.prepacked else (j, ahead)
                prefetch(2, [source[place]])

        def finish(row_tiles: Any, place: Callable[[Any], tuple[Any, Any]]) -> None:
            """Write some rows of tiles. `place` gives one's number in the task, and in `acc`."""
            extents = row_tiles, across.tile, vector_tiles, vectors, lanes
            with grid_block("epilogue", *extents) as (at, row, column, vector, lane):
                row_tile, kept_at = place(at)
                i = first_row + row_tile * across.tile + row
                j = first + (column * vectors + vector) * lanes + lane
                y_row, y_column = (i, j) if blocking.along_n else (j, i)
                starts_span = [y_column % epilogue.span == 0] * (epilogue.span > 1)
                with T.If(tirx.all(i < across_size, j < along_size, *starts_span)), T.Then():
                    own = partial(accumulator, [kept_at, column, row, vector, lane])
                    store_results(epilogue, given, y_row, y_column // epilogue.span, own)

        def accumulator(first: list[Any], at: int) -> Any:
            """Read the accumulator that lies `at` columns of y after the `first`."""
            place = [*first]
            place[4 if blocking.along_n else 2] += at
            total = acc[tuple(place)]
            if flips:  # both may have wrapped around
                extra = excess[0, place[1], 0, place[3], place[4]]
                total = T.cast(T.cast(total, "uint32") - T.cast(extra, "uint32"), "int32")
            return total

        # TVM allocates a buffer around its uses, so without this each block would get new ones.
        for kept in (acc, excess)[: 1 + flips]:
            with grid_block("outlast", 1) as zero:
                T.buffer_store(kept, T.cast(0, wide), [zero] * 5)
        with grid_block("block", T.ceildiv(words, tile_k)) as block:
            start = block * tile_k
            depth, is_last = T.min(words - start, tile_k), start + tile_k >= words
            panels = None if spec.prepacked else pack(source, first, vector_tiles, start, depth)
            if flips:
                multiply("excess", excess, (0, 0), lambda *_: flip)
            with grid_block("row_tile", row_tiles) as row_tile:
                # Whole rows of y go out at once, through the first tiles' place, which is in cache.
                to = T.Select(is_last, T.int64(0), row_tile) if blocking.along_n else row_tile
                if unit:
                    unit.multiply(on_matrix_unit((row_tile, to)))
                else:
                    multiply("tile", acc, (row_tile, to), lambda row, r: broadcast(row, r) ^ flip)
                if blocking.along_n:
                    with T.If(is_last), T.Then():
                        finish(1, lambda _: (row_tile, 0))
        if not blocking.along_n:
            finish(row_tiles, lambda at: (at, at))

    w_shape: tuple[Any, ...] = (n, k)
    if spec.prepacked:
        w_shape = stored_panels, stored_words, PANEL * per_word(spec.x_dtype)

    @prim_func
    def main() -> None:
        x, parts = parameter("x", (m, k), spec.x_dtype), w_parameters(spec, w_shape, spec.w_dtype)
        given = later_parameters(spec, m, n)
        with opaque_block("root"):
            x, *parts = map(as_words, (x, *parts))
            w = Interleaved(parts) if parts[1:] else parts[0]
            with grid_block("task", across.tasks(across_size) * along.tasks(along_size)) as index:
                T.reads()
                T.writes(given["y"][0:m, 0 : given["y"].shape[1]])
                with unit.configured() if unit else nullcontext():
                    task(index, x, w, given)

    return main
