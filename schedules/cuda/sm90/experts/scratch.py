"""What Hopper's kernels for experts keep in their scratch memory. Sizes may be TIR."""

from collections.abc import Sequence
from typing import Any

from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.options import ExpertsSpec

Matrix = tuple[str, Any, Any]  # a type, its rows and its columns


def matrices(op: str, spec: ExpertsSpec, sizes: Sequence[Any]) -> dict[str, Matrix]:
    """Those whose rows are whole vectors come first, so that each of them is aligned."""
    if op == "grouped_gemm":
        return _quantized(spec, sizes[0], {"x": sizes[3]})
    tokens, experts, k, hidden, inner = sizes
    return {
        "rows": (spec.dtype, tokens * k, hidden),  # each slot's x, and then its result
        "inner": (spec.dtype, tokens * k, inner),
        **_quantized(spec, tokens * k, {"x": hidden, "inner": inner}),
        "places": ("int32", tokens * k, 1),
        "tokens": ("int32", tokens * k, 1),  # of the places
        "ends": ("int32", experts, 1),
    }


def _quantized(spec: ExpertsSpec, rows: Any, widths: dict[str, Any]) -> dict[str, Matrix]:
    codes = {f"{name}_codes": (spec.w_dtype, rows, k) for name, k in widths.items()}
    scales = {
        f"{name}_scales": ("fp32", rows, (k + BLOCK - 1) // BLOCK if spec.w_scale == "block" else 1)
        for name, k in widths.items()
    }
    return codes | scales if spec.scaled else {}
