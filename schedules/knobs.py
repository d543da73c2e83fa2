"""Configs, and the knobs that they set."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

KnobValue = bool | int | str


@dataclass(frozen=True)
class Knob:
    """One independent choice, with every value that it may take, in order."""

    name: str
    values: Sequence[KnobValue]

    def allows(self, value: object) -> bool:
        """Types count too: in a table from elsewhere, `true` and `1.0` are not 1."""
        return type(value) is type(self.values[0]) and value in self.values

    def parse(self, text: str) -> KnobValue:
        """Parse a value as listings spell it."""
        if isinstance(self.values, range):
            raise ValueError(f"knob {self.name} is chosen by a library, and cannot be set")
        spellings = {str(value).lower(): value for value in self.values}
        if text.lower() not in spellings:
            raise ValueError(f"knob {self.name} takes {', '.join(spellings)}, not {text!r}")
        return spellings[text.lower()]

    def neighbours(self, value: KnobValue) -> list[KnobValue]:
        """The values one step away; named choices are all one step apart."""
        at = self.values.index(value)
        return [
            other
            for index, other in enumerate(self.values)
            if other != value and (abs(index - at) == 1 or isinstance(value, str))
        ]

    @cached_property
    def mixes_powers(self) -> bool:
        """Whether it has many values, of which only some are powers of two."""
        listed = not isinstance(self.values, range) and len(self.values) > 4
        return listed and len(set(map(_is_power, self.values))) > 1

    def feature(self, value: KnobValue) -> float:
        """The value as the cost model sees it: sizes act by their ratios."""
        if isinstance(value, bool | str):
            return float(self.values.index(value))
        return math.log2(1 + value)


def knob(*values: KnobValue) -> Any:
    """Declare a field of a `Config` by the values that the search may give it."""
    return dataclasses.field(metadata={"values": values})


def numbered(limit: int, first: int = 0) -> Any:
    """Declare a field that a library numbers. Its template lists its own configs."""
    return dataclasses.field(metadata={"values": range(first, limit)})


@dataclass(frozen=True)
class Config:
    """A setting of a template's knobs. Subclasses add `knob` fields, and derive the rest."""

    @property
    def family(self) -> Hashable:
        """Configs of one family do the same work on the same units, so they slow down together."""
        return self

    @classmethod
    @cache
    def knobs(cls) -> tuple[Knob, ...]:
        return tuple(Knob(f.name, f.metadata["values"]) for f in dataclasses.fields(cls))

    @classmethod
    @cache
    def space(cls) -> tuple[Self, ...]:
        """Every combination of values, valid or not."""
        return tuple(itertools.starmap(cls, itertools.product(*(k.values for k in cls.knobs()))))

    @classmethod
    def from_json(cls, values: object) -> Self:
        """Check stored data against the knobs. Nothing else may turn data into a config."""
        names = [k.name for k in cls.knobs()]
        if not isinstance(values, dict) or values.keys() != set(names):
            raise ValueError(f"config {values!r} must set exactly: {', '.join(names) or 'nothing'}")
        for k in cls.knobs():
            if not k.allows(values[k.name]):
                raise ValueError(f"knob {k.name} is {values[k.name]!r}; it takes {k.values}")
        return cls(**values)

    def to_json(self) -> dict[str, KnobValue]:
        return {k.name: getattr(self, k.name) for k in self.knobs()}

    def changed(self, typed: Mapping[str, str]) -> Self:
        """Return a copy with the knobs that `typed` names set to the values spelled there."""
        changes = {k.name: k.parse(typed[k.name]) for k in self.knobs() if k.name in typed}
        return dataclasses.replace(self, **changes)

    def neighbours(self) -> list[Self]:
        """The configs that differ by one step of one knob, valid or not."""
        return [
            dataclasses.replace(self, **{k.name: value})
            for k in self.knobs()
            for value in k.neighbours(getattr(self, k.name))
        ]

    @cache  # noqa: B019 (a space's configs live as long as the process)
    def features(self) -> Mapping[str, float]:
        values = {k: getattr(self, k.name) for k in self.knobs()}
        return {k.name: k.feature(value) for k, value in values.items()} | {
            f"{k.name} is a power": float(_is_power(value))
            for k, value in values.items()
            if k.mixes_powers
        }


def _is_power(value: KnobValue) -> bool:
    """Whether it is a power of two, which hardware favours."""
    return isinstance(value, int) and not value & (value - 1)
