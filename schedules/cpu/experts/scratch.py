"""What the CPU's kernels for experts keep in their scratch memory. Sizes may be TIR."""

from collections.abc import Mapping
from typing import Any

from tuner.schedules.cpu.experts.config import BLOCK_ROWS

Array = tuple[str, tuple[Any, ...]]  # a type of four bytes, and a shape


def arrays(op: str, sizes: Mapping[str, Any]) -> dict[str, Array]:
    """`blocks` has the expert, the first row and the count of each block's rows."""
    if op == "grouped_gemm":
        m, groups, _, k = sizes.values()
        return {"x": ("float32", (m, k)), "blocks": ("int32", (m // BLOCK_ROWS + groups, 3))}
    tokens, experts, k, hidden, inner = sizes.values()
    return {
        "x": ("float32", (tokens, hidden)),
        "inner": ("float32", (tokens * k, inner)),
        "pairs": ("int32", (tokens * k,)),  # of a token and one of its slots, sorted by expert
        "ends": ("int32", (experts,)),
        "blocks": ("int32", (tokens * k // BLOCK_ROWS + experts, 3)),
    }
