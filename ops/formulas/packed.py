"""Products whose weights may be low-bit, ggml's or sparse. Their graphs read them unpacked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tuner.ops.core.dtypes import DTYPES, find_dtype
from tuner.ops.core.operator import Operand, Tensors
from tuner.ops.core.workload import Options, Workload
from tuner.ops.declared.product import ProductForm
from tuner.ops.formulas.base import FormulaOperator
from tuner.ops.gemm import options as gemm
from tuner.ops.weights import expanded
from tuner.ops.weights.expanded import rows_in
from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE

if TYPE_CHECKING:
    from torch import Generator, Tensor

# Those of a GEMM's that these have too. A call states all, since it gives only the weights' bytes.
OPTIONS = {
    name: replace(gemm.OPTIONS[name], in_packing=False)
    for name in (*gemm.LOW_BIT_OPTIONS, "fast_accum")
}
# Once x is lifted, a weight in any sliding pattern is one in this pattern, with the lifted K.
_PATTERN = "2:4"


def rows_of(w: Any) -> Any:
    return w.shape[0] * rows_in(len(w.shape))


def _own(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in OPTIONS}


def _packed_shape(spec: gemm.GemmSpec, n: int, k: int) -> tuple[int, ...]:
    if spec.expanded:
        return spec.expanded.packed_shape(n, k)
    return sparse_format.packed_shape(n, k, spec.w_dtype, spec.pattern)


def _matrix(spec: gemm.GemmSpec, w: Tensor, n: int, k: int) -> Tensor:
    if spec.expanded:
        return expanded.decoded(w, n, k, spec.expanded, spec.x_dtype)
    return sparse_format.unpack(w, n, k, spec.w_dtype, spec.pattern) if spec.sparse else w


class PackedProducts(FormulaOperator):
    """All of the weights have one format, and whole blocks of rows."""

    def spec(self, workload: Workload) -> gemm.GemmSpec:
        """That of a plain product by one of the weights."""
        return gemm.spec_for(workload.dtype, workload.sparsity, (*_own(workload.options).items(),))

    def sparsity_of(self, given: Mapping[str, Any]) -> str:
        x, w, *_ = given.values()
        return _PATTERN if find_dtype(x.dtype) in self.sparse_dtypes and w.dim() > 2 else DENSE

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        others = {name: value for name, value in given.items() if name not in OPTIONS}
        return others | gemm.reconcile(dtype, sparsity, _own(given))

    def flaw(self, workload: Workload) -> str | None:
        if (flaw := super().flaw(workload)) or not self.spec(workload).in_blocks:
            return flaw
        if workload.sparsity not in (DENSE, _PATTERN):
            return f"{self.name}: x comes lifted, so give {_PATTERN} and the lifted K"
        if "gain" in workload.options:
            return f"{self.name}: no kernel applies a norm before a low-bit weight"
        if any(own.weight and own.shape[0] % BLOCK_ROWS for own in self.unpacked(workload)):
            return f"{self.name}: a packed weight needs a multiple of {BLOCK_ROWS} rows"
        format = self.spec(workload).ggml
        return format.flaw(workload.shape["k"]) if format else None

    def ragged_k(self, workload: Workload) -> int:
        """Another K for a test shape, which the weights' format can have."""
        k, format = workload.shape["k"], self.spec(workload).ggml
        unit = format.size if format else 16
        return k - unit * (k > 2 * unit)

    def unpacked(self, workload: Workload) -> tuple[Operand, ...]:
        """The inputs as the graph reads them."""
        return super().inputs(workload)

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        spec = self.spec(workload)
        return tuple(
            replace(own, shape=_packed_shape(spec, *own.shape), dtype=spec.stored_dtype)
            if spec.in_blocks and own.weight
            else own
            for own in self.unpacked(workload)
        )

    def as_product(self, workload: Workload) -> tuple[ProductForm, Sequence[int]] | None:
        if not (found := super().as_product(workload)):
            return None
        spec = self.spec(workload)
        return replace(found[0], low_bit=spec.expanded, fast_accum=spec.fast_accum), found[1]

    def decoded(self, workload: Workload, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's tensors, with the weights as matrices of x's type."""
        spec = self.spec(workload)
        weights = {own.name: own.shape for own in self.unpacked(workload) if own.weight}
        return {
            name: _matrix(spec, tensor, *weights[name]) if name in weights else tensor
            for name, tensor in given.items()
        }

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        spec = self.spec(workload)
        matrices = [
            tensor.new_empty(own.shape, dtype=DTYPES[own.dtype].torch)
            if tensor.dim() > 2
            else tensor
            for own, tensor in zip(self.unpacked(workload), inputs, strict=True)
        ]
        super().fill(workload, matrices, generator)
        for tensor, w in zip(inputs, matrices, strict=True):
            if tensor is not w and spec.expanded:
                expanded.draw(tensor, w, spec.expanded, generator)
            elif tensor is not w:
                tensor.copy_(sparse_format.pack(w, spec.w_dtype, spec.pattern, prune=True))

    def reference(self, workload: Workload, inputs: Tensors) -> tuple[Tensor, ...]:
        given = self.decoded(workload, self.named(workload, inputs))
        return super().reference(workload, [*given.values()])
