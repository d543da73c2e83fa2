"""Leave the keys of transformers' continuous batching in their pages.

Its cache gathers all keys and values for each layer at each step. Here that is put off until
something other than our attention looks at them, which in most models is never.
"""

import inspect
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from tuner.ops.core import torch_internals
from tuner.patching.conditions import is_observed

_PAGED = "FullAttentionCacheAllocator"  # a window's pages are a ring, and MLA's hold no keys


class Gather:
    """The rows `index` of a cache of [slots, heads, dim], as [1, heads, rows, dim]."""

    def __init__(self, slots: Tensor, index: Tensor) -> None:
        self.slots, self.index = slots, index
        self.outline = slots[:1].expand(1, len(index), -1, -1).transpose(1, 2)  # has its shape

    @cached_property
    def result(self) -> Tensor:
        return self.slots.index_select(0, self.index)[None].transpose(1, 2)


class Ungathered(Tensor):
    """Any use of it, even of its shape, is a use of the gathered tensor."""

    pending: Gather

    @classmethod
    def of(cls, pending: Gather) -> Self:
        own = pending.outline.as_subclass(cls)
        own.pending = pending
        return own

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_internals.tree_map(gathered, (args, kwargs or {}))
        return function(*args, **kwargs)


def gathered(value: Any) -> Any:
    return value.pending.result if isinstance(value, Ungathered) else value


def pending_of(tensor: Tensor) -> Gather | None:
    """None once it is gathered, since the result may then have been written to."""
    is_pending = isinstance(tensor, Ungathered) and "result" not in vars(tensor.pending)
    return tensor.pending if is_pending else None  # type: ignore[attr-defined]


def outline(tensor: Tensor) -> Tensor:
    """A plain tensor with the same shape, type and device."""
    return pending.outline if (pending := pending_of(tensor)) else gathered(tensor)


def put_off_gathers(configs: Container[int]) -> None:
    """For the models whose configs have these ids. An older transformers has another `update`."""
    update = PagedAttentionCache.update
    if update.__module__ != __name__ and "kwargs" in inspect.signature(update).parameters:
        PagedAttentionCache.update = _putting_off(update, configs)


def _putting_off(stock: Callable[..., Any], configs: Container[int]) -> Any:
    def update(
        cache: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
    ) -> Any:
        given = cache, key_states, value_states, layer_idx
        if _is_compiled() or id(cache.config) not in configs or is_observed():
            return stock(*given, kwargs)
        allocator, indices = cache.layer_to_allocator[layer_idx], kwargs["read_index"]
        is_paged = type(allocator).__name__ == _PAGED and kwargs.get("block_table") is None
        if not is_paged or not len(index := indices[allocator.index]):
            return stock(*given, kwargs)
        kwargs["read_index"] = [own[:0] for own in indices]  # so that it only writes
        stock(*given, kwargs)
        kwargs["read_index"] = indices
        pages = allocator.get_cache_for_block_table(layer_idx)
        # Each layer's view starts further on. With the last one's size, all have one workload.
        count = len(allocator.get_cache_for_block_table(allocator.layer_indices[-1])[0])
        return tuple(Ungathered.of(Gather(own[:count].flatten(0, 1), index)) for own in pages)

    return update


def _is_compiled() -> bool:
    """Dynamo may have left this frame out, and still compile the caller's next lines."""
    return torch.compiler.is_dynamo_compiling() or torch_internals.frame_callback() is not None
