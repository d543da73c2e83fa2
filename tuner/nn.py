"""Modules that hold plain or packed weights."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tuner.api.operators import gemm, quant_gemv, quantize_rows
from tuner.ops.core.dtypes import DTYPES, FLOATS, LOW_PRECISION, find_dtype
from tuner.ops.core.low_precision import decode
from tuner.ops.gemm.options import BLOCK
from tuner.ops.gemm.reference import block_scaled
from tuner.ops.quant_gemv.op import prefers_gemm
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.prepacked.weight import PrepackedWeight, prepack
from tuner.ops.weights.saved import SavedWeight
from tuner.ops.weights.sparse.patterns import PATTERNS
from tuner.ops.weights.sparse.weight import SparseWeight, sparsify

Weight = Tensor | LowBitWeight | PrepackedWeight | SparseWeight | QuantWeight


class _Holder(nn.Module):
    """It moves, saves and loads a weight that may be packed."""

    weight: Weight
    weight_scale: Tensor | None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes and their scales are only moved: a cast would change what they stand for."""
        w = self.weight
        like = fn(torch.empty(0, dtype=w.dtype, device=w.device))
        if isinstance(w, SavedWeight):
            is_cast = like.dtype != w.dtype and self.weight_scale is None
            self.weight = (_cast(w, like.dtype) if is_cast else w).to(like.device)
        fixed = {id(buffer) for buffer in self.buffers()}
        super()._apply(lambda t: t.to(like.device) if id(t) in fixed else fn(t), recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Only floats are saved as [N, K], so that a stock layer cannot take codes for them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(w := self.weight, SavedWeight):
            saved = w.state_dict()
            destination[f"{prefix}weight"] = saved["data"]
            destination[f"{prefix}weight_header"] = saved["header"]
        elif self.weight_scale is not None:
            destination[f"{prefix}weight"] = w.flatten()

    def _load_from_state_dict(
        self,
        tensors: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """A weight that does not fit changes nothing, so the old one keeps its scale."""
        w, name = self.weight, f"{prefix}weight"
        try:
            has_weight, loaded = name in tensors, _taken(w, tensors, name)
            _check_scale(self.weight_scale, tensors.get(f"{name}_scale"), has_weight)
        except ValueError as error:
            errors.append(f"{name}: {error}")
            return
        if isinstance(w, SavedWeight) and loaded is None:
            missing += [name, f"{name}_header"]
        elif loaded is not None and metadata.get("assign_to_params_buffers"):
            self.weight = loaded
        elif loaded is not None:  # in place, where compiled code and CUDA graphs read it
            w.data.view(torch.uint8).copy_(loaded.to(w.device).data.view(torch.uint8))
        super()._load_from_state_dict(
            tensors, prefix, metadata, strict, missing, unexpected, errors
        )


class Linear(_Holder):
    """`x @ weight.T + bias`, by tuned kernels. It holds the tensors that it is given, not copies.

    A weight in fp8, int8 or fp4 needs its `scale`, and x is then quantised at each call:
    by its own largest values, or by the one `input_scale` that a calibration has found.
    """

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
        if isinstance(weight, SavedWeight):
            self.weight = weight
        elif scale is None:
            self.weight = _parameter(weight)
        else:
            self.register_buffer("weight", weight.detach())
        self.register_parameter("bias", None if bias is None else _parameter(bias))
        for name, given in (("weight_scale", scale), ("input_scale", input_scale)):
            self.register_buffer(name, None if given is None else given.detach().float())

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
        held = self.weight if isinstance(self.weight, SavedWeight) else self.weight.dtype
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, weight={held}"


class Embedding(_Holder):
    """Rows of a table in one of ggml's formats, decoded as they are looked up."""

    weight: QuantWeight

    def __init__(self, weight: QuantWeight, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        if not isinstance(weight, QuantWeight):
            raise TypeError(f"weight must be a QuantWeight, not {type(weight).__name__}")
        self.weight, self.dtype = weight, dtype
        self.num_embeddings, self.embedding_dim = weight.shape
        self.register_buffer("weight_scale", None)

    def forward(self, input: Tensor) -> Tensor:
        return self.weight.rows(input).to(self.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, weight={self.weight}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)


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


def _parameter(tensor: Tensor) -> nn.Parameter:
    """A parameter stays the same object, so that tied weights stay tied."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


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


def _cast(w: SavedWeight, dtype: torch.dtype) -> Any:
    """ggml's formats take an x of any type, so they stay as they are. No fp32 kernel is sparse."""
    if isinstance(w, LowBitWeight):
        return w.cast(dtype) or prepack(w.to_dense().to(dtype))
    if isinstance(w, SparseWeight) and dtype != torch.float32:
        return sparsify(w.to_dense().to(dtype), w.pattern)
    return prepack(w.to_dense().to(dtype)) if isinstance(w, SparseWeight | PrepackedWeight) else w


def _taken(held: Weight, tensors: dict[str, Tensor], name: str) -> Weight | None:
    """Take a packed weight out of a state dict, or shape codes. Raise unless it is like `held`."""
    header, given = tensors.pop(f"{name}_header", None), tensors.pop(name, None)
    if given is None:
        return None
    if isinstance(held, SavedWeight):
        if header is None:
            raise ValueError(f"it is {given.dtype}, and this layer holds {held}")
        loaded = held.from_state_dict({"header": header, "data": given})
        if loaded.format != held.format:
            raise ValueError(f"it is {loaded}, and this layer holds {held}")
        return loaded
    if header is not None:
        raise ValueError(f"it is packed, and this layer holds {held.dtype}")
    # torch would convert the values, which is right only for floats with no scale.
    has_codes = any(find_dtype(own.dtype) in LOW_PRECISION for own in (held, given))
    if has_codes and given.dtype != held.dtype:
        raise ValueError(f"it is {given.dtype}, and this layer holds {held.dtype}")
    if has_codes and given.shape not in (held.shape, (held.numel(),)):
        raise ValueError(f"it has the shape {tuple(given.shape)}, not {tuple(held.shape)}")
    tensors[name] = given.reshape(held.shape) if has_codes else given
    return None


def _check_scale(held: Tensor | None, given: Tensor | None, has_weight: bool) -> None:
    if held is not None and has_weight and (given is None or given.shape != held.shape):
        raise ValueError(f"it must come with a scale of the shape {tuple(held.shape)}")
