"""The packed weights of many experts, in one tensor."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.saved import SavedWeight, in_place
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.ops.weights.sparse.weight import SparseWeight

Matrix = LowBitWeight | SparseWeight
_KINDS: tuple[type[Matrix], ...] = (LowBitWeight, SparseWeight)  # numbered in files: only append


class ExpertsWeight(SavedWeight):
    """A weight [E, N, K], which `tuner.moe` and `tuner.grouped_gemm` take.

    `tuner.quantize` and `tuner.sparsify` make one. `w[e]` is a low-bit or a 2:4 matrix.
    """

    kind, version = "experts", 1

    def __init__(self, data: Tensor, like: Matrix) -> None:
        """Each expert's `data` has the format of `like`."""
        self.data, self.shape = data, torch.Size((len(data), *like.shape))
        self.dtype, self.pattern = like.dtype, like.pattern
        self.low_bit = getattr(like, "low_bit", None)
        self._kind, self._packing = _KINDS.index(type(like)), like.packing
        self._set_format(len(data), like.packing)

    @classmethod
    def stack(cls, matrices: Iterable[Matrix], count: int) -> Self:
        """Copy so many packed matrices into one weight. Only one of them is held at a time."""
        made = None
        for expert, own in enumerate(matrices):
            _check_stackable(own)
            if made is None:
                with torch.inference_mode(False):  # so that weights can be loaded into it later
                    made = cls(own.data.new_empty((count, *own.data.shape)), own)
            if own.packing != made._packing:
                raise ValueError(f"expert {expert} is {own}, and expert 0 is {made[0]}")
            made.data[expert] = own.data
        if made is None:
            raise ValueError("w has no experts")
        return made

    @classmethod
    def around(cls, data: Tensor, packing: str) -> Self:
        _, _, own = packing.split(" ", 2)
        (kind,) = (kind for kind in _KINDS if own.startswith(kind.kind))
        return cls(data, kind.around(data, own))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, experts: int | slice) -> Any:
        """One expert's matrix, or the weight of a run of experts. Nothing is copied."""
        if not isinstance(experts, slice):
            if not isinstance(experts, int | Integral):
                raise TypeError(f"experts take an int or a slice, not {type(experts).__name__}")
            return _KINDS[self._kind].around(self.data[experts], self._packing)
        if experts.step not in (None, 1) or not range(len(self))[experts]:
            raise ValueError(f"{experts} is no run of the {len(self)} experts")
        return type(self)(self.data[experts], self[0])

    def joined(self, count: int) -> Self:
        """With each so many matrices as one, whose rows follow each other in whole blocks."""
        kind, n, rest = self._packing.split(" ", 2)
        data = self.data.unflatten(0, (-1, count)).flatten(1, 2)
        return self.around(data, f"{self.kind} {len(data)} {kind} {int(n) * count} {rest}")

    def to_dense(self) -> Tensor:
        """The values that a product multiplies x by."""
        return torch.stack([self[expert].to_dense() for expert in range(len(self))])

    def _saved(self) -> tuple[list[int], Tensor]:
        return [self._kind, *self[0].state_dict()["header"].tolist()], self.shared()

    @classmethod
    def _loaded(cls, numbers: list[int], data: Tensor, name: str) -> Self | None:
        if not numbers or numbers[0] >= len(_KINDS):
            return None
        if data.dim() != 4 or not len(data):
            raise ValueError(f"{name} is {list(data.shape)}; it must have blocks for each expert")
        first = {"header": torch.tensor(numbers[1:], device="cpu"), "data": data[0]}
        _check_stackable(like := _KINDS[numbers[0]].from_state_dict(first))
        return cls(in_place(data), like)

    def __repr__(self) -> str:
        about = repr(self[0]).partition("] ")[2]
        return f"<ExpertsWeight {list(self.shape)} {about}"


def _check_stackable(own: Matrix) -> None:
    if own.pattern not in (DENSE, "2:4"):
        raise ValueError(f"experts may be 2:4, but not {own.pattern}")
    if getattr(own, "order", None) is not None:
        raise ValueError("experts cannot have reordered groups")
