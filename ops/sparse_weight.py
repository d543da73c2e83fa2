"""A sparse weight as users hold it: made from a dense one, moved, saved and loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tuner.ops import sparse_format
from tuner.ops.dtypes import DTYPES, find_dtype
from tuner.ops.gemm_options import SPARSE_DTYPES
from tuner.ops.packed import PackedWeight
from tuner.ops.patterns import DENSE, PATTERNS, parse_sparsity

FORMAT_VERSION = 1
_SAVED_TYPES = ("bf16", "fp16", "fp8", "int8", "fp4")  # numbered in files: only ever append


class SparseWeight(PackedWeight):
    """A weight [N, K] in 2:4 windows, which `tuner.gemm` takes. `tuner.sparsify` makes one."""

    __module__ = "tuner"  # the name that files hold

    def __init__(self, data: Tensor, n: int, k: int, dtype: str, pattern: str) -> None:
        self.data, self.pattern, self.dtype = data, pattern, DTYPES[dtype].torch
        self.shape = torch.Size((n, k // DTYPES[dtype].per_element))
        self.format: tuple[int, int, str, str] = (n, k, dtype, pattern)

    def to_dense(self) -> Tensor:
        """The weight that was packed. Every zero comes back positive."""
        n, k, dtype, pattern = self.format
        return sparse_format.unpack(self.data, n, k, dtype, PATTERNS[pattern])

    def to(self, device: str | torch.device | int, non_blocking: bool = False) -> SparseWeight:
        """The same weight on a device."""
        if isinstance(device, torch.dtype | Tensor):
            raise TypeError(f"to() takes a device, not {device!r}; sparsify a converted weight")
        data = self.data.to(device, non_blocking=non_blocking)
        return self if data is self.data else SparseWeight(data, *self.format)

    def cpu(self) -> SparseWeight:
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> SparseWeight:
        return self.to("cuda" if device is None else device)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain tensors, for safetensors and the like."""
        n, k, dtype, pattern = self.format
        header = [FORMAT_VERSION, n, k, _SAVED_TYPES.index(dtype), PATTERNS[pattern].length]
        return {f"{prefix}header": torch.tensor(header, device="cpu"), f"{prefix}data": self.data}

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> SparseWeight:
        """The weight that `state_dict` gave these for; other names are ignored."""
        header, data = (_entry(tensors, prefix + name) for name in ("header", "data"))
        described = _read_header(header)
        n, k, dtype, pattern = described
        shape = sparse_format.packed_shape(n, k, dtype, PATTERNS[pattern])
        if (data.dtype, data.shape) != (torch.int8, shape):
            raise ValueError(
                f"{prefix}data is {data.dtype} {list(data.shape)}; a {pattern} {dtype} weight"
                f" [{n}, {k}] needs torch.int8 {list(shape)}"
            )
        # Kernels read it in place, and a view into a mapped file may lie anywhere.
        in_place = data.is_contiguous() and data.data_ptr() % 16 == 0
        return cls(data if in_place else data.contiguous().clone(), *described)

    def __getstate__(self) -> dict[str, Tensor]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Tensor]) -> None:
        vars(self).update(vars(self.from_state_dict(state)))

    def __repr__(self) -> str:
        n, k, dtype, pattern = self.format
        return f"<SparseWeight [{n}, {k}] {dtype} {pattern} on {self.device}>"


torch.serialization.add_safe_globals([SparseWeight])


def sparsify(w: Tensor, pattern: str, prune: bool = False) -> SparseWeight:
    """Pack w [N, K], which must have two zeros in every L weights along K: "2:4", "6:8", "2_8".

    With `prune`, a group that lacks them loses its smallest weights instead. w is not changed.
    """
    if not isinstance(w, Tensor) or w.layout != torch.strided:
        kind = w.layout if isinstance(w, Tensor) else type(w).__name__
        raise TypeError(f"w must be a dense torch.Tensor, not {kind}")
    if w.is_meta:
        raise ValueError("w is on meta, so it has no values to pack")
    dtype, name = find_dtype(w.dtype), parse_sparsity(pattern)
    if dtype is None or dtype not in SPARSE_DTYPES:
        raise TypeError(f"w has dtype {w.dtype}; sparsify takes {', '.join(SPARSE_DTYPES)}")
    if w.dim() != 2:
        raise ValueError(f"w has shape {tuple(w.shape)}; it must be [N, K]")
    if name == DENSE:
        raise ValueError(f"pattern is {pattern!r}; it must be {', '.join(PATTERNS)}")
    data = sparse_format.pack(w.detach(), dtype, PATTERNS[name], bool(prune))
    return SparseWeight(data, len(w), w.shape[1] * DTYPES[dtype].per_element, dtype, name)


def _entry(tensors: Any, name: str) -> Tensor:
    found = tensors.get(name) if isinstance(tensors, Mapping) else None
    if not isinstance(found, Tensor):
        raise ValueError(f"this is no saved SparseWeight: it has no tensor named {name!r}")
    return found


def _read_header(header: Tensor) -> tuple[int, int, str, str]:
    whole = header.dtype == torch.int64 and header.dim() == 1
    numbers = header[:6].tolist() if whole else []
    if numbers and numbers[0] > FORMAT_VERSION:
        raise ValueError(
            f"this sparse weight has format version {numbers[0]}, and this tir-tuner reads up to"
            f" {FORMAT_VERSION}; upgrade it"
        )
    names = {pattern.length: name for name, pattern in PATTERNS.items()}
    if len(numbers) == 5 and min(numbers) >= 0:
        version, n, k, kind, length = numbers
        known = version == FORMAT_VERSION and kind < len(_SAVED_TYPES) and length in names
        if known and k % DTYPES[_SAVED_TYPES[kind]].per_element == 0:
            return n, k, _SAVED_TYPES[kind], names[length]
    shown = numbers or f"{header.dtype} {list(header.shape)}"
    raise ValueError(f"the sparse weight's header is damaged: {shown}")
