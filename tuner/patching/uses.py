"""Find the linear layers whose parent reads their weights."""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def bypassed_children(parent: nn.Module) -> Iterator[nn.Module]:
    """Those that the parent's methods only ever name on the way to a weight or a bias."""
    return (child for child, uses in _uses(parent) if uses and uses <= {"weight", "bias"})


def read_children(parent: nn.Module) -> Iterator[nn.Module]:
    """Those whose weight the parent's methods name at all."""
    return (child for child, uses in _uses(parent) if "weight" in uses)


def _uses(parent: nn.Module) -> Iterator[tuple[nn.Module, set[str | None]]]:
    kind: type = type(parent)
    for name, child in parent.named_children():
        if isinstance(child, nn.Linear):
            yield child, _followers(kind, name)


@cache
def _followers(kind: type, child: str) -> set[str | None]:
    """The attributes that are read of a child. None stands for any other use, such as a call."""
    return {
        after.argval if after.opname in _LOADS else None
        for code in _methods(kind)
        if child in code.co_names
        for each, after in pairwise(dis.get_instructions(code))
        if each.opname in _LOADS and each.argval == child
    }


def _methods(kind: type) -> Iterator[CodeType]:
    """The code that may run in a forward pass."""
    for base in kind.__mro__:
        for name, value in vars(base).items():
            if isinstance(value, FunctionType) and "init" not in name and "reset" not in name:
                yield getattr(inspect.unwrap(value), "__code__", value.__code__)
