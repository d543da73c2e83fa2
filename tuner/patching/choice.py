"""The modules that `include` and `exclude` choose."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

KINDS = ("linear", "norm", "mlp", "router", "experts", "attention")
Patterns = str | Iterable[str] | None


class Choice:
    def __init__(self, include: Patterns, exclude: Patterns, names: list[str]) -> None:
        self._include = None if include is None else self._read("include", include, names)
        self._exclude = self._read("exclude", exclude or (), names)

    def takes(self, name: str, *kinds: str) -> bool:
        def listed(patterns: list[str]) -> bool:
            return any(p in kinds if p in KINDS else _matches(name, p) for p in patterns)

        return (self._include is None or listed(self._include)) and not listed(self._exclude)

    def names(self, name: str) -> bool:
        """Whether `include` ends in this module's own name."""
        return any(f".{name}".endswith(f".{pattern}") for pattern in self._include or ())

    @staticmethod
    def _read(argument: str, given: Any, names: list[str]) -> list[str]:
        patterns = [*given] if isinstance(given, Iterable) and type(given) is not str else [given]
        for pattern in patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"{argument} takes strings, not {pattern!r}")
            if pattern not in KINDS and not any(_matches(name, pattern) for name in names):
                raise ValueError(
                    f"{argument} has {pattern!r}, which is no module of this model,"
                    f" and none of {', '.join(KINDS)}"
                )
        return patterns


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*") or fnmatchcase(name, pattern)
