"""The parts of a GEMM in torch, for the float64 reference and for the vendors' templates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.workload import Workload
from tuner.ops.gemm.options import BLOCK, mnk, spec_of, x_columns
from tuner.ops.weights import expanded
from tuner.ops.weights.prepacked import format as prepacked_format
from tuner.ops.weights.sparse import format as sparse_format

if TYPE_CHECKING:
    from torch import Tensor


def unpacked(workload: Workload, w: Tensor) -> Tensor:
    """The operand w as the dense matrix that multiplies x."""
    spec = spec_of(workload)
    if spec.prepacked:
        _, n, k = mnk(workload)
        return prepacked_format.unpack(w, n, k // DTYPES[spec.w_dtype].per_element)
    if spec.expanded:
        return expanded.decoded(w, *mnk(workload)[1:], spec.expanded, spec.x_dtype)
    if not spec.sparse:
        return w
    pattern = None if spec.lifted else spec.pattern
    return sparse_format.unpack(w, mnk(workload)[1], x_columns(workload), spec.w_dtype, pattern)


def block_scaled(values: Tensor, scale: Tensor, rows: int) -> Tensor:
    """A matrix times the scales of its blocks of `rows` x BLOCK."""
    spread = scale.repeat_interleave(rows, 0)[: len(values)].repeat_interleave(BLOCK, 1)
    return values * spread[:, : values.shape[1]]
