"""`tuner.quantize`, which makes any kind of quantised weight."""

from torch import Tensor

from tuner.ops.weights.ggml import weight as ggml
from tuner.ops.weights.ggml.formats import FORMATS, find_format, hint_for
from tuner.ops.weights.lowbit import weight as lowbit
from tuner.ops.weights.lowbit.format import CODE_BITS, find_codes


def quantize(
    w: Tensor, w_dtype: object, *, group_size: int | None = None, symmetric: bool = True
) -> lowbit.LowBitWeight | ggml.QuantWeight:
    """Pack w [N, K] in "int4", "int8", "fp8", "mxfp4", "nvfp4" or a format of ggml's.

    `group_size` columns share a scale: a multiple of 16, or -1 for a whole row. It is 128
    for int4, and a whole row for int8 and fp8. int4 has zero points unless it is `symmetric`.
    """
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric must be True or False, not {symmetric!r}")
    if codes := find_codes(w_dtype):
        return lowbit.quantize(w, codes, group_size, symmetric)
    if not (format := find_format(w_dtype)):
        known = ", ".join((*CODE_BITS, *FORMATS))
        raise ValueError(f"w_dtype must be one of {known}, not {w_dtype!r}{hint_for(w_dtype)}")
    if group_size is not None or not symmetric:
        raise ValueError(f"{format} has groups of its own; it takes no group_size or symmetric")
    return ggml.quantize(w, format)
