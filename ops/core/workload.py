"""A workload: an operator with its sizes, dtype, sparsity and options."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

OptionValue = bool | int | float | str
Options = Mapping[str, OptionValue]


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

    def resized(self, shape: Mapping[str, int]) -> Self:
        """The same workload with some sizes replaced."""
        return replace(self, sizes=tuple((name, shape.get(name, old)) for name, old in self.sizes))

    def to_json(self) -> dict[str, Any]:
        """The form that the database and JSON listings use."""
        names = "op", "shape", "dtype", "sparsity", "options"
        return {name: getattr(self, name) for name in names}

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
