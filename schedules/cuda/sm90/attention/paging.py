"""Paged attention's parameters, and the launch that divides its work on the device.

The tiles of queries of all sequences are laid end to end, each as long as its keys take, once for
each group of packed heads. With split-KV, every block takes an equal span of that line, as in
stream-K. A tile is cut where a span ends, so a block has at most two parts that are not whole.
For groups that go abreast, the line is padded to whole spans. Without split-KV, the blocks are
dealt whole tiles in turn, and those that run together share keys in L2.
"""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops import Workload
from tuner.schedules.cuda.ptx import pdl, shuffles
from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.signature import argument, size
from tuner.schedules.cuda.sm90.attention.config import (
    MOST_TILES,
    RECORD_WORDS,
    TILE_STEPS,
    AttentionConfig,
)
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task

_THREADS = 256
_LEAST_SPAN = 4 + TILE_STEPS  # in steps: a shorter part would cost more to combine


def load_int(source: Expr) -> Expr:
    """Load in PTX, or the compiler may move the load above the wait for the previous kernel."""
    return instruction("ld.global.b32", source, dtype="int32")


class PagedOperands(Problem):
    def __init__(self, config: AttentionConfig, workload: Workload, sms: int) -> None:
        super().__init__(config, workload, sms)
        self.tokens, self.width = size("tokens"), size("width")
        self.is_ragged, self.has_lengths = "q_starts" in self.options, True
        self.keys = self.width * self.variant.cache.page

    def declare_operands(self) -> None:
        cache, pages = self.variant.cache, (size("pages"), self.variant.cache.page, self.kv_heads)
        self.q = self.strided("q", self.tokens, self.head_count, cache.dim)
        self.out = self.strided("out", self.tokens, self.head_count, cache.v_dim)
        self.k = self.strided("k_cache", *pages, cache.dim)
        self.v = self.strided("v_cache", *pages, cache.v_dim)
        strides = [size("block_table_stride"), 1]
        self.table = argument("block_table", (self.batch, self.width), "int32", strides, align=4)
        self.kv_lens = argument("kv_lens", (self.batch,), "int32", align=4)
        self.q_starts = argument("q_starts", (size("starts"),), "int32", align=4)


class PagedProblem(PagedOperands):
    """Scratch has a record for each block, then one for each tile, and then the parts."""

    def __init__(self, config: AttentionConfig, workload: Workload, sms: int) -> None:
        super().__init__(config, workload, sms)
        self.blocks = sms * config.waves
        self.plan_words = (self.blocks + MOST_TILES) * RECORD_WORDS
        self.may_idle = config.may_idle(self.is_ragged)
        self.full_cost = config.step_cost(self.is_ragged, config.rows)
        self.box_keys = config.box_keys(self.variant.cache.page)

    def record(self, index: Expr, half: Expr = 0) -> Expr:
        return address(View.of_words(self.scratch, 0, RECORD_WORDS), index, 4 * half)

    def parts(self) -> tuple[View, View]:
        before, dim = self.plan_words, self.heads.v_dim
        after = before + 2 * self.blocks * self.config.rows * dim
        return View.of_words(self.scratch, before, dim), View.of_words(self.scratch, after, 2)

    def rounds(self, block: Expr) -> Expr:
        return load_int(self.record(block))

    def new_task(self) -> "PagedTask":
        return PagedTask(self)

    def first_token(self, sequence: Expr) -> Expr:
        """One more sequence has the tokens that are left over."""
        given = load_int(self.q_starts.ptr_to([T.min(sequence, self.batch)]))
        inside = T.Select(sequence > self.batch, self.tokens, T.min(T.max(given, 0), self.tokens))
        return T.Select(sequence == 0, 0, inside)

    def first_slot(self, sequence: Expr) -> Expr:
        """This leaves room for the tiles of the sequences before it, with no need to count them."""
        return T.truncdiv(self.first_token(sequence), self.tile_queries) + sequence


