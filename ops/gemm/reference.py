"""The parts of a GEMM in torch, for the float64 reference and for the vendors' templates."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner.ops.core.activations import activated
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.workload import Workload
from tuner.ops.gemm.options import BLOCK, GemmSpec, mnk, spec_of, x_columns
from tuner.ops.weights.prepacked import format as prepacked_format
from tuner.ops.weights.sparse import format as sparse_format

if TYPE_CHECKING:
    from torch import Tensor


def unpacked(workload: Workload, w: Tensor) -> Tensor:
    """The operand w as the dense matrix that multiplies x."""
    spec = spec_of(workload)
    if spec.prepacked:
        _, n, k = mnk(workload)
        return prepacked_format.unpack(w, n, k // DTYPES[spec.dtype].per_element)
    if not spec.sparse:
        return w
    pattern = None if spec.lifted else spec.pattern
    return sparse_format.unpack(w, mnk(workload)[1], x_columns(workload), spec.dtype, pattern)


def finished(
    sums: Tensor,
    spec: GemmSpec,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
) -> Tensor:
    """Complete sums with their scales, bias and activation, not yet rounded."""
    if x_scale is not None and not spec.blocked:
        sums = sums * x_scale.reshape(-1, 1)
    if w_scale is not None and not spec.blocked:
        sums = sums * w_scale.reshape(1, -1)
    return activated(sums if bias is None else sums + bias, spec.activation)


def block_scaled(values: Tensor, scale: Tensor, rows: int) -> Tensor:
    """A matrix times the scales of its blocks of `rows` x BLOCK."""
    spread = scale.repeat_interleave(rows, 0)[: len(values)].repeat_interleave(BLOCK, 1)
    return values * spread[:, : values.shape[1]]
