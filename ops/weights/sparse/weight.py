"""A sparse weight as users hold it: made from a dense one, moved, saved and loaded."""

from typing import Self

import torch
from torch import Tensor

from tuner.ops.core.dtypes import DTYPES, find_dtype
from tuner.ops.gemm.options import SPARSE_DTYPES
from tuner.ops.weights.saved import SavedWeight, check_matrix, in_place
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS, parse_sparsity

_SAVED_TYPES = ("bf16", "fp16", "fp8", "int8", "fp4")  # numbered in files: only ever append


class SparseWeight(SavedWeight):
    """A weight [N, K] in 2:4 windows, which `tuner.gemm` takes. `tuner.sparsify` makes one."""

    kind, version = "sparse", 1
    format: tuple[int, int, str, str]

    def __init__(self, data: Tensor, n: int, k: int, dtype: str, pattern: str) -> None:
        self.data, self.pattern, self.dtype = data, pattern, DTYPES[dtype].torch
        self.shape = torch.Size((n, k // DTYPES[dtype].per_element))
        self._set_format(n, k, dtype, pattern)

    def to_dense(self) -> Tensor:
        """The weight that was packed. Every zero comes back positive."""
        n, k, dtype, pattern = self.format
        return sparse_format.unpack(self.data, n, k, dtype, PATTERNS[pattern])

    def _saved(self) -> tuple[list[int], Tensor]:
        n, k, dtype, pattern = self.format
        return [n, k, _SAVED_TYPES.index(dtype), PATTERNS[pattern].length], self.shared()

    @classmethod
    def _loaded(cls, numbers: list[int], data: Tensor, name: str) -> Self | None:
        names = {pattern.length: name for name, pattern in PATTERNS.items()}
        if len(numbers) != 4 or numbers[2] >= len(_SAVED_TYPES) or numbers[3] not in names:
            return None
        n, k, dtype, pattern = numbers[0], numbers[1], _SAVED_TYPES[numbers[2]], names[numbers[3]]
        if k % DTYPES[dtype].per_element:
            return None
        shape = sparse_format.packed_shape(n, k, dtype, PATTERNS[pattern])
        if (data.dtype, data.shape) != (torch.int8, shape):
            raise ValueError(
                f"{name} is {data.dtype} {list(data.shape)}; a {pattern} {dtype} weight"
                f" [{n}, {k}] needs torch.int8 {list(shape)}"
            )
        return cls(in_place(data), n, k, dtype, pattern)

    def __repr__(self) -> str:
        n, k, dtype, pattern = self.format
        return f"<SparseWeight [{n}, {k}] {dtype} {pattern} on {self.device}>"


def sparsify(w: Tensor, pattern: str, prune: bool = False) -> SparseWeight:
    check_matrix(w)
    dtype, name = find_dtype(w.dtype), parse_sparsity(pattern)
    if dtype is None or dtype not in SPARSE_DTYPES:
        raise TypeError(f"w has dtype {w.dtype}; sparsify takes {', '.join(SPARSE_DTYPES)}")
    if name == DENSE:
        raise ValueError(f"pattern is {pattern!r}; it must be {', '.join(PATTERNS)}")
    with torch.inference_mode(False):  # so that writes to it are counted
        data = sparse_format.pack(w.detach(), dtype, PATTERNS[name], bool(prune)).detach()
    return SparseWeight(data, len(w), w.shape[1] * DTYPES[dtype].per_element, dtype, name)
