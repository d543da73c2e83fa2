"""A quantised product's operands in torch: the decoded weight, and x rounded to int8."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tuner.ops.core.workload import Workload
from tuner.ops.weights.ggml.formats import FORMATS, Format

if TYPE_CHECKING:
    from torch import Tensor

X_GROUP = 32  # activations that share a scale
X_WORDS = 12  # that a kernel keeps for a group: eight of codes, the scale, and the codes' sums
_LEAST_LARGEST = 2.0**-120  # 127 over anything less would overflow


def format_of(workload: Workload) -> Format:
    return FORMATS[str(workload.options["w_dtype"])]


def decoded(workload: Workload, w: Tensor) -> Any:
    """Yield w in chunks: a slice of rows, and their values in fp32."""
    from tuner.ops.weights.ggml import blocks as quant_blocks

    return quant_blocks.decoded(format_of(workload), w, workload.shape["n"], workload.shape["k"])


def rounded(x: Tensor) -> Tensor:
    """The fp32 values that x [..., K] stands for as int8. Derivatives pass straight through."""
    wide = x.float()
    groups = wide.detach().unflatten(-1, (x.shape[-1] // X_GROUP, X_GROUP))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=_LEAST_LARGEST)
    # As kernels do: they divide 127 in fp32, and round the exact product, in one multiply-add.
    codes = (groups.double() * (largest.new_full((), 127) / largest)).round().float()
    values: Tensor = (codes * (largest * (1 / 127))).flatten(-2)
    return values + (wide - wide.detach())
