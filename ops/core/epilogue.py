"""An epilogue turns a product's accumulators into its result, in steps that are written once.

A step is arithmetic on whatever it is given: torch's tensors in the reference, and TIR in the
declaration and in every kernel. Its operand is declared, so that no kernel names one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tuner.ops.core.activations import activated

if TYPE_CHECKING:
    from torch import Tensor

V = TypeVar("V")


class Per(Enum):
    """What an operand has one value for."""

    ROW = auto()
    COLUMN = auto()
    ELEMENT = auto()


class InputNorm(NamedTuple):
    """An RMS norm of x, whose factor comes before the steps. Its weight is the operand `gain`."""

    eps: float
    plus_one: bool


@dataclass(frozen=True)
class Step:
    """`compute(activate, *values, *operand)` gives the new value, or a tuple of them.

    A step that `takes` two gets a pair of neighbouring columns, and its operand's two values.
    """

    name: str  # also that of its operand
    compute: Callable[..., Any]
    per: Per | None = None  # None if it has no operand
    dtype: str = "fp32"  # of the operand
    may_be_scalar: bool = False  # whether one value may stand for all of the operand's
    takes: int = 1
    gives: int = 1


@dataclass(frozen=True)
class Epilogue:
    """Each `span` neighbouring columns of accumulators become `results` columns of the result."""

    steps: tuple[Step, ...]
    out_dtype: str

    @property
    def span(self) -> int:
        return max((step.takes for step in self.steps), default=1)

    @property
    def results(self) -> int:
        return self._columns_after(self.steps)

    @property
    def names(self) -> set[str]:
        return {step.name for step in self.steps}

    def operands(self, per: Per | None = None) -> list[Step]:
        """The steps that have an operand, or one of this kind."""
        return [step for step in self.steps if step.per and per in (None, step.per)]

    def without(self, *names: str) -> Epilogue:
        """What is left to do after a library has applied these first steps."""
        return replace(self, steps=tuple(step for step in self.steps if step.name not in names))

    def narrowed(self, columns: Any, step: Step | None = None) -> Any:
        """What so many columns of accumulators have become in the result, or by this step."""
        before = self.steps if step is None else self.steps[: self.steps.index(step)]
        return columns if self._columns_after(before) == self.span else columns // self.span

    def apply(
        self, values: Sequence[V], read: Callable[[Step, int], V], activate: Callable[[V, str], V]
    ) -> list[V]:
        """Finish `span` neighbouring accumulators.

        `read(step, at)` gives the step's operand for the column `at` among those that are left.
        """
        values = list(values)
        for step in self.steps:
            operand = [read(step, at) for at in range(len(values))] if step.per else []
            if step.takes > 1:
                values = list(step.compute(activate, *values, *operand))
            else:
                values = [
                    step.compute(activate, value, *operand[at : at + 1])
                    for at, value in enumerate(values)
                ]
        return values

    def in_torch(self, accumulators: Tensor, given: Mapping[str, Any]) -> Tensor:
        """The result for a matrix of accumulators, not yet rounded."""
        import torch

        def read(step: Step, at: int) -> Tensor:
            operand: Tensor = given[step.name]
            if step.per == Per.ROW or (step.may_be_scalar and operand.numel() == 1):
                return operand.reshape(-1, 1)
            rows = 1 if step.per == Per.COLUMN else accumulators.shape[0]
            matrix = operand.reshape(rows, self.narrowed(accumulators.shape[1], step))
            return matrix[:, at :: self.narrowed(self.span, step)]

        columns = [accumulators[:, at :: self.span] for at in range(self.span) if self.span > 1]
        results = self.apply(columns or [accumulators], read, activated)
        return results[0] if len(results) == 1 else torch.stack(results, -1).flatten(1)

    def _columns_after(self, steps: Sequence[Step]) -> int:
        return min((step.gives for step in steps if step.takes > 1), default=self.span)
