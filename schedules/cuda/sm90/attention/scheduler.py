"""Attention's parameters, and the tile scheduler that deals tasks to its persistent blocks."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops import Workload
from tuner.ops.attention.mask import Mask
from tuner.ops.attention.variant import Variant
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.cuda.ptx.arithmetic import in_registers
from tuner.schedules.cuda.ptx.memory import View
from tuner.schedules.cuda.signature import argument, scratch_argument, size
from tuner.schedules.cuda.sm90.attention.config import AttentionConfig, Heads


class Problem:
    """The head size and the group are fixed. Other sizes, and all strides, are run-time values."""

    plan_words = 0  # at the start of scratch
    may_idle = False

    def __init__(self, config: AttentionConfig, workload: Workload, sms: int) -> None:
        self.config, self.dtype, self.options = config, workload.dtype, workload.options
        self.heads, self.mask = Heads.of(workload), Mask.of(workload, T.min, T.max)
        self.batch, self.head_count = size("batch"), size("heads")
        self.variant, self.kv_heads = Variant.of(workload), size("kv_heads")
        # Of P and v. fp8 becomes fp16 in one instruction, and bf16 in four.
        self.pv_dtype = "fp16" if self.heads.is_fp8 else self.dtype
        self.has_lengths = "kv_lens" in self.options
        self.queries, self.keys = size("queries"), size("keys")
        self.tile_queries = config.tile_queries(self.heads)
        self.tiles = T.truncdiv(self.queries - 1, self.tile_queries) + 1
        self.packed_groups = T.truncdiv(self.head_count, self.heads.packed)  # in each sequence
        self.tasks = self.batch * self.packed_groups * self.tiles * config.splits
        self.blocks = T.min(self.tasks, sms)

    def declare(self) -> None:
        """Add the parameters to the function that is being traced."""
        self.declare_operands()
        self.given = {
            own.name: argument(own.name, own.shape, own.dtype, align=DTYPES[own.dtype].itemsize)
            for own in self.variant.operands(self.head_count, self.kv_heads)
        }
        self.scratch = scratch_argument()

    def declare_operands(self) -> None:
        rows = self.batch, self.head_count, self.queries
        cache, dim, v_dim = (self.batch, self.kv_heads, self.keys), self.heads.dim, self.heads.v_dim
        self.q, self.k = self.strided("q", *rows, dim), self.strided("k", *cache, dim)
        self.v, self.out = self.strided("v", *cache, v_dim), self.strided("out", *rows, v_dim)
        names = "kv_starts", "kv_lens"
        self.bounds = {name: argument(name, (self.batch,), "int32", align=4) for name in names}
        self.key_mask = argument("key_mask", (self.batch, self.keys), "uint8", align=1)

    def strided(self, name: str, *shape: Expr) -> Buffer:
        strides = [*(size(f"{name}_stride{axis}") for axis in range(len(shape) - 1)), 1]
        dtype = self.dtype if name in ("q", "out") else self.variant.cache.dtype
        return argument(name, shape, dtype, strides)

    def parts(self) -> tuple[View, View]:
        """View the scratch: each part's accumulators, and then its maximum and its total."""
        count = self.batch * self.head_count * self.queries * self.config.splits
        dim = self.heads.v_dim
        return View.of_words(self.scratch, 0, dim), View.of_words(self.scratch, count * dim, 2)

    def new_task(self) -> "Task":
        return Task(self)

    def rounds(self, block: Expr) -> Expr:
        """Count the tasks that a block runs."""
        return self.dealt(block, self.tasks)

    def dealt(self, block: Expr, tasks: Expr) -> Expr:
        whole = T.truncdiv(tasks, self.blocks)
        return whole + T.cast(self.task(block, whole) < tasks, "int32")

    def task(self, block: Expr, iteration: Expr) -> Expr:
        """Every other round is dealt backwards, which evens out tasks that grow shorter."""
        place = T.Select(iteration % 2 == 0, block, self.blocks - 1 - block)
        return iteration * self.blocks + place


@T.meta_class
class Task:
    """A work tile: queries of some packed heads, and keys `first` to `end` in `steps` tiles.

    A task that has no keys still takes one step, in which they are all masked.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.queries, self.is_part = problem, problem.queries, True
        self.batch, self.head, self.query, self.split = (T.local_scalar("int32") for _ in range(4))
        self.start, self.length = (T.local_scalar("int32") for _ in range(2))  # the valid keys
        self.first, self.end, self.steps = (T.local_scalar("int32") for _ in range(3))

    @T.inline
    def seek(self, block: Expr, iteration: Expr) -> None:
        io, config = T.meta_var((self.problem, self.problem.config))
        index: T.int32 = io.task(block, iteration)
        self.split = T.truncmod(index, config.splits)
        index = T.truncdiv(index, config.splits)
        section: T.int32 = T.truncdiv(index, io.tiles * config.section) * config.section
        index -= section * io.tiles
        groups_left = T.meta_var(io.batch * io.packed_groups - section)
        width = T.meta_var(T.min(groups_left, config.section) if config.section > 1 else 1)
        self.query = (io.tiles - 1 - T.truncdiv(index, width)) * io.tile_queries
        group: T.int32 = section + T.truncmod(index, width)
        self.batch = T.truncdiv(group, io.packed_groups)
        self.head = (group - self.batch * io.packed_groups) * io.heads.packed

        valid = T.meta_var(io.mask.valid(io.keys, *map(self._bound, io.bounds)))
        self.start = valid[0]
        self.length = valid[1]
        self.first = self.seen(0)[0]
        self.end = self.seen(io.tile_queries - 1)[1]
        if config.splits > 1:
            span: T.int32 = T.truncdiv(self._steps() - 1, config.splits) + 1
            self.first = self.first + self.split * span * config.tile_keys
            self.end = T.min(self.first + span * config.tile_keys, self.end)
        self.steps = self._steps()

    def seen(self, query: Expr) -> tuple[Expr, Expr]:
        """The range of keys that a query of the tile attends to."""
        return self.problem.mask.seen(self.query + query, self.queries, (self.start, self.length))

    def row(self, head: Expr, member: Expr) -> list[Expr]:
        """The indices, in q and in the result, of a head and a query of the tile."""
        return [self.batch, head, self.query + member]

    def part(self, row: Expr, place: list[Expr]) -> Expr:
        """Where split-KV keeps a row of the tile, whose indices are `place`."""
        io = self.problem
        whole = (place[0] * io.head_count + place[1]) * io.queries + place[2]
        return in_registers([whole], "int32")[0] * io.config.splits + self.split

    def key(self, step: Expr) -> Expr:
        return self.first + step * self.problem.config.tile_keys

    def has_bound(self, name: str) -> bool:
        return name in self.problem.options

    def _steps(self) -> Expr:
        return T.truncdiv(T.max(self.end - self.first - 1, 0), self.problem.config.tile_keys) + 1

    def _bound(self, name: str) -> Expr | None:
        """Load in PTX, or the compiler may move the load above the wait for the previous kernel."""
        if not self.has_bound(name):
            return None
        value = T.alloc_local((1,), "int32")
        T.evaluate(T.ptx["ld.global.b32"](value[0], self.problem.bounds[name].ptr_to([self.batch])))
        return value[0]
