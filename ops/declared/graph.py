"""A declaration as a graph: its parameters, and the stages that compute its results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuner.ops.declared.nodes import ZERO, Node, axes_of, loads, size_of, substituted

# A tensor's possible types.
STORED = ("fp32", "fp16", "bf16", "fp8", "int8", "uint8", "int32", "int64")


def kind_of(dtype: str) -> str:
    return "int" if "int" in dtype else "float"


@dataclass(frozen=True)
class Parameter:
    """A tensor or, with no shape, a number. A tensor of no dimensions has the shape (1,) here."""

    name: str
    dtype: str
    shape: tuple[Node, ...] = ()
    has_no_dimensions: bool = False
    strides: tuple[Node, ...] = ()  # none if it is contiguous; else each is one, or a run-time size

    def sized(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(size_of(extent, sizes) for extent in self.shape)


@dataclass(frozen=True)
class Stage:
    """A tensor whose element at `indices` is `body`. Only a whole body can be a reduction."""

    name: str
    shape: tuple[Node, ...]
    body: Node
    destination: tuple[Node, ...] = ()  # of a scattered result: the indices that are written

    @cached_property
    def indices(self) -> tuple[Node, ...]:
        return axes_of(self.shape)

    @property
    def axes(self) -> tuple[Node, ...]:
        return tuple(index for index in self.indices if index is not ZERO)

    @property
    def reduced(self) -> tuple[Node, ...]:
        return self.body.args[1:] if self.body.op == "reduce" else ()

    def at(self, indices: tuple[Node, ...]) -> Node:
        return substituted(self.body, dict(zip(self.indices, indices, strict=True)))

    def load(self) -> Node:
        return Node("load", self.destination or self.indices, self.name, self.body.kind)


@dataclass(frozen=True)
class Check:
    """`holds` must be true wherever all the `guards` may be, or else the `fault` applies."""

    holds: Node
    guards: tuple[Node, ...]
    fault: str


@dataclass(frozen=True, eq=False)
class Graph:
    """Each result is the stage of its name. `sizes` gives each size from the inputs' dimensions.

    There, the size named `x.1` is the second dimension of x.
    """

    inputs: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    stages: tuple[Stage, ...]  # each after those that it reads
    sizes: tuple[tuple[str, Node], ...]
    checks: tuple[Check, ...]

    @property
    def digests(self) -> list[object]:
        """All that says what it computes."""
        given = *self.inputs, *self.results
        parameters = [(p.name, p.dtype, repr(p.shape), repr(p.strides)) for p in given]
        return [*parameters, *((s.name, repr(s.shape), s.body.digest) for s in self.stages)]


def needed(stages: Sequence[Stage], results: Iterable[str]) -> tuple[Stage, ...]:
    """The stages that these results come from."""
    wanted = {*results}
    for stage in reversed(stages):
        if stage.name in wanted:
            wanted |= {load.tag for load in loads(stage.body)}
    return tuple(stage for stage in stages if stage.name in wanted)
