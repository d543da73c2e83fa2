"""Products whose weights may be low-bit ones, or ggml's. Their graphs read those as floats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Operand, Tensors
from tuner.ops.core.workload import Options, Workload
from tuner.ops.declared.product import ProductForm
from tuner.ops.formulas.base import FormulaOperator
from tuner.ops.gemm import options as gemm
from tuner.ops.weights import expanded
from tuner.ops.weights.expanded import Expanded, rows_in
from tuner.ops.weights.lowbit.format import BLOCK_ROWS

if TYPE_CHECKING:
    from torch import Generator, Tensor

# A call states these, since it gives only the weights' bytes.
OPTIONS = {name: replace(gemm.OPTIONS[name], in_packing=False) for name in gemm.LOW_BIT_OPTIONS}


def rows_of(w: Any) -> Any:
    return w.shape[0] * rows_in(len(w.shape))


def _own(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in OPTIONS}


class PackedProducts(FormulaOperator):
    """All of the weights have one format, and whole blocks of rows."""

    def spec(self, workload: Workload) -> gemm.GemmSpec:
        """That of a plain product by one of the weights."""
        return gemm.spec_for(workload.dtype, settings=(*_own(workload.options).items(),))

    def low_bit(self, workload: Workload) -> Expanded | None:
        return self.spec(workload).expanded

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        others = {name: value for name, value in given.items() if name not in OPTIONS}
        return others | gemm.reconcile(dtype, sparsity, _own(given))

    def flaw(self, workload: Workload) -> str | None:
        if (flaw := super().flaw(workload)) or not self.low_bit(workload):
            return flaw
        if "gain" in workload.options:
            return f"{self.name}: no kernel applies a norm before a low-bit weight"
        if any(own.weight and own.shape[0] % BLOCK_ROWS for own in self.as_floats(workload)):
            return f"{self.name}: a low-bit weight needs a multiple of {BLOCK_ROWS} rows"
        format = self.spec(workload).ggml
        return format.flaw(workload.shape["k"]) if format else None

    def ragged_k(self, workload: Workload) -> int:
        """Another K for a test shape, which the weights' format can have."""
        k, format = workload.shape["k"], self.spec(workload).ggml
        unit = format.size if format else 16
        return k - unit * (k > 2 * unit)

    def as_floats(self, workload: Workload) -> tuple[Operand, ...]:
        """The inputs as the graph reads them."""
        return super().inputs(workload)

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        format, stored = self.low_bit(workload), self.spec(workload).stored_dtype
        return tuple(
            replace(own, shape=format.packed_shape(*own.shape), dtype=stored)
            if format and own.weight
            else own
            for own in self.as_floats(workload)
        )

    def as_product(self, workload: Workload) -> tuple[ProductForm, Sequence[int]] | None:
        found = super().as_product(workload)
        return found and (replace(found[0], low_bit=self.low_bit(workload)), found[1])

    def decoded(self, workload: Workload, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's tensors, with the weights as floats."""
        format = self.low_bit(workload)
        weights = {own.name: own.shape for own in self.as_floats(workload) if own.weight}
        return {
            name: expanded.decoded(
                tensor, weights[name][0], weights[name][1], format, workload.dtype
            )
            if format and name in weights
            else tensor
            for name, tensor in given.items()
        }

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        floats = [
            tensor.new_empty(own.shape, dtype=DTYPES[own.dtype].torch)
            if tensor.dim() > 2
            else tensor
            for own, tensor in zip(self.as_floats(workload), inputs, strict=True)
        ]
        super().fill(workload, floats, generator)
        for tensor, w in zip(inputs, floats, strict=True):
            if tensor is not w and (format := self.low_bit(workload)):
                expanded.draw(tensor, w, format, generator)

    def reference(self, workload: Workload, inputs: Tensors) -> tuple[Tensor, ...]:
        given = self.decoded(workload, self.named(workload, inputs))
        return super().reference(workload, [*given.values()])
