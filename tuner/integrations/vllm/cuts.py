"""Where a linear layer's call is cut, so that only its product changes hands.

What comes before the cut, such as quantising x, stays in vLLM's graph, where Inductor fuses it.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import (
    FP8ScaledMMLinearKernel,
)

from tuner.integrations.engine.products import Product
from tuner.integrations.engine.sites import Site
from tuner.ops.core.inductor_internals import call_directly

_CUTS: dict[int, "Cut"] = {}  # by the address of their handles


def _run(x: Tensor, scale: Tensor | None, bias: Tensor | None, handle: Tensor, n: int) -> Any:
    return _CUTS[handle.data_ptr()].multiply(x, scale, bias)


def _fake(x: Tensor, scale: Tensor | None, bias: Tensor | None, handle: Tensor, n: int) -> Tensor:
    return x.new_empty((x.shape[0], n), dtype=handle.dtype)


# A layer is named by a tensor, so that all of them share one compiled graph.
_LIBRARY = torch.library.Library("tuner_vllm", "DEF")
_LIBRARY.define("product(Tensor x, Tensor? scale, Tensor? bias, Tensor handle, int n) -> Tensor")
_LIBRARY.impl("product", _run, "CompositeExplicitAutograd")
torch.library.register_fake("tuner_vllm::product", _fake, lib=_LIBRARY)
call_directly(torch.ops.tuner_vllm.product.default, _run)


class Cut:
    """In place of the `apply` of a layer's quantisation method."""

    method = "apply"
    site: Site

    def __init__(self, layer: Any, owner: Any, product: Product) -> None:
        self.layer, self.owner, self.product = layer, owner, product
        self.stock, self.bias, self.rows = getattr(owner, self.method), product.bias, product.rows
        self.handle = torch.empty(1, dtype=product.dtype, device=product.weight.device)

    def install(self) -> None:
        _CUTS[self.handle.data_ptr()] = self
        setattr(self.owner, self.method, self)

    def __call__(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if layer is not self.layer or x.dtype != self.handle.dtype:
            return self.stock(layer, x, bias)
        if x.dim() == 2:
            return self.through(x, None, bias)
        return self.through(x.reshape(-1, x.shape[-1]), None, bias).view(*x.shape[:-1], self.rows)

    def through(self, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Any:
        """A compiled graph serves every number of tokens, so it leaves the choice to its calls."""
        if torch.compiler.is_compiling():
            return torch.ops.tuner_vllm.product(x, scale, bias, self.handle, self.rows)
        return self.multiply(x, scale, bias)

    def multiply(self, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Any:
        if self.site.is_ours(x.shape[0]) and (bias is None) == (self.bias is None):
            return self.ours(x, scale)
        return self.theirs(x, scale, bias).contiguous()

    def prepared(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """x as it comes to the cut, and its scale."""
        return x, None

    def ours(self, x: Tensor, scale: Tensor | None) -> Tensor:
        return self.product.ours(x, scale)

    def theirs(self, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Any:
        return self.stock(self.layer, x, bias)

    def in_step(self, x: Tensor, scale: Tensor | None) -> Any:
        """The whole layer, for a fused step."""
        return self.multiply(x, scale, self.bias)


class PlainCut(Cut):
    """vLLM's side is the call that Inductor would make, which is far cheaper for the host."""

    def __init__(self, layer: Any, owner: Any, product: Product) -> None:
        super().__init__(layer, owner, product)
        self._transposed = layer.weight.data.T

    def theirs(self, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Any:
        if bias is None:
            return torch.mm(x, self._transposed)
        return torch.addmm(bias, x, self._transposed)


class RowsCut(Cut):
    """In place of an fp8 kernel's product, where each row or the whole tensor has one scale."""

    method = "apply_scaled_mm"

    @staticmethod
    def fits(kernel: Any) -> bool:
        if type(kernel).apply_weights is not FP8ScaledMMLinearKernel.apply_weights:
            return False
        quantizer = kernel.quant_fp8
        is_like_ours = quantizer.static or quantizer.group_shape.is_per_token()
        return bool(is_like_ours and quantizer.num_token_padding is None)

    def __call__(self, **given: Any) -> Any:  # type: ignore[override]
        return self.through(given["A"], given["As"], given["bias"]).view(given["output_shape"])

    def prepared(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.owner.quant_fp8.forward_native(x, self.product.input_scale)  # type: ignore[no-any-return]

    def theirs(self, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Any:
        return self.stock(
            A=x, B=self.layer.weight, out_dtype=self.handle.dtype, As=scale,
            Bs=self.layer.weight_scale, bias=bias, output_shape=[len(x), self.rows],
        )  # fmt: skip


class BlocksCut(Cut):
    """In place of an fp8 kernel's product with scales by blocks. vLLM adds any bias afterwards."""

    method = "apply_block_scaled_mm"

    def __init__(self, layer: Any, owner: Any, product: Product) -> None:
        super().__init__(layer, owner, product)
        self._late_bias, self.bias, product.bias = product.bias, None, None

    @staticmethod
    def fits(kernel: Any) -> bool:
        is_usual = type(kernel).apply_weights is Fp8BlockScaledMMLinearKernel.apply_weights
        return is_usual and bool(kernel.apply_input_quant)

    def __call__(self, **given: Any) -> Any:  # type: ignore[override]
        return self.through(given["A"], given["As"], None)

    def prepared(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.owner.quant_fp8(x, None, None, use_triton=self.owner.use_triton)  # type: ignore[no-any-return]

    def theirs(self, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Any:
        return self.stock(A=x, B=self.layer.weight, As=scale, Bs=self.product.scale)

    def in_step(self, x: Tensor, scale: Tensor | None) -> Any:
        return self.layer.quant_method.apply(self.layer, x, self._late_bias)
