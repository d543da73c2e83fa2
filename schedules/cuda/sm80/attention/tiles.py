"""Tiles of q, k and v in shared memory: their copies, and the two products that read them."""

from collections.abc import Callable, Sequence
from itertools import product

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.common.tiling import ceil_div
from tuner.schedules.cuda.layouts import ROW_BYTES
from tuner.schedules.cuda.ptx import cp_async, mma
from tuner.schedules.cuda.ptx.arithmetic import from_fp8_pair, in_registers, opaque
from tuner.schedules.cuda.ptx.memory import row_address
from tuner.schedules.cuda.sm80.attention.config import FlashConfig
from tuner.schedules.cuda.sm80.attention.decoding import DecodingTask
from tuner.schedules.cuda.sm80.panels import CHUNK, CHUNKS, Panels, at_byte, swizzled
from tuner.schedules.cuda.sm90.attention.config import STRIP
from tuner.schedules.cuda.sm90.attention.paging import PagedTask
from tuner.schedules.cuda.sm90.attention.scheduler import Task
from tuner.schedules.device import Device

_LANES = CHUNK // 2  # values in a chunk
_Row = tuple[Sequence[Expr], Expr]  # its indices in a tensor, and whether it exists


class Tiles:
    """A slot has a tile of k and one of v. Whatever lies outside a task is copied as zeros."""

    def __init__(
        self, config: FlashConfig, task: Task, shared: Expr, thread: Expr, device: Device
    ) -> None:
        self._has_fp8 = device.has("fp8")
        self._config, self._task, self._io = config, task, task.problem
        self._shared, self._thread, lane = shared, thread, thread % 32
        heads, self._apart = task.problem.heads, config.threads // CHUNKS
        self._q = Panels(0, config.rows, heads.strips)
        self._k = Panels(self._q.end, config.tile_keys, heads.strips)
        self._v = Panels(self._k.end, config.tile_keys, heads.v_strips)
        self._own_k = opaque(swizzled(lane // 16 * 8 + lane % 8, lane // 8 % 2))
        self._own_v = opaque(swizzled(lane % 16, lane // 16))  # and in q
        self._own_copy = opaque(swizzled(self._row(0), thread % CHUNKS))
        self._parts = range(ceil_div(heads.dim, 16))
        self._kept: list[list[list[Expr]]] = []
        self._step = T.alloc_local((1,), "int32")
        self._pages = T.alloc_local((config.tile_keys // self._apart,), "int32")

    def copy_q(self) -> None:
        io, task = self._io, self._task

        def row(at: int) -> _Row:
            own = self._row(at)
            member = own // io.heads.packed
            exists = T.And(member < io.tile_queries, task.query + member < task.queries)
            return task.row(task.head + own % io.heads.packed, member), exists

        self._copy(self._q, self._shared, io.q, row)

    def seek(self, step: Expr) -> None:
        """Choose the tile of keys that is copied next, and start looking up its pages."""
        T.buffer_store(self._step, step, [0])
        if isinstance(self._task, PagedTask | DecodingTask):
            for at in range(int(self._pages.shape[0])):
                T.buffer_store(self._pages, self._task.page_of(self._key(at))[0], [at])

    def copy_k(self) -> None:
        self._copy(self._k, self._slot(self._step[0]), self._io.k, self._cached_row)
        cp_async.commit()

    def copy_v(self) -> None:
        self._copy(self._v, self._slot(self._step[0]), self._io.v, self._cached_row)
        cp_async.commit()

    def wait_for_k(self, step: Expr) -> None:
        self._wait(self._k, step, self._io.dtype)

    def wait_for_v(self, step: Expr) -> None:
        self._wait(self._v, step, self._io.pv_dtype)

    def keep_q(self) -> None:
        self._kept = [self._read_q(part) for part in self._parts]

    def multiply_qk(self, scores: Sequence[Buffer], step: Expr) -> None:
        """Set each of the warp's tiles of scores to `q @ k.T`."""
        slot = self._slot(step)
        for part in self._parts:
            qs = self._kept[part] if self._kept else self._read_q(part)
            with T.unroll(self._config.tile_keys // 16) as keys:
                k = _registers()
                self._k.read(k, slot, 16 * keys, self._own_k, 2 * part)
                for own, q in zip(scores, qs, strict=True):
                    _multiply(own, keys, q, k, part > 0, self._io.dtype)

    def multiply_pv(self, accs: Sequence[Buffer], weights: Sequence[Buffer], step: Expr) -> None:
        slot = self._slot(step)
        with T.unroll(self._config.tile_keys // 16) as keys:
            for part in range(ceil_div(self._io.heads.v_dim, 16)):
                v = _registers()
                self._v.read(v, slot, 16 * keys, self._own_v, 2 * part, transposed=True)
                for acc, own in zip(accs, weights, strict=True):
                    p = [own[4 * keys + at] for at in range(4)]
                    _multiply(acc, part, p, v, True, self._io.pv_dtype)

    def _wait(self, tile: Panels, step: Expr, dtype: str) -> None:
        """Eight codes of an fp8 cache land in the chunk that the same thread then fills."""
        cp_async.wait_for_own(self._config.stages - 2)
        tops = range(0, tile.rows, self._apart) if self._io.heads.is_fp8 else ()
        for top, strip in product(tops, range(tile.count)):
            place = tile.place(self._slot(step), strip, top, self._own_copy)
            pairs = in_registers([0] * 4, "uint16")
            T.evaluate(T.ptx["ld.shared.v4.b16"](*pairs, place))
            words = [from_fp8_pair(pair, dtype, self._has_fp8) for pair in pairs]
            T.evaluate(T.ptx["st.shared.v4.b32"](place, *words))
        T.evaluate(T.cuda.cta_sync())

    def _read_q(self, part: int) -> list[list[Expr]]:
        """16 columns of each of the warp's tiles of rows."""
        qs = [_registers() for _ in range(self._config.row_tiles)]
        first = at_byte(self._shared, self._thread // 32 * 16 * len(qs) * ROW_BYTES)
        for at, q in enumerate(qs):
            self._q.read(q, first, 16 * at, self._own_v, 2 * part)
        return qs

    def _slot(self, step: Expr) -> Expr:
        index = T.truncmod(step, self._config.stages // 2)
        return at_byte(self._shared, index * (self._v.end - self._q.end))

    def _row(self, at: int) -> Expr:
        return self._thread // CHUNKS + at * self._apart

    def _key(self, at: int) -> Expr:
        return self._task.key(self._step[0]) + self._row(at)

    def _cached_row(self, at: int) -> _Row:
        io, task, key = self._io, self._task, self._key(at)
        head, exists = T.truncdiv(task.head, io.heads.group), key < T.min(task.end, task.length)
        if not isinstance(task, PagedTask | DecodingTask):
            return (task.batch, head, key), exists
        page = self._pages[at]
        is_known = T.cast(page, "uint32") < T.cast(io.k.shape[0], "uint32")
        return (page, T.truncmod(key, io.variant.cache.page), head), T.And(exists, is_known)

    def _copy(self, tile: Panels, slot: Expr, tensor: Buffer, row: Callable[[int], _Row]) -> None:
        chunk, width = self._thread % CHUNKS, int(tensor.shape[-1])
        nbytes = _LANES * tensor.dtype.bits // 8
        for at in range(tile.rows // self._apart):
            indices, exists = row(at)
            (start,) = in_registers([row_address(tensor, *indices) + chunk * nbytes], "int64")
            for strip in range(tile.count):
                left = width - strip * STRIP
                is_inside = exists if left >= STRIP else T.And(exists, chunk * _LANES < left)
                to = tile.place(slot, strip, at * self._apart, self._own_copy)
                source = T.reinterpret("handle", start + CHUNKS * nbytes * strip)
                cp_async.copy(to, source, is_inside, nbytes)


def _registers() -> list[Expr]:
    words = T.alloc_local((4,), "uint32")
    return [words[at] for at in range(4)]


def _multiply(
    sums: Buffer, part: Expr, a: list[Expr], b: list[Expr], adds: bool, dtype: str
) -> None:
    """Into 16 columns of the sums."""
    for half in range(2):
        four = [sums[0, 8 * part + 4 * half + at] for at in range(4)]
        start = four if adds else [T.float32(0)] * 4
        mma.multiply(four, a, b[2 * half : 2 * half + 2], start, dtype)
