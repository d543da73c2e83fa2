"""What dispatch knows of any weight that is not a plain tensor."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_LOCK = threading.Lock()
# By the id of a weight's `data`, which is all of it that a compiled graph holds: how a layout was
# made, the version of `data` then, and the layout. None once it has been dropped.
_DERIVED: dict[int, tuple[Derivation, int, Tensor] | None] = {}


@dataclass(frozen=True)
class Derivation:
    """How to make a layout that a kernel prefers from a weight's saved form."""

    name: str  # two of one name make the same bytes
    make: Callable[[Tensor], Tensor] = field(compare=False)


class PackedWeight:
    """It stands for a dense matrix of `shape` and `dtype`; `data` is its one saved form."""

    data: Tensor
    shape: torch.Size
    dtype: torch.dtype
    format: Hashable  # all that decides how `data` is read
    pattern: str  # the workload's sparsity
    requires_grad = False
    packing: str  # its kind and format, as the custom ops take them

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes of the saved form, and of any layout that a kernel has derived from it."""
        kept = _DERIVED.get(id(self.data))
        return self.data.nbytes + (kept[2].nbytes if kept else 0)

    @property
    def is_watched(self) -> bool:
        """Whether every write to `data` would be noticed, so that a copy may stand for it.

        Another tensor on its memory can be written unseen, and a graph replays with no check.
        """
        import torch

        from tuner.ops.core.torch_internals import is_only_user

        data = self.data
        if data.is_inference() or (data.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return is_only_user(data)

    def derived(self, derivation: Derivation) -> Tensor:
        """Get a derived layout, remade after `data` is written. Only the latest one is kept."""
        key, made_from = id(self.data), (derivation, self.data._version)
        if (kept := _DERIVED.get(key)) and kept[:2] == made_from:
            return kept[2]
        import torch

        with _LOCK:
            if key not in _DERIVED:
                weakref.finalize(self.data, _DERIVED.pop, key, None)
            if not (kept := _DERIVED.get(key)) or kept[:2] != made_from:
                kept = *made_from, derivation.make(self.data)
                if self.data.is_cuda:  # the next call may be on another stream
                    torch.cuda.current_stream(self.device).synchronize()
                _DERIVED[key] = kept
        return kept[2]

    def shared(self) -> Tensor:
        """Hand `data` out. No derived layout is trusted until the receiver has released it."""
        if id(self.data) in _DERIVED:
            _DERIVED[id(self.data)] = None
        return self.data.detach()
