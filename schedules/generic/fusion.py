"""Group a graph's stages into kernels, each of which works on rows that are independent."""

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

from tuner.ops.declared.graph import Graph, Stage, needed
from tuner.ops.declared.inlining import inlined, reductions_and_results
from tuner.ops.declared.nodes import (
    ONE,
    TRUE,
    ZERO,
    Node,
    axes_of,
    axis,
    call,
    const,
    identity,
    loads,
    rewritten,
    substituted,
)  # fmt: skip
from tuner.schedules.generic.kernels import Fusion, Kernel, Pass, fusion_of

_SHORT = 15  # terms of a reduction that are not worth sharing out
_UNROLLED = 9  # the most that are written out
_PART_UNIT = 64  # the parts of a split reduction are multiples of it, and so of any vector


class _Part(NamedTuple):
    """What a stage does for one row."""

    to: Node
    value: Node
    axes: tuple[Node, ...]
    guard: Node = TRUE


@lru_cache(256)
def by_rows(graph: Graph) -> Fusion | None:
    """One kernel, if every reduction is along the same rows and is read only within its row."""
    results = {result.name for result in graph.results}
    stages = reductions_and_results(graph.stages, results)
    totals = {stage.name: stage for stage in stages if stage.reduced}
    if not totals or len(totals) + len(results) < len(stages):
        return None
    rows = next(iter(totals.values())).axes
    parts = [*filter(None, (_whole(s, rows) or _grouped(s, rows, totals) for s in stages))]
    own = {total.load() for total in totals.values()}
    fits = (
        len(parts) == len(stages)
        and all(_is_along_row(stage) and stage.axes == rows for stage in totals.values())
        and all(load in own for part in parts for load in loads(part.value) if load.tag in totals)
    )
    return fusion_of(graph, [_row_kernel(rows, parts)], []) if fits else None


@lru_cache(256)
def side_by_side(graph: Graph) -> Fusion | None:
    """One launch for results that share no stage, such as the norms of q and of k."""
    stages = reductions_and_results(graph.stages, {result.name for result in graph.results})
    kernels, taken = list[Kernel](), 0
    for result in graph.results:
        own = needed(stages, [result.name])
        part, taken = replace(graph, results=(result,), stages=own), taken + len(own)
        fusion = by_rows(part) if own[1:] else by_stages(part, 1)
        if not fusion or fusion.temporaries or not fusion.kernels[0].rows:
            return None
        kernels += fusion.kernels
    fits = taken == len(stages) > len(kernels)
    return Fusion(tuple(kernels), (), is_one_launch=True) if fits else None


@lru_cache(256)
def by_stages(graph: Graph, splits: int) -> Fusion:
    """A kernel for each stage that must be stored. Long reductions are done in so many parts."""
    results = {result.name for result in graph.results}
    stages = reductions_and_results(graph.stages, results)
    stages = [part for stage in stages for part in _split(stage, splits)]

    def is_read_once(stage: Stage) -> bool:
        readers = [(other, load) for other in stages for load in loads(other.body)]
        own = [(other, load) for other, load in readers if load.tag == stage.name]
        is_once = len(own) == 1 and set(own[0][1].args) - {ZERO} == {
            *own[0][0].axes,
            *own[0][0].reduced,
        }
        return is_once and bool(stage.reduced) and not _is_along_row(stage)

    stages = inlined(stages, results, is_read_once)
    stages = [replace(stage, body=rewritten(stage.body, _unrolled)) for stage in stages]
    kernels: list[Kernel] = []
    for stage in stages:
        if _is_along_row(stage):
            total = replace(stage, name=f"{stage.name}.total")
            parts = (
                _Part(total.load(), total.body, total.reduced),
                _Part(stage.load(), total.load(), ()),
            )
            kernels.append(_row_kernel(stage.axes, parts))
            continue
        rows, own = stage.axes[:-1], Pass(stage.axes[-1:], stores=((stage.load(), stage.body),))
        last = kernels[-1].passes[0] if kernels and kernels[-1].rows == rows else Pass(())
        reads = {load.tag for load in loads(stage.body)}
        if (
            last.stores
            and last.axes == own.axes
            and not any(to.tag in reads for to, _ in last.stores)
        ):
            kernels.pop()
            own = replace(own, stores=last.stores + own.stores)
        kernels.append(Kernel(rows, (own,)))
    return fusion_of(graph, kernels, [stage for stage in stages if stage.name not in results])


def _unrolled(old: Node, new: Node) -> Node:
    """A reduction of a few terms, such as a pooling window, as their plain combination."""
    counts: list[Any] = (
        [each.args[0].tag for each in new.args[1:]] if old.op == "reduce" else [None]
    )
    if not (all(isinstance(count, int) for count in counts) and 0 < math.prod(counts) <= _UNROLLED):
        return new
    places = itertools.product(*(map(const, range(count)) for count in counts))
    terms = (substituted(new.args[0], dict(zip(new.args[1:], at, strict=True))) for at in places)
    return reduce(partial(call, new.tag), terms)


