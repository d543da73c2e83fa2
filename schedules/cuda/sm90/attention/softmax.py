"""Softmax on a consumer's registers. A thread has a part of two rows, eight apart."""

import math

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.attention.modifiers import modified
from tuner.schedules.cuda.ptx import arithmetic
from tuner.schedules.cuda.ptx.memory import address, load_values
from tuner.schedules.cuda.ptx.shuffles import ALL_LANES, warp_reduce
from tuner.schedules.cuda.sm90.attention.scheduler import Problem, Task

# `score * rate - largest * rate` is one instruction, but keeps the second product's rounding error.
# Up to this exponent that is far below the weights' own.
_MOST_FUSED = 1024
_LEAST_FOLDED = 2.0**-64  # of the scales of k that join the rate, which must stay above zero


def rate_of(io: Problem, scale: Expr) -> Expr:
    """The factor that turns a difference of scores into an exponent of two.

    Scores are scaled only here, unless a variant must see them scaled.
    """
    rate = T.float32(math.log2(math.e))
    return rate if io.variant.changes_scores else scale * rate


def sink_weight(io: Problem, head: Expr, largest: Expr, scale: Expr) -> Expr:
    """What a head's sink adds to the total of a row with this maximum."""
    dtype = str(io.variant.sinks)
    sink = arithmetic.to_float(load_values(io.given["sinks"].ptr_to([head]), 1, dtype)[0], dtype)
    unscaled = sink if io.variant.changes_scores else _quotient(sink, scale)
    return arithmetic.exp2((unscaled - largest) * rate_of(io, scale))


def _quotient(a: Expr, b: Expr) -> Expr:
    """An exact division calls a routine, around which ptxas spills."""
    return a * arithmetic.instruction("rcp.approx.ftz.f32", b)


