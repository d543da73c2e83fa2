"""A linear layer's product, as our operators compute it from the engine's weights."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.api.operators import gemm, quantize_rows
from tuner.ops import OPERATORS
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.sparse.weight import SparseWeight
from tuner.runtime.dispatch import DISPATCHER


def call(name: str, options: Mapping[str, object], **tensors: Tensor | None) -> Any:
    """Call one of the fused operators, which have no public function."""
    op = OPERATORS[name]
    return DISPATCHER.call(op, (*map(tensors.get, op.arguments),), None, (*options.items(),))


@dataclass
class Product:
    """`x @ weight.T + bias`. With a `scale`, the weight is fp8 or int8, and so must x be."""

    weight: Any  # a tensor or a packed weight; None once its kernels have lost every race
    dtype: torch.dtype  # of the result
    bias: Tensor | None = None
    scale: Tensor | None = None
    input_scale: Tensor | None = None  # if x has a fixed one
    takes_codes: bool = False  # whether the engine's kernel takes x as our operators quantise it
    fast_accum: bool = False  # whether the engine's kernel leaves its fp8 sums in 14 bits
    chosen: Callable[[Tensor, Tensor | None], Tensor] | None = None  # ours or the engine's
    is_ours: Callable[[int], bool] = lambda tokens: True  # which of those, for so many tokens

    def __post_init__(self) -> None:
        self.codes: Any = None if self.scale is None else self.weight.dtype
        self.rows, self.columns = self.weight.shape
        is_by_rows = self.scale is None or self.scale.numel() in (1, self.rows)
        self.group = None if is_by_rows else BLOCK

    def __call__(self, x: Tensor, x_scale: Tensor | None = None) -> Tensor:
        return (self.chosen or self.ours)(x, x_scale)

    def ours(self, x: Tensor, x_scale: Tensor | None = None) -> Tensor:
        if self.scale is None:
            return gemm(x, self.weight, self.bias)
        if x_scale is None:
            x, x_scale = self.quantized(x)
        return gemm(
            x, self.weight, self.bias, x_scale=x_scale, w_scale=self.scale, out_dtype=self.dtype,
            fast_accum=self.fast_accum,
        )  # fmt: skip

    def outlined(self) -> "Product":
        """A twin that gives zeros where the engine's kernel would run, and perhaps compile."""

        def chosen(x: Tensor, x_scale: Tensor | None) -> Tensor:
            if self.is_ours(len(x)):
                return self(x, x_scale)
            return x.new_zeros((len(x), self.rows), dtype=self.dtype)

        twin = copy(self)
        twin.chosen = chosen
        return twin

    def quantized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_rows(x, self.codes, self.group, self.input_scale)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.weight, SparseWeight)

    @property
    def can_gate(self) -> bool:
        """Whether `gated` takes it."""
        w = self.weight
        if w is None or self.bias is not None or self.group or self.rows % (2 * BLOCK_ROWS):
            return False
        if self.is_sparse:
            return bool(w.pattern == "2:4" and self.scale is not None)
        return getattr(w, "order", None) is None

    def gated(self, x: Tensor, x_scale: Tensor | None = None) -> Tensor:
        """`silu(gate) * up`, where the gate is the first half of the rows."""
        data = self.weight if isinstance(self.weight, Tensor) else self.weight.data
        half, options = len(data) // 2, dict[str, object]()
        tensors = {"w0": data[:half], "w1": data[half:]}
        if isinstance(self.weight, LowBitWeight):
            options |= self.weight.low_bit.options
        if self.scale is not None:
            if x_scale is None:
                x, x_scale = self.quantized(x)
            scale = self.scale.view(-1)
            gate, up = (scale, scale) if len(scale) == 1 else scale.chunk(2)
            tensors |= {"x_scale": x_scale.view(-1), "w0_scale": gate, "w1_scale": up}
            whole = "x" * (self.input_scale is not None) + "w" * (len(scale) == 1)
            options |= {"out_dtype": self.dtype, "per_tensor": whole or "none"}
            options["fast_accum"] = self.fast_accum
        y: Tensor = call("fused_gemm", options, x=x, **tensors)
        return y
