"""A dense weight that is laid out once for its device's kernels."""

from typing import Any, Self

import torch
from torch import Tensor

from tuner.ops.core.dtypes import DTYPES, find_dtype
from tuner.ops.weights.prepacked import format as prepacked_format
from tuner.ops.weights.saved import SavedWeight, check_matrix
from tuner.ops.weights.sparse.patterns import DENSE

_SAVED_TYPES = ("bf16", "fp16", "fp8", "int8", "fp4", "fp32")  # numbered in files: only ever append


class PrepackedWeight(SavedWeight):
    """A weight [N, K] that `tuner.gemm` takes. `tuner.prepack` makes one.

    On a CPU it is in panels, and on a GPU, whose kernels want no more, it is a plain matrix. It is
    saved as the bytes of that matrix.
    """

    kind, version, pattern = "prepacked", 1, DENSE
    format: tuple[int, int, str]

    def __init__(self, w: Tensor) -> None:
        name = str(find_dtype(w.dtype))
        data = prepacked_format.pack(w, name) if w.is_cpu else _copy(w)
        vars(self).update(vars(self._of(data, *w.shape, name)))

    @classmethod
    def _of(cls, data: Tensor, *format: Any) -> Self:
        weight, (n, stored_k, name) = object.__new__(cls), format
        weight.data, weight.shape = data, torch.Size((n, stored_k))
        weight.dtype = DTYPES[name].torch
        weight._set_format(*format)
        return weight

    def to_dense(self) -> Tensor:
        """A copy of the weight that was packed."""
        return _copy(self._matrix())

    def _matrix(self) -> Tensor:
        data = self.data
        return prepacked_format.unpack(data, *self.shape) if data.dim() == 3 else data

    def _holding(self, data: Tensor) -> Self:
        return type(self)(super()._holding(data)._matrix())

    def _saved(self) -> tuple[list[int], Tensor]:
        n, stored_k, dtype = self.format
        return [n, stored_k, _SAVED_TYPES.index(dtype)], self.to_dense().flatten().view(torch.uint8)

    @classmethod
    def _loaded(cls, numbers: list[int], data: Tensor, name: str) -> Self | None:
        if len(numbers) != 3 or numbers[2] >= len(_SAVED_TYPES):
            return None
        n, stored_k, dtype = *numbers[:2], DTYPES[_SAVED_TYPES[numbers[2]]]
        if (data.dtype, data.shape) != (torch.uint8, (size := n * stored_k * dtype.itemsize,)):
            raise ValueError(
                f"{name} is {data.dtype} {list(data.shape)}; a {dtype.name} weight"
                f" [{n}, {stored_k}] needs torch.uint8 [{size}]"
            )
        return cls(_copy(data).view(dtype.torch).view(n, stored_k))

    def __repr__(self) -> str:
        return f"<PrepackedWeight {list(self.shape)} {self.format[2]} on {self.device}>"


def _copy(w: Tensor) -> Tensor:
    raw = w.view(torch.uint8) if w.itemsize == 1 else w  # torch cannot copy fp4
    return raw.new_empty(raw.shape).copy_(raw).view(w.dtype)


def prepack(w: Tensor | PrepackedWeight) -> PrepackedWeight:
    """Lay a copy of w [N, K] out once, so that no call of `tuner.gemm` has to."""
    if isinstance(w, PrepackedWeight):
        return w
    check_matrix(w)
    if find_dtype(w.dtype) not in _SAVED_TYPES:
        raise TypeError(f"w has dtype {w.dtype}; prepack takes {', '.join(_SAVED_TYPES)}")
    return PrepackedWeight(w.detach())
