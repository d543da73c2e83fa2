"""The forms in which a serving engine runs a model's layers. They are listed only on request."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from tuner.ops import Workload, get_operator
from tuner.ops.attention.variant import variant_options
from tuner.workloads.entries import Entry
from tuner.workloads.models.calls import Call

_FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
_OUTPUTS = ("o", "down")  # the layers whose results join the residual
_BATCHES = (4, 64)  # whose records serve from 1 to 256 sequences
_CACHES = {"cuda": (8192, 32768), "cpu": (256, 2048)}  # the pages and the keys that are timed


def with_engine_forms(calls: Sequence[Call]) -> tuple[Call, ...]:
    """Add the fused form of separate layers, the parts of fused ones, and the residual sums."""
    products = {(_parents(c), c.name): c for c in calls if c.workload.op == "gemm"}
    listed: list[Call] = []
    for call in calls:
        others = _forms(call, products, calls) if call.workload.op == "gemm" else ()
        listed += call, *(replace(other, on_request=True) for other in others)
    return tuple(listed)


def _forms(
    call: Call, products: dict[tuple[tuple[str, ...], str], Call], calls: Sequence[Call]
) -> Iterator[Call]:
    (m, n, k), parents = call.workload.shape.values(), _parents(call)
    for name, parts in _FUSED.items():
        if call.name == parts[0]:
            # Its neighbours in the first block that has it.
            own = {
                other.name: other.workload.shape["n"]
                for (theirs, part), other in products.items()
                if part in parts and parents[0] in theirs and other.workload.shape["k"] == k
            }
            if len(own) == len(parts):
                yield _sibling(call, name, sum(own.values()))
        elif call.name == name:
            for part, size in zip(parts, _part_sizes(call, calls), strict=False):
                yield _sibling(call, part, size)
    if call.name in _OUTPUTS and not call.experts:
        yield Call(call.paths, get_operator("add").workload((m * n,), call.workload.dtype))


def _part_sizes(fused: Call, calls: Sequence[Call]) -> list[int]:
    """Divide a fused layer's rows. Those of q, k and v follow from the attention beside it."""
    if fused.name == "gate_up":
        return [fused.workload.shape["n"] // 2] * 2
    beside = (c for c in calls if c.workload.op == "attention" and _parents(fused)[0] in c.paths)
    shape = next((call.workload.shape for call in beside), None)
    return [shape[h] * shape["dim"] for h in ("heads", "kv_heads", "kv_heads")] if shape else []


def _parents(call: Call) -> tuple[str, ...]:
    return tuple(path.rpartition(".")[0] for path in call.paths)


def _sibling(call: Call, name: str, n: int) -> Call:
    paths = tuple(f"{parent}.{name}_proj" for parent in _parents(call))
    return replace(call, paths=paths, workload=call.workload.resized({"n": n}), stored=call.paths)


def paged_forms(attention: Workload, window: int | None, target: str) -> Iterator[Entry]:
    """Yield what a step calls in place of a causal attention, if its cache is paged."""
    batch, heads, kv_heads, queries, _, dim = attention.shape.values()
    paged, append = map(get_operator, ("paged_attention", "append_kv"))
    (pages, keys), tokens = _CACHES[target], batch * queries
    options = {**variant_options(attention), "causal": True, "window": window}
    rows = _serving(tokens, paged.reaches["tokens"])
    for sequences in (own for own in _BATCHES if own <= rows):
        shape: tuple[int, ...] = sequences, rows, heads, kv_heads, pages, keys, dim
        for is_ragged in {sequences < rows, True}:
            yield Entry(paged, shape, attention.dtype, {**options, "q_starts": is_ragged})
    shape = _serving(tokens, append.reaches["tokens"]), kv_heads, pages, dim
    yield Entry(append, shape, attention.dtype, {"v_dim": options.get("v_dim", 0)})


def _serving(size: int, reach: float) -> int:
    """Of the fewest sizes whose records serve every other, the one that serves this."""
    return next(own for power in count(1, 2) if size <= (own := int(reach**power)) * reach)