@T.meta_class
class PagedTask(Task):
    """`split` is its place among all parts, and `rank` that among its tile's `parts`."""

    problem: PagedProblem

    def __init__(self, problem: PagedProblem) -> None:
        super().__init__(problem)
        self.token, self.queries, self.is_part, self.rank, self.parts = (
            T.local_scalar("int32") for _ in range(5)
        )

    @property
    def rows(self) -> Expr:
        """Those of the tile that hold queries."""
        return (
            T.min(self.queries - self.query, self.problem.tile_queries) * self.problem.heads.packed
        )

    @property
    def cost(self) -> Expr:
        io = self.problem
        return io.config.step_cost(io.is_ragged, self.rows)

    @T.inline
    def seek(self, block: Expr, iteration: Expr) -> None:
        io, tile_keys = T.meta_var((self.problem, self.problem.config.tile_keys))
        own = T.alloc_local((6,), "int32")
        T.ptx["ld.global.v4.b32"](own[0], own[1], own[2], own[3], io.record(block))
        T.ptx["ld.global.b32"](own[4], io.record(block, 1))
        _, first, tiles, line, span, offset = T.meta_var([own[at] for at in range(6)])
        index: T.int32 = first + iteration
        if io.config.splits == 1:  # from the last, so that short tiles end the work
            index = io.packed_groups * tiles - 1 - io.task(block, iteration)
        group: T.int32 = T.truncdiv(index, tiles)
        tile: T.int32 = io.blocks + index - group * tiles
        T.ptx["ld.global.v4.b32"](offset, self.batch, self.token, self.queries, io.record(tile))
        T.ptx["ld.global.v4.b32"](self.query, self.length, self.first, self.end, io.record(tile, 1))
        self.head = group * io.heads.packed
        self.start = 0
        self.steps = self._steps()
        if io.config.splits > 1:
            before: T.int32 = block * span - (group * line + offset)
            cost: T.int32 = self.cost
            low: T.int32 = T.truncdiv(T.max(before, 0) + cost - 1, cost)
            high: T.int32 = T.min(T.truncdiv(before + span + cost - 1, cost), self.steps)
            self.is_part = T.cast(high - low < self.steps, "int32")
            self.split = 2 * block + T.cast(before <= 0, "int32")
            self.rank = T.truncdiv(T.max(before, 0) + span - 1, span)
            self.parts = self.rank + 1 + T.truncdiv((self.steps - 1) * cost - before, span)
            self.end = T.min(self.first + high * tile_keys, self.end)
            self.first = self.first + low * tile_keys
            self.steps = high - low

    @T.inline
    def find(self, slot: Expr) -> None:
        """Become the tile in this slot. If it is empty, `query` is past the sequence's last."""
        io = T.meta_var(self.problem)
        sequence: T.int32 = slot
        self.token = slot
        self.queries = T.cast(slot < io.batch, "int32")
        self.query = 0
        if io.is_ragged:
            sequence = 0
            bit: T.int32 = 1 << 31 - T.clz(io.batch)
            while bit > 0:
                later: T.int32 = T.min(sequence + bit, io.batch)
                sequence = T.Select(io.first_slot(later) <= slot, later, sequence)
                bit = bit >> 1
            self.token = io.first_token(sequence)
            self.queries = io.first_token(sequence + 1) - self.token
            self.query = (
                slot - T.truncdiv(self.token, io.tile_queries) - sequence
            ) * io.tile_queries
        self.batch = T.min(sequence, io.batch - 1)
        given = T.meta_var(
            T.Select(sequence < io.batch, load_int(io.kv_lens.ptr_to([self.batch])), 0)
        )
        self.start = 0
        self.length = io.mask.valid(io.keys, None, given)[1]
        self.first = self.seen(0)[0] // io.box_keys * io.box_keys
        self.end = self.seen(io.tile_queries - 1)[1]
        self.steps = self._steps()

    def row(self, head: Expr, member: Expr) -> list[Expr]:
        return [self.token + self.query + member, head]

    def part(self, row: Expr, place: list[Expr]) -> Expr:
        return self.split * self.problem.config.rows + row

    def page_of(self, key: Expr) -> tuple[Expr, Expr]:
        """The page and the slot of a box of keys. Past the sequence's end, its last box repeats."""
        io, page = self.problem, self.problem.variant.cache.page
        own = T.min(key, T.max(self.length - 1, 0) // io.box_keys * io.box_keys)
        return load_int(address(io.table, self.batch, own // page)), own % page


@T.inline
def _scan(values: Buffer, totals: Buffer, sums: Buffer, thread: Expr) -> None:
    """Make `values` the sums of `totals` and the earlier threads' values. Add all to `totals`."""
    other = T.alloc_local((1,), "int32")
    own = T.alloc_local((2,), "int32")
    for i in T.unroll(2):
        own[i] = values[i]
        for step in T.unroll(5):
            shuffles.from_lane(other[0], values[i], T.max(thread % 32 - (1 << step), 0))
            values[i] += T.Select(thread % 32 >= 1 << step, other[0], 0)
        if thread % 32 == 31:
            sums[i, thread // 32] = values[i]
    T.cuda.cta_sync()
    for i in T.unroll(2):
        values[i] += totals[i] - own[i]
        for warp in T.unroll(_THREADS // 32):
            values[i] += T.Select(warp < thread // 32, sums[i, warp], 0)
            totals[i] += sums[i, warp]
    T.cuda.cta_sync()


@T.inline
def _count_before(count: Expr, place: Expr, offsets: Buffer, tiles: Expr, line: Expr) -> None:
    """Count the tiles, of any group, that start before this place."""
    groups: T.int32 = T.truncdiv(place, T.max(line, 1))
    found: T.int32 = 0
    for bit in T.unroll(MOST_TILES.bit_length() - 1):
        more: T.int32 = T.min(found + (MOST_TILES >> bit + 1), tiles)
        if more > 0:
            found = T.Select(offsets[more - 1] < place - groups * line, more, found)
    T.buffer_store(count, groups * tiles + found, [0])


@T.inline
def plan(io: PagedProblem) -> None:
    """The first launch: one block writes the records."""
    with T.attr({"tirx.device_entry": True}):
        T.cta_id([1])
        thread = T.thread_id([_THREADS])
        pool = T.SMEMPool()
        offsets = pool.alloc((MOST_TILES,), "int32")
        sums = pool.alloc((2, _THREADS // 32), "int32")
        pool.commit()
        task = PagedTask(io)
        values = T.alloc_local((2,), "int32")
        totals = T.alloc_local((2,), "int32")
        tiles, line = T.meta_var((totals[0], totals[1]))
        totals[0] = 0
        totals[1] = 0
        gap = T.meta_var(
            (TILE_STEPS + 1) * io.full_cost
        )  # from a tile's last step to the next tile
        slots = T.meta_var(io.config.slots(io.heads, io.batch, io.tokens, io.is_ragged))
        pdl.wait_and_launch_dependents(io.config.early_start)
        for turn in T.serial(T.truncdiv(slots - 1, _THREADS) + 1, unroll=False):
            task.find(turn * _THREADS + thread)
            is_used: T.bool = T.And(task.query < task.queries, turn * _THREADS + thread < slots)
            values[0] = T.cast(is_used, "int32")
            values[1] = T.Select(is_used, (task.steps - 1) * task.cost + gap, 0)
            _scan(values, totals, sums, thread)
            if is_used:
                offsets[values[0]] = values[1]
                tile = T.meta_var(io.blocks + values[0])
                whose = T.meta_var((values[1], task.batch, task.token, task.queries))
                T.ptx["st.global.v4.b32"](io.record(tile), *whose)
                keys = T.meta_var((task.query, task.length, task.first, task.end))
                T.ptx["st.global.v4.b32"](io.record(tile, 1), *keys)
        T.cuda.cta_sync()
        is_abreast = T.meta_var(T.And(io.config.abreast, io.packed_groups <= io.blocks))
        sharers: T.int32 = io.blocks - T.Select(
            is_abreast, T.truncmod(io.blocks, io.packed_groups), 0
        )
        even: T.int32 = T.truncdiv(io.packed_groups * line + sharers - 1, sharers)
        span: T.int32 = T.max(even, _LEAST_SPAN * io.full_cost)
        used: T.int32 = line
        totals[1] = T.Select(is_abreast, T.truncdiv(line + span - 1, span) * span, line)
        first = T.alloc_local((1,), "int32")
        last = T.alloc_local((1,), "int32")
        for block in T.serial(thread, io.blocks, step=_THREADS, unroll=False):
            if io.config.splits > 1:  # from the first tile that has keys in the span
                _count_before(last, (block + 1) * span, offsets, tiles, line)
                _count_before(first, block * span + gap, offsets, tiles, line)
                first[0] -= 1
                if T.And(is_abreast, T.truncmod(block * span, T.max(line, 1)) + gap > used):
                    last[0] = 0  # the span starts after its group's last step
            else:
                first[0] = 0
                last[0] = io.dealt(block, io.packed_groups * tiles)
            count: T.int32 = T.max(T.min(last[0], io.packed_groups * tiles) - first[0], 0)
            rounds = T.meta_var(T.Select(tiles > 0, count, 0))
            T.ptx["st.global.v4.b32"](io.record(block), rounds, first[0], tiles, line)
            T.ptx["st.global.b32"](io.record(block, 1), span)
