"""A linear layer whose weight may be packed."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tuner.api.operators import gemm, quant_gemv, quantize_rows
from tuner.nn.holder import Holder
from tuner.ops.core.dtypes import DTYPES, FLOATS, LOW_PRECISION, find_dtype
from tuner.ops.core.low_precision import decode
from tuner.ops.gemm.options import BLOCK
from tuner.ops.gemm.reference import block_scaled
from tuner.ops.quant_gemv.op import prefers_gemm
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.prepacked.weight import PrepackedWeight
from tuner.ops.weights.saved import SavedWeight
from tuner.ops.weights.sparse.patterns import PATTERNS
from tuner.ops.weights.sparse.weight import SparseWeight

Weight = Tensor | LowBitWeight | PrepackedWeight | SparseWeight | QuantWeight


class Linear(Holder):
    """`x @ weight.T + bias`, by tuned kernels. It holds the tensors that it is given, not copies.

    A weight in fp8, int8 or fp4 needs its `scale`, and x is then quantised at each call:
    by its own largest values, or by the one `input_scale` that a calibration has found.
    """

    weight: Weight
    bias: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        scale: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        dtype = _checked_dtype(weight, scale)
        self.out_features = weight.shape[0]
        self.in_features = weight.shape[1] * DTYPES[dtype].per_element
        _check_operands((self.out_features, self.in_features), dtype, bias, scale)
        if input_scale is not None:
            if scale is None or not _is_by_rows(scale, self.out_features):
                raise ValueError("input_scale is for a weight with one scale, or one for each row")
            if not isinstance(input_scale, Tensor) or input_scale.numel() != 1:
                raise ValueError("input_scale must be a tensor of one value")
        self.hold(weight, bias, scale)
        given = None if input_scale is None else input_scale.detach().float()
        self.register_buffer("input_scale", given)

    def forward(self, input: Tensor) -> Tensor:
        x, w, bias, scale = input, self.weight, self.bias, self.weight_scale
        if isinstance(w, QuantWeight):
            if prefers_gemm(math.prod(x.shape[:-1]), x.device.type, x.element_size() == 2):
                return gemm(x, w, None if bias is None else bias.to(x.dtype))
            return quant_gemv(x, w) if bias is None else quant_gemv(x, w) + bias
        if scale is None:
            return gemm(x.to(w.dtype) if torch.is_autocast_enabled(x.device.type) else x, w, bias)
        if not (torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters()))):
            return _quantized(x, w, bias, scale, self.input_scale)
        with torch.no_grad():
            y = _quantized(x, w, bias, scale, self.input_scale)
        # The gradient passes straight through the rounding of x.
        exact = nn.functional.linear(x, _values(w, scale).to(x.dtype)).to(y.dtype)
        exact = exact if bias is None else exact + bias.to(y.dtype)
        return y + (exact - exact.detach())

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weight={self.held()}"


def _checked_dtype(weight: Weight, scale: Tensor | None) -> str:
    if not isinstance(weight, Tensor | SavedWeight):
        raise TypeError(f"weight must be a tensor or a packed weight, not {type(weight).__name__}")
    if len(weight.shape) != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be [N, K]")
    dtype, known = find_dtype(weight.dtype), (*FLOATS, *LOW_PRECISION)
    if dtype is None or dtype not in known:
        raise TypeError(f"weight has dtype {weight.dtype}; it must be one of {', '.join(known)}")
    if (scale is None) == (dtype in LOW_PRECISION):
        raise ValueError(f"a weight in {dtype} {'needs' if scale is None else 'takes no'} scale=")
    return dtype


def _check_operands(
    shape: tuple[int, int], dtype: str, bias: Tensor | None, scale: Tensor | None
) -> None:
    for name, given in (("bias", bias), ("scale", scale)):
        if not isinstance(given, Tensor | None):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(given).__name__}")
    n, blocks = shape[0], tuple(-(-size // BLOCK) for size in shape)
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be ({n},)")
    if scale is not None and not (_is_by_rows(scale, n) or (dtype, scale.shape) == ("fp8", blocks)):
        raise ValueError(
            f"scale has shape {tuple(scale.shape)}; it must have one value, one for each of the"
            f" {n} rows or, for fp8, the shape {blocks}"
        )


def _is_by_rows(scale: Tensor, n: int) -> bool:
    return scale.numel() == 1 or scale.shape in ((n,), (n, 1))


def _quantized(
    x: Tensor, w: Any, bias: Tensor | None, scale: Tensor, given: Tensor | None
) -> Tensor:
    group = None if _is_by_rows(scale, w.shape[0]) else BLOCK
    lifted = isinstance(w, SparseWeight) and PATTERNS[w.pattern].slides and not group
    codes, x_scale = quantize_rows(x, w.dtype, group, given, lift=w.pattern if lifted else None)
    return gemm(codes, w, bias, x_scale=x_scale, w_scale=scale, out_dtype=x.dtype, lifted=lifted)


def _values(w: Any, scale: Tensor) -> Tensor:
    """What the codes stand for, in fp32."""
    codes = decode(w if isinstance(w, Tensor) else w.to_dense(), torch.float32)
    if _is_by_rows(scale, len(codes)):
        return codes * scale.reshape(-1, 1)
    return block_scaled(codes, scale, BLOCK)
