"""What a CPU or a GPU supplies to the lowering, and branches in the function being traced."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from tvm import tirx
from tvm.ir import Expr
from tvm.script import tirx as T

from tuner.ops.declared.nodes import Node
from tuner.schedules.generic.access import Vectors
from tuner.schedules.generic.kernels import Kernel
from tuner.schedules.generic.lowering.arithmetic import Arithmetic
from tuner.schedules.generic.lowering.operands import Operands

Lanes = Callable[[Expr, Expr], Expr]  # a value for each vector and each lane
PerVector = Callable[[Expr], Expr]


class Vectored(Protocol):
    """So many vectors, of which some may lie outside their row. None stands for inside."""

    @property
    def count(self) -> int: ...

    @property
    def lanes(self) -> int: ...

    @property
    def is_inside(self) -> Callable[[Expr], Expr | None]: ...


class Machine(Arithmetic, ABC):
    """Its offsets count elements."""

    aligns_vectors: bool
    scope: str  # of arrays that are to become registers

    def __init__(self, operands: Operands) -> None:
        self.operands = operands

    @abstractmethod
    def each_lane(self, lanes: int) -> AbstractContextManager[Expr]:
        """A loop over the lanes of a vector."""

    @abstractmethod
    def load(self, name: str, offset: Expr, is_inside: Expr | None = None) -> Expr:
        """The bits of one element. If it is not inside its row, it is not read and has any bits."""

    @abstractmethod
    def load_vectors(self, name: str, offsets: PerVector, tile: Vectored) -> Lanes:
        """Likewise for the elements of a tile's vectors."""

    @abstractmethod
    def load_spans(self, name: str, offsets: PerVector, tile: Vectored, step: int) -> Lanes:
        """Likewise for runs of elements, each of which holds a vector's lanes `step` apart."""

    @abstractmethod
    def store_vector(self, name: str, offset: Expr, values: PerVector, lanes: int) -> None:
        """Round and store the lanes' values, side by side."""

    def suited(
        self, kernels: Sequence[Kernel], lanes: int, size_of: Callable[[Node], Expr] | None = None
    ) -> tuple[Vectors, Expr]:
        """The kernels' vectors, and a test of whether the sizes suit them."""
        sizes = frozenset[Node]().union(
            *map(Vectors(lanes, self.aligns_vectors).multiples, kernels)
        )
        passes = (each for kernel in kernels for each in kernel.passes)
        size_of = size_of or self.operands.size
        tests = [size_of(size) % lanes == 0 for size in sorted(sizes, key=repr)]
        tests += [size_of(each.axes[-1].args[0]) >= lanes for each in passes if each.axes]
        return Vectors(lanes, self.aligns_vectors, sizes), tirx.all(T.bool(True), *tests)


def either(test: Expr, first: Callable[[], None], second: Callable[[], None]) -> None:
    """Trace both sides of a branch, unless its test is a constant."""
    if isinstance(test, tirx.IntImm):
        (first if test.value else second)()
        return
    with T.If(test):
        with T.Then():
            first()
        with T.Else():
            second()


@contextmanager
def only_if(test: Expr) -> Iterator[None]:
    with T.If(test), T.Then():
        yield
