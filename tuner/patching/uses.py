"""Find the layers that are never called, because their parent reads their weights instead."""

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
    kind: type = type(parent)
    for name, child in parent.named_children():
        if isinstance(child, nn.Linear) and _only_reads_weights(kind, name):
            yield child


@cache
def _only_reads_weights(kind: type, child: str) -> bool:
    followers = [
        after.opname in _LOADS and after.argval in ("weight", "bias")
        for code in _methods(kind)
        if child in code.co_names
        for each, after in pairwise(dis.get_instructions(code))
        if each.opname in _LOADS and each.argval == child
    ]
    return bool(followers) and all(followers)


def _methods(kind: type) -> Iterator[CodeType]:
    """The code that may run in a forward pass."""
    for base in kind.__mro__:
        for name, value in vars(base).items():
            if isinstance(value, FunctionType) and "init" not in name and "reset" not in name:
                yield getattr(inspect.unwrap(value), "__code__", value.__code__)