@T.meta_class
class Softmax:
    """`largest` starts finite, so that a row of masked scores gets weights of zero."""

    def __init__(self, problem: Problem, scale: Expr, thread: Expr) -> None:
        self.io, self.scale, self.thread = problem, scale, thread
        self.rate = rate_of(problem, scale)
        self.count = problem.config.tile_keys // 2
        self.used = self.count // 2 * problem.heads.halves
        self.scores = T.alloc_local((1, self.count), "float32")
        self.weights = T.alloc_local((self.count // 2,), "uint32")  # P, as wgmma takes it
        self.largest, self.totals, self.factors = (T.alloc_local((2,), "float32") for _ in range(3))
        self.lows, self.highs = (T.alloc_local((2,), "int32") for _ in range(2))
        self.flags = T.alloc_local((-(-self.count // 16),), "uint32")  # of the key mask
        if problem.variant.score_mod:  # the tile's first head and position, and a zero
            self.origin = T.alloc_local((3,), "int32")
        self.scales = {
            name: T.alloc_local((1,), "float32") for name, _ in problem.variant.cache.scales
        }
        self.folded = None  # the part of k's scale that is in the rate, and not in the scores
        if "k_scale" in self.scales and not problem.variant.changes_scores:
            k_scale = self.scales["k_scale"][0]
            self.folded = T.Select(k_scale > _LEAST_FOLDED, k_scale, T.float32(1))
            self.rate *= self.folded

    def row(self, half: Expr) -> Expr:
        """The row, within the tile, of one of this thread's two halves."""
        return self.thread // 32 * 16 + self.thread % 32 // 4 + 8 * half

    def _used(self, index: Expr) -> Expr:
        """The place of a score, given its index among those that are used."""
        return index if self.used == self.count else index // 2 * 4 + index % 2

    @T.inline
    def start(self, task: Task) -> None:
        for half in T.unroll(2):
            low, high = T.meta_var(task.seen(self.row(half) // self.io.heads.packed))
            self.lows[half] = low
            self.highs[half] = T.min(high, task.end)
            self.largest[half] = T.min_value("float32")
            self.totals[half] = T.float32(0)
        if self.io.variant.score_mod is not None:
            self.origin[0] = task.head
            self.origin[1] = task.length - task.queries + task.query
            self.origin[2] = arithmetic.opaque(T.int32(0))
        self._load_scales(task.head // self.io.heads.group)

    def _load_scales(self, kv_head: Expr) -> None:
        for name, is_by_head in self.io.variant.cache.scales:
            source = self.io.given[name].ptr_to([kv_head if is_by_head else 0])
            T.evaluate(T.ptx["ld.global.f32"](self.scales[name][0], source))

    @T.inline
    def _scale_scores(self) -> None:
        if True if self.folded is None else self.folded != self.scales["k_scale"][0]:
            for s in T.unroll(self.count):
                self.scores[0, s] *= self.scales["k_scale"][0]

    @T.inline
    def finish(self, acc: Buffer) -> None:
        """Bring an fp8 cache's scales into the maxima and the accumulators."""
        if self.folded is not None:
            for half in T.unroll(2):
                self.largest[half] *= self.folded
        if "v_scale" in self.scales:
            for s in T.unroll(acc.shape[1]):
                acc[0, s] *= self.scales["v_scale"][0]

    def _modified(self, key: Expr, s: Expr) -> Expr:
        io, places = self.io, []
        if io.variant.score_mod:
            row, own = self.row(s // 2 % 2), key + self.thread % 4 * 2 + s // 4 * 8 + s % 2
            packed = io.heads.packed
            places = [self.origin[0] + row % packed, self.origin[1] + row // packed, own]

        def entry(head: Expr, column: Expr) -> Expr:
            """The zero keeps this load below the wait for the previous kernel."""
            return io.given["score_table"][head, column + self.origin[2]]

        score = self.scores[0, s] * self.scale
        return modified(
            io.variant, entry, io.head_count, score, *places, exp=arithmetic.exp, div=_quotient
        )

    @T.inline
    def fetch(self, task: Task, key: Expr) -> None:
        """Start loading any key mask of the tile that starts at this key, a byte for each lane."""
        if "key_mask" in self.io.options:
            for i in T.unroll(self.flags.shape[0]):
                own = T.meta_var(T.min(key + 32 * i + self.thread % 32, self.io.keys - 1))
                T.ptx["ld.global.b8"](self.flags[i], address(self.io.key_mask, task.batch, own))

    @T.inline
    def _mask_keys(self) -> None:
        shown: T.uint32 = T.uint32(ALL_LANES)
        for i in T.unroll(self.flags.shape[0]):
            self.flags[i] = T.cuda.ballot_sync(ALL_LANES, self.flags[i] & T.uint32(255) != 0)
            shown &= self.flags[i]
        if shown != T.uint32(ALL_LANES):
            for s in T.unroll(self.count):
                bit = T.meta_var(T.cast(s // 4 % 4 * 8 + s % 2 + self.thread % 4 * 2, "uint32"))
                seen = T.meta_var(self.flags[s // 16] >> bit & T.uint32(1) != 0)
                self.scores[0, s] = T.Select(seen, self.scores[0, s], T.float32(-math.inf))

    @T.inline
    def mask(self, key: Expr) -> None:
        """Mask the scores of the tile that starts at this key."""
        self.modify(key)
        self.mask_edges(key)

    @T.inline
    def modify(self, key: Expr) -> None:
        """Apply what may change any score of any tile."""
        if "k_scale" in self.scales:
            self._scale_scores()
        if self.io.variant.changes_scores:
            for s in T.unroll(self.count):
                self.scores[0, s] = self._modified(key, s)
        if "key_mask" in self.io.options:
            self._mask_keys()

    def is_at_edge(self, key: Expr) -> Expr:
        """Whether a row's range of keys starts or ends in the tile. In most tiles none does."""
        before = key < self.lows[1] if self.io.mask.window > 0 else False
        return T.Or(before, key + 2 * self.count > self.highs[0])

    @T.inline
    def mask_edges(self, key: Expr) -> None:
        if self.is_at_edge(key):
            own: T.int32 = key + self.thread % 4 * 2
            for s in T.unroll(self.count):
                half, column = T.meta_var((s // 2 % 2, s // 4 * 8 + s % 2))
                low = T.meta_var(self.lows[half] - own)
                after = T.meta_var(column >= low if self.io.mask.window > 0 else True)
                seen = T.meta_var(T.And(after, column < self.highs[half] - own))
                self.scores[0, s] = T.Select(seen, self.scores[0, s], T.float32(-math.inf))

    @T.inline
    def update_max(self) -> None:
        """Fold this thread's scores into its running maxima."""
        for i in T.unroll(self.used):
            s = T.meta_var(self._used(i))
            self.largest[s // 2 % 2] = T.max(self.largest[s // 2 % 2], self.scores[0, s])

    def reduce_max(self) -> None:
        warp_reduce(self.largest, 4, T.max)

    @T.inline
    def exponentiate(self) -> None:
        offsets = T.alloc_local((2,), "float32")
        self.find_offsets(offsets)
        self.subtract_large(offsets)
        self.weigh(offsets)

    @T.inline
    def find_offsets(self, offsets: Buffer) -> None:
        for half in T.unroll(2):
            offsets[half] = self.largest[half] * self.rate

    def has_large(self, offsets: Buffer) -> Expr:
        return T.Or(*(T.abs(offsets[at]) > _MOST_FUSED for at in (0, self.io.heads.halves - 1)))

    @T.inline
    def subtract_large(self, offsets: Buffer) -> None:
        """Each row chooses its own rounding, since the other may be padding that holds anything."""
        if self.has_large(offsets):
            for half in T.unroll(self.io.heads.halves):
                is_large = T.meta_var(T.abs(offsets[half]) > _MOST_FUSED)
                first: T.float32 = T.Select(is_large, self.largest[half], T.float32(0))
                offsets[half] = T.Select(is_large, T.float32(0), offsets[half])
                for i in T.unroll(self.count // 2):
                    self.scores[0, i // 2 * 4 + 2 * half + i % 2] -= first

    @T.inline
    def weigh(self, offsets: Buffer) -> None:
        for i in T.unroll(self.used):
            s = T.meta_var(self._used(i))
            self.scores[0, s] = arithmetic.exp2(self.scores[0, s] * self.rate - offsets[s // 2 % 2])
            self.totals[s // 2 % 2] += self.scores[0, s]

    @T.inline
    def update(self, key: Expr) -> None:
        """Do one step of online softmax. The accumulators must then be multiplied by `factors`."""
        self.mask(key)
        self.raise_max()
        self.exponentiate()

    @T.inline
    def raise_max(self) -> None:
        """Bring the maxima and the totals up to this tile's scores, and set `factors`."""
        for half in T.unroll(2):
            self.factors[half] = self.largest[half]
        self.update_max()
        self.reduce_max()
        for half in T.unroll(2):
            change = T.meta_var(self.factors[half] - self.largest[half])
            self.factors[half] = arithmetic.exp2(change * self.rate)
            self.totals[half] *= self.factors[half]

    @T.inline
    def pack(self) -> None:
        """Round the scores into `weights`. The previous PV product must have finished."""
        for i in T.unroll(self.count // 2):
            low, high = T.meta_var([self.scores[0, 2 * i + j] for j in range(2)])
            pair = T.meta_var((T.reinterpret("uint32", low), T.reinterpret("uint32", high)))
            arithmetic.round_pair(self.weights[i], *pair, self.io.pv_dtype)
            if i % 2 == 1 if self.used < self.count else False:
                self.weights[i] = T.uint32(0)