def _is_long(index: Node) -> bool:
    return index.args[0].op != "const" or index.args[0].tag > _SHORT


def _is_along_row(stage: Stage) -> bool:
    """Whether it is a long reduction of floats, with no better axis for vectors than its own."""
    if not (stage.reduced and stage.body.kind == "float" and _is_long(stage.reduced[-1])):
        return False
    contiguous = [load.args[-1].axes for load in loads(stage.body) if load.axes & {*stage.reduced}]
    along, across = (
        sum(set(a[-1:]) <= own for own in contiguous) for a in (stage.reduced, stage.axes)
    )
    return not stage.axes or along >= across


def _split(stage: Stage, parts: int) -> list[Stage]:
    """A reduction's parts along its first axis, and then their combination."""
    if parts == 1 or not (stage.reduced and _is_long(stage.reduced[0])):
        return [stage]
    (term, first, *others), combine, kind = stage.body.args, stage.body.tag, stage.body.kind
    extent, unit, shape = first.args[0], const(parts * _PART_UNIT), (const(parts), *stage.shape)
    length = call(
        "mul", call("add", call("floordiv", call("sub", extent, ONE), unit), ONE), const(_PART_UNIT)
    )
    (part, *indices), within = axes_of(shape), axis(f"{first.tag}.within", length)
    at = call("add", call("mul", part, length), within)
    places = dict(zip(stage.indices, indices, strict=True)) | {first: call("clamp", at, extent)}
    term = call(
        "select", call("lt", at, extent), substituted(term, places), identity(combine, kind)
    )
    pieces = Stage(
        f"{stage.name}.parts", shape, Node("reduce", (term, within, *others), combine, kind)
    )
    across = axis(f"{first.tag}.part", const(parts))
    each = Node("load", (across, *stage.indices), pieces.name, kind)
    return [pieces, replace(stage, body=Node("reduce", (each, across), combine, kind))]


def _whole(stage: Stage, rows: tuple[Node, ...]) -> _Part | None:
    if stage.axes[: len(rows)] != rows:
        return None
    return _Part(stage.load(), stage.body, stage.reduced or stage.axes[len(rows) :])


def _grouped(stage: Stage, rows: tuple[Node, ...], totals: Container[str]) -> _Part | None:
    """A result that reads the total of each column's group. The groups are then the rows.

    They cover its columns, or it would have been refused for reading out of bounds.
    """
    if stage.reduced or not (rows and stage.axes) or stage.axes[:-1] != rows[:-1]:
        return None
    column, width = stage.axes[-1], stage.axes[-1].args[0]
    indices = (index for load in loads(stage.body) if load.tag in totals for index in load.args)
    group = next((i for i in indices if i.op == "floordiv" and i.args[0] is column), None)
    if group is None or (size := group.args[1]).op != "const":
        return None
    within, is_whole = axis("within", size), call("mul", rows[-1].args[0], size) is width
    at = call("add", call("mul", rows[-1], size), within)
    places = {group: rows[-1], column: at if is_whole else call("clamp", at, width)}
    to, value = (substituted(node, places) for node in (stage.load(), stage.body))
    return _Part(to, value, (within,), TRUE if is_whole else call("lt", at, width))


def _row_kernel(rows: tuple[Node, ...], parts: Sequence[_Part]) -> Kernel:
    """Reductions that do not depend on each other share a pass, as do results of one shape.

    A result that needs no total is stored by the first pass, if that runs along it.
    """
    depths: dict[str, int] = {}
    passes: dict[tuple[float, tuple[Node, ...], Node], Pass] = {}
    for to, value, axes, guard in sorted(parts, key=lambda part: part.value.op != "reduce"):
        inner = axes_of((each.args[0] for each in axes), "j")
        renamed = partial(substituted, values=dict(zip(axes, inner, strict=True)))
        depth = 1 + max((depths.get(load.tag, 0) for load in loads(to, value)), default=0)
        key, pair = (depth, inner, renamed(guard)), (renamed(to), renamed(value))
        if value.op == "reduce":
            depths[to.tag], own = depth, passes.get(key, Pass(inner))
            passes[key] = replace(own, totals=(*own.totals, pair))
            continue
        place = key if depth == 1 and key in passes else (math.inf, *key[1:])
        own = passes.get(place, Pass(inner, guard=key[2]))
        passes[place] = replace(own, stores=(*own.stores, pair))
    return Kernel(rows, tuple(passes[key] for key in sorted(passes, key=lambda key: key[0])))
