"""A workload: an operator with its sizes, dtype, sparsity and options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

OptionValue = bool | int | float | str


@dataclass(frozen=True)
class Workload:
    """One problem to tune. Make it with `Operator.workload`, which gives the canonical form."""

    op: str
    sizes: tuple[tuple[str, int], ...]  # in the operator's order
    dtype: str  # of the activations
    sparsity: str = "dense"
    settings: tuple[tuple[str, OptionValue], ...] = ()  # sorted, with defaults left out

    @property
    def shape(self) -> dict[str, int]:
        return dict(self.sizes)

    @property
    def options(self) -> dict[str, OptionValue]:
        """The options that differ from their defaults."""
        return dict(self.settings)

    def resized(self, shape: Mapping[str, int]) -> Workload:
        """The same workload with some sizes replaced."""
        return replace(self, sizes=tuple((name, shape.get(name, old)) for name, old in self.sizes))

    def to_json(self) -> dict[str, Any]:
        """The form that the database and JSON listings use."""
        return {
            "op": self.op,
            "shape": self.shape,
            "dtype": self.dtype,
            "sparsity": self.sparsity,
            "options": self.options,
        }

    def __str__(self) -> str:
        words = [self.op, format_shape(self.shape), self.dtype]
        if self.sparsity != "dense":
            words.append(self.sparsity)
        return " ".join([*words, format_pairs(self.options)]).rstrip()


def format_shape(shape: Mapping[str, int]) -> str:
    """Sizes as `--shape` takes them."""
    return "x".join(map(str, shape.values()))


def format_pairs(pairs: Mapping[str, object], separator: str = " ") -> str:
    """Options or knobs as `name=value` words."""
    return separator.join(
        f"{name}={str(value).lower() if isinstance(value, bool) else value}"
        for name, value in pairs.items()
    )
