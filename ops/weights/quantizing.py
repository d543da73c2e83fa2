"""`tuner.quantize` and `tuner.sparsify`, for one matrix or for one of each expert."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from tuner.ops.weights.experts import ExpertsWeight, Matrix
from tuner.ops.weights.ggml import weight as ggml
from tuner.ops.weights.ggml.formats import FORMATS, find_format, hint_for
from tuner.ops.weights.lowbit import weight as lowbit
from tuner.ops.weights.lowbit.format import CODE_BITS, find_codes
from tuner.ops.weights.sparse import weight as sparse


def quantize(
    w: Tensor, w_dtype: object, *, group_size: int | None = None, symmetric: bool = True
) -> Any:
    """Pack w [N, K] in "int4", "int8", "fp8", "mxfp4", "nvfp4" or a format of ggml's.

    `group_size` columns share a scale: a multiple of 16, or -1 for a whole row. It is 128
    for int4, and a whole row for int8 and fp8. int4 has zero points unless it is `symmetric`.

    It returns a `LowBitWeight` or a `QuantWeight`, or for w [E, N, K] an `ExpertsWeight`.
    """
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")
    if codes := find_codes(w_dtype):
        pack = partial(lowbit.quantize, codes=codes, group_size=group_size, symmetric=symmetric)
        return _each_expert(pack, w)
    if not (format := find_format(w_dtype)):
        known = ", ".join((*CODE_BITS, *FORMATS))
        raise ValueError(f"w_dtype must be one of {known}, not {w_dtype!r}{hint_for(w_dtype)}")
    if group_size is not None or not symmetric:
        raise ValueError(f"{format} has groups of its own; it takes no group_size or symmetric")
    return ggml.quantize(w, format)


def sparsify(w: Tensor, pattern: str, prune: bool = False) -> Any:
    """Pack w [N, K], which must have two zeros in every L weights along K: "2:4", "6:8", "2_8".

    With `prune`, a group that lacks them loses its smallest weights instead. w is not changed.
    It returns a `SparseWeight`, or for w [E, N, K] in "2:4" an `ExpertsWeight`.
    """
    return _each_expert(partial(sparse.sparsify, pattern=pattern, prune=prune), w)


def _each_expert(pack: Callable[[Tensor], Matrix], w: Tensor) -> Matrix | ExpertsWeight:
    def packed(expert: int) -> Matrix:
        try:
            return pack(w[expert])
        except ValueError as error:
            raise ValueError(f"expert {expert}: {error}") from None

    if isinstance(w, Tensor) and w.dim() == 3:
        return ExpertsWeight.stack(map(packed, range(len(w))), len(w))
    return pack(w)
