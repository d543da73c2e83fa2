"""Fused kernels as loops over rows, with each access reduced to an offset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tuner.ops.declared.graph import Graph, Parameter, Stage
from tuner.ops.declared.nodes import (
    TRUE,
    ZERO,
    Node,
    axis,
    call,
    product,
    rewritten,
    substituted,
    walk,
)

Assignments = tuple[tuple[Node, Node], ...]  # each a load, and the value that it is to have


@dataclass(frozen=True)
class Pass:
    """A loop over one row, with vectors along its last axis. It has no axes if it stores a number.

    It reduces its `totals`, which stay in registers, and does its `stores`.
    """

    axes: tuple[Node, ...]
    totals: Assignments = ()
    stores: Assignments = ()
    guard: Node = TRUE  # where it stores, since a row's last group may be short

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Both sides of every assignment."""
        return sum(self.totals + self.stores, ())


@dataclass(frozen=True)
class Kernel:
    """Each load here has one index: its offset from the start of its tensor."""

    rows: tuple[Node, ...]
    passes: tuple[Pass, ...]

    @property
    def is_map(self) -> bool:
        """Whether a row's elements are independent too."""
        return not any(each.totals for each in self.passes)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(node for each in self.passes for node in each.nodes)


@dataclass(frozen=True)
class Fusion:
    kernels: tuple[Kernel, ...]
    temporaries: tuple[Parameter, ...]  # what one kernel leaves for another, in scratch
    is_one_launch: bool = False  # whether no kernel reads what another writes


def fusion_of(graph: Graph, kernels: Sequence[Kernel], stored: Sequence[Stage]) -> Fusion:
    """The kernels still index their tensors by dimension. The `stored` stages go to scratch."""
    temporaries = tuple(
        Parameter(stage.name, "fp32" if stage.body.kind == "float" else "int64", stage.shape)
        for stage in stored
    )
    tensors = {own.name: own for own in (*graph.inputs, *graph.results, *temporaries)}
    return Fusion(tuple(_collapsed(_flat(kernel, tensors)) for kernel in kernels), temporaries)


def _flat(kernel: Kernel, tensors: Mapping[str, Parameter]) -> Kernel:
    def by_offset(old: Node, new: Node) -> Node:
        if old.op != "load" or old.tag not in tensors:
            return new
        offset, own = ZERO, tensors[old.tag]
        for at, index in enumerate(new.args):
            if own.strides:
                offset = call("add", offset, call("mul", index, own.strides[at]))
            else:
                offset = call("add", call("mul", offset, own.shape[at]), index)
        return Node("load", (offset,), old.tag, old.kind)

    def flat(pairs: Assignments) -> Assignments:
        return tuple((rewritten(to, by_offset), rewritten(value, by_offset)) for to, value in pairs)

    passes = (replace(p, totals=flat(p.totals), stores=flat(p.stores)) for p in kernel.passes)
    return Kernel(kernel.rows, tuple(passes))


def _collapsed(kernel: Kernel) -> Kernel:
    """A map that uses its axes only for one offset is a single row, whatever its width."""
    if not (kernel.is_map and kernel.rows):
        return kernel
    (only,) = kernel.passes
    whole = axis("whole", product(each.args[0] for each in (*kernel.rows, *only.axes)))
    renamed = {only.stores[0][0].args[0]: whole}
    stores = tuple((substituted(to, renamed), substituted(v, renamed)) for to, v in only.stores)
    is_plain = all(node.axes <= {whole} for pair in stores for node in pair)
    return Kernel((), (Pass((whole,), stores=stores),)) if is_plain else kernel


def extents(fusion: Fusion) -> list[Node]:
    """The ranges of all its loops and clamped indices. Kernels take none that is empty."""
    passes = [each for kernel in fusion.kernels for each in kernel.passes]
    nodes = walk(
        *(each for kernel in fusion.kernels for each in kernel.rows),
        *(node for each in passes for node in (*each.axes, *each.nodes)),
    )
    return [node.args[-1] for node in nodes if node.op in ("axis", "clamp")]
