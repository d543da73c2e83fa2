"""In TIR: which sequence a task of the declared attention belongs to, and where its tensors are."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.attention.cache import Cache
from tuner.ops.attention.mask import Mask
from tuner.ops.attention.paged import BATCH_BITS
from tuner.ops.attention.tiling import Tiling
from tuner.ops.core.workload import Workload
from tuner.ops.tir.blocks import block_buffer
from tuner.ops.tir.parameters import parameter, size_vars


def strided(name: str, shape: Sequence[Any], dtype: str) -> tirx.Buffer:
    """A parameter of which only the last dimension must be contiguous."""
    strides = size_vars(*(f"{name}_stride{axis}" for axis in range(len(shape) - 1)))
    return parameter(name, [T.cast(size, "int64") for size in shape], dtype, [*strides, T.int64(1)])


class Contiguous:
    """After `seek`, it stands for one task: the rows from `top` on, of a sequence and a KV head."""

    def __init__(self, workload: Workload, tiling: Tiling) -> None:
        self.workload, self.tiling, self.cache = workload, tiling, Cache.of(workload)
        self.mask = Mask.of(workload, T.min, T.max)
        self.size = dict(zip(workload.shape, size_vars(*workload.shape), strict=True))
        self.heads, self.kv_heads = self.size["heads"], self.size["kv_heads"]
        self.group, self.given = self.heads // self.kv_heads, dict[str, Any]()

    @property
    def tasks(self) -> Any:
        tiles = self.tiling.row_tiles(self.heads, self.kv_heads, self.size["queries"])
        return self.size["batch"] * self.kv_heads * tiles

    @property
    def keys(self) -> Any:
        return self.size["keys"]

    def declare(self) -> None:
        """Add its tensors to the function that is being traced."""
        batch, heads, kv_heads, queries, keys, _ = self.size.values()
        given, cache, options = self.given, self.cache, self.workload.options
        for name, dim in (("q", cache.dim), ("out", cache.v_dim)):
            given[name] = strided(name, (batch, heads, queries, dim), self.workload.dtype)
        for name, dim in (("k", cache.dim), ("v", cache.v_dim)):
            given[name] = strided(name, (batch, kv_heads, keys, dim), cache.dtype)
        for name in filter(options.get, ("kv_starts", "kv_lens")):
            given[name] = parameter(name, (batch,), "int32")
        if "key_mask" in options:
            given["key_mask"] = parameter("key_mask", (batch, keys), "uint8")

    def seek(self, task: Any) -> None:
        self.queries = self.size["queries"]
        tiles = self.tiling.row_tiles(self.heads, self.kv_heads, self.queries)
        group = T.truncdiv(task, tiles)
        self.batch = T.truncdiv(group, self.kv_heads)
        self.kv_head = group - self.batch * self.kv_heads
        self.top = (task - group * tiles) * self.tiling.tile_rows
        bounds = (
            T.cast(self.given[name][self.batch], "int64") if name in self.given else None
            for name in ("kv_starts", "kv_lens")
        )
        self.valid = self.mask.valid(self.keys, *bounds)

    def row(self, head: Any, query: Any) -> tuple[Any, ...]:
        """The indices of a row of q, or of the result."""
        return self.batch, head, query

    def stored(self, name: str, key: Any, column: Any) -> Any:
        """An element of k or of v."""
        return self.given[name][self.batch, self.kv_head, key, column]


class Paged(Contiguous):
    """Sequence b has the tiles from `first row // tile_rows + b` on, which leaves room for all.

    So a task finds its sequence by bisection. One more sequence has the tokens that are left over.
    """

    @property
    def is_ragged(self) -> bool:
        return "q_starts" in self.workload.options

    @property
    def tasks(self) -> Any:
        batch, tokens = self.size["batch"], self.size["tokens"]
        if self.is_ragged:
            return (self.group * tokens // self.tiling.tile_rows + batch + 1) * self.kv_heads
        return batch * self.tiling.row_tiles(self.heads, self.kv_heads, 1) * self.kv_heads

    @property
    def keys(self) -> Any:
        return self.size["keys"] * self.cache.page  # that variable is the block table's width

    def declare(self) -> None:
        batch, tokens, heads, kv_heads, pages, width, _ = self.size.values()
        given, cache = self.given, self.cache
        for name, dim in (("q", cache.dim), ("out", cache.v_dim)):
            given[name] = strided(name, (tokens, heads, dim), self.workload.dtype)
        for own in cache.paged_operands(pages, kv_heads):
            given[own.name] = strided(own.name, own.shape, own.dtype)
        given["block_table"] = strided("block_table", (batch, width), "int32")
        given["kv_lens"] = parameter("kv_lens", (batch,), "int32")
        if self.is_ragged:
            given["q_starts"] = parameter("q_starts", size_vars("starts"), "int32")

    def seek(self, task: Any) -> None:
        tile, batch = T.truncdiv(task, self.kv_heads), self.size["batch"]
        self.kv_head = task - tile * self.kv_heads
        if not self.is_ragged:
            tiles = self.tiling.row_tiles(self.heads, self.kv_heads, 1)
            self.first_token = self.batch = T.truncdiv(tile, tiles)
            self.queries, self.top = T.int64(1), (tile - self.batch * tiles) * self.tiling.tile_rows
            self.valid = self.mask.valid(self.keys, None, self._length())
            return
        found = block_buffer("int64", 5, scope="local")
        T.buffer_store(found, T.int64(0), [0])
        with T.serial(BATCH_BITS) as bit:
            later = T.min(found[0] + (T.int64(1) << T.cast(BATCH_BITS - 1 - bit, "int64")), batch)
            T.buffer_store(found, T.Select(self._first_tile(later) <= tile, later, found[0]), [0])
        own, self.batch = found[0], T.min(found[0], batch - 1)
        queries = self._start(own + 1) - self._start(own)
        top = T.max(tile - self._first_tile(own), 0) * self.tiling.tile_rows
        has_keys = T.And(own < batch, top < self.group * queries)
        values = self._start(own), queries, top, T.Select(has_keys, self._length(), T.int64(0))
        for at, value in enumerate(values, 1):
            T.buffer_store(found, value, [at])
        self.first_token, self.queries, self.top = found[1], found[2], found[3]
        self.valid = self.mask.valid(self.keys, None, found[4])

    def _length(self) -> Any:
        return T.cast(self.given["kv_lens"][self.batch], "int64")

    def _start(self, sequence: Any) -> Any:
        batch, tokens = self.size["batch"], self.size["tokens"]
        given = T.cast(self.given["q_starts"][T.min(sequence, batch)], "int64")
        inside = T.Select(sequence > batch, tokens, T.min(T.max(given, 0), tokens))
        return T.Select(sequence == 0, T.int64(0), inside)

    def _first_tile(self, sequence: Any) -> Any:
        return T.truncdiv(self.group * self._start(sequence), self.tiling.tile_rows) + sequence

    def row(self, head: Any, query: Any) -> tuple[Any, ...]:
        return T.max(self.first_token + query, 0), head

    def stored(self, name: str, key: Any, column: Any) -> Any:
        bits = self.cache.page.bit_length() - 1
        entry = T.cast(self.given["block_table"][self.batch, key >> bits], "int64")
        page = T.min(T.max(entry, 0), self.size["pages"] - 1)
        return self.given[f"{name}_cache"][page, key & self.cache.page - 1, self.kv_head, column]
