"""Find out whether a tensor has been written to, without reading it.

A version counter would miss writes through `.data` or NumPy, and inference mode has none.
"""

import threading
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tuner.ops.core import torch_internals
from tuner.patching.conditions import Live

comptime = torch_internals.comptime()
_READS_NO_VALUES = {"size", "stride", "dim", "sym_size"}
_TRACED = threading.local()  # carries an answer from `comptime`, which returns nothing


class Seal(Live):
    """`now` is whether the tensor is as it was when it was sealed.

    Its storage is made copy-on-write, and torch ends that state at the first write by any route.
    Nothing shares the storage, so nothing is copied then. Memory that torch cannot treat so, such
    as pinned memory, always counts as written to.
    """

    def __init__(self, tensor: Tensor) -> None:
        with suppress(RuntimeError):
            torch_internals.make_copy_on_write(tensor)
        self._tensor, self._alias = weakref.ref(tensor), tensor.detach()

    def __next__(self) -> bool:
        tensor = self._tensor()
        return (
            tensor is not None
            and torch_internals.is_copy_on_write(tensor)
            and tensor.is_set_to(self._alias)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the tensor has no seal."""
        return type(None), ()


def is_untouched(tensor: Tensor, seal: Seal | None) -> bool:
    """Whether a tensor has the values that it was made with. One made in a graph has no seal."""
    if not torch.compiler.is_dynamo_compiling():
        return seal is not None and seal._tensor() is tensor and seal.now
    comptime(_inspect_graph)
    is_input, is_used = _inspected()
    return not is_used and (not is_input or (seal is not None and seal.now))


def _inspect_graph(context: Any) -> None:
    """A graph can only have written to a tensor if some operation has taken it, or an alias."""
    node = context.get_local("tensor").as_proxy().node
    value = node.meta["example_value"]
    aliases = [
        other
        for other in node.graph.find_nodes(op="placeholder")
        if isinstance(other.meta.get("example_value"), Tensor)
        and torch_internals.is_alias_of(other.meta["example_value"], value)
    ]
    targets = [user.target for each in (node, *aliases) for user in each.users]
    uses = {getattr(target, "__name__", target) for target in targets} - _READS_NO_VALUES
    _TRACED.answer = node.op == "placeholder", bool(uses)


@torch.compiler.assume_constant_result
def _inspected() -> tuple[bool, bool]:
    answer: tuple[bool, bool] = _TRACED.answer
    return answer
