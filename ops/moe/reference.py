"""Grouped products and experts in torch. They are computed in x's type, which may be float64."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.ops.core import torch_internals
from tuner.ops.core.activations import activated
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import BLOCK
from tuner.ops.gemm.reference import block_scaled
from tuner.ops.moe.options import OAI_SLOPE, ExpertsSpec
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.ops.quantize_rows.reference import quantized
from tuner.ops.weights.lowbit import packing
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import PATTERNS


@dataclass(frozen=True)
class Matrices:
    """A weight of each expert, as a call or a kernel is given it."""

    spec: ExpertsSpec
    w: Any
    scale: Tensor | None
    shape: tuple[int, int]  # N and K

    def __len__(self) -> int:
        return len(self.w)

    def values(self, expert: int, dtype: torch.dtype) -> Tensor:
        """One expert's, as [N, K]."""
        spec = self.spec
        own: Tensor = (self.w.data if spec.packed else self.w)[expert]
        if spec.low_bit:
            own = packing.decoded(own, *self.shape, spec.low_bit)
        elif spec.sparse:
            own = sparse_format.unpack(own, *self.shape, spec.w_dtype, PATTERNS["2:4"])
        if self.scale is not None:
            own, scale = own.to(torch.promote_types(dtype, torch.float32)), self.scale[expert]
            is_blocked = spec.w_scale == "block"
            own = block_scaled(own, scale, BLOCK) if is_blocked else own * scale.reshape(-1, 1)
        return (own.T if spec.transposed else own).to(dtype)


def grouped(x: Tensor, w: Matrices, offsets: Tensor, bias: Tensor | None) -> Tensor:
    """No group ends before the last one, or after x. The rows that follow them all are zero."""
    ends, rows = offsets.clamp(0, len(x)).cummax(0).values, torch.arange(len(x), device=x.device)
    groups = torch.searchsorted(ends.long(), rows, right=True)
    if w.spec.plain and _is_native(x, whole := w.w if w.spec.transposed else w.w.mT):
        y = functional.grouped_mm(x, whole, offs=ends.int())
    elif _can_read(ends):
        spans = enumerate(pairwise([0, *ends.tolist()]))
        pieces = [x[a:b] @ w.values(group, x.dtype).T for group, (a, b) in spans if b > a]
        y = torch.cat([*pieces, x.new_zeros((len(x) - sum(map(len, pieces)), w.shape[0]))])
    else:
        y = x.new_zeros((len(x), w.shape[0]))
        for group in range(len(w)):
            y = torch.where(groups[:, None] == group, x @ w.values(group, x.dtype).T, y)
    if bias is not None and len(bias):
        y = y + bias[groups.clamp(max=len(bias) - 1)]
    return y.where(groups[:, None] < len(w), 0)


def _is_native(x: Tensor, w: Tensor) -> bool:
    """Whether torch has one kernel for it, which reads the groups' ends on the GPU."""
    if type(x) is not Tensor or not x.is_cuda or torch_internals.may_differentiate(x, w):
        return False
    return (
        x.dtype == torch.bfloat16
        and hasattr(functional, "grouped_mm")
        and torch.cuda.get_device_capability(x.device)[0] in (9, 10)
        and 0 < len(w) < 1024
        and all(size > 0 and size % 8 == 0 for size in w.shape[1:])
        and all(t.numel() and t.data_ptr() % 16 == 0 for t in (x, w))
        and x.is_contiguous()
        and (w.is_contiguous() or w.mT.is_contiguous())
    )


def _can_read(ends: Tensor) -> bool:
    """Whether they have values now, which no trace or graph would keep for other calls."""
    is_traced = torch_internals.dispatch_modes() or torch_internals.is_jit_tracing()
    if type(ends) is not Tensor or ends.is_meta or is_traced or torch_internals.is_transformed():
        return False
    return not (ends.is_cuda and torch.cuda.is_current_stream_capturing())


def _mixed(sums: Tensor, spec: ExpertsSpec) -> Tensor:
    """The inner values, from the first product."""
    gate, up = sums, None
    if spec.gated:
        half = sums.shape[1] // 2
        apart = sums[:, :half], sums[:, half:]
        gate, up = (sums[:, ::2], sums[:, 1::2]) if spec.interleaved else apart
    if spec.limit and up is not None:
        gate, up = gate.clamp(max=spec.limit), up.clamp(-spec.limit, spec.limit)
    if spec.activation == "swiglu_oai" and up is not None:
        return gate * (gate * OAI_SLOPE).sigmoid() * (up + 1)
    gate = gate.relu().square() if spec.activation == "relu2" else activated(gate, spec.activation)
    return gate if up is None else gate * up


def _as_quantized(values: Tensor, spec: ExpertsSpec) -> Tensor:
    """The values after they are rounded to x's type, and then to the weights'."""
    size = BLOCK if spec.w_scale == "block" else values.shape[1]
    rounded = values.to(DTYPES[spec.dtype].torch).float()
    codes, scales = quantized(
        rounded, QuantizeSpec(spec.dtype, spec.w_dtype, size, "computed", "none"), None
    )
    return (codes.float() * scales.repeat_interleave(size, 1)[:, : codes.shape[1]]).to(values.dtype)


def mixture(
    x: Tensor, gate_up: Matrices, down: Matrices, weights: Tensor, ids: Tensor,
    gate_up_bias: Tensor | None, down_bias: Tensor | None, *, quantizes: bool,
) -> Tensor:  # fmt: skip
    tokens, hidden, k = math.prod(x.shape[:-1]), x.shape[-1], ids.shape[-1]
    is_valid = (ids >= 0) & (ids < len(down))
    experts, order = ids.long().where(is_valid, len(down)).flatten().sort(stable=True)
    ends = torch.searchsorted(
        experts.contiguous(), torch.arange(len(down), device=x.device), right=True
    )
    rows = x.reshape(tokens, hidden)[order // max(k, 1)]
    inner = _mixed(grouped(rows, gate_up, ends, gate_up_bias), gate_up.spec)
    inner = _as_quantized(inner, down.spec) if quantizes else inner
    results = grouped(inner, down, ends, down_bias)[order.argsort()]
    factors = weights.where(is_valid, 0).reshape(tokens, k, 1).float()
    return (results.view(tokens, k, hidden) * factors).sum(1).to(x.dtype).view(x.shape)
