"""Products whose weights may be low-bit ones. Their graphs read those as floats."""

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
from tuner.ops.weights.ggml.formats import FORMATS
from tuner.ops.weights.lowbit.format import BLOCK_ROWS, LowBitFormat

if TYPE_CHECKING:
    from torch import Generator, Tensor

# A call states these, since it gives only the weights' bytes.
OPTIONS = {name: replace(gemm.OPTIONS[name], in_packing=False) for name in gemm.LOW_BIT_OPTIONS}


def rows_of(w: Any) -> Any:
    return w.shape[0] * (BLOCK_ROWS if len(w.shape) == 3 else 1)


def _own(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in OPTIONS}


class PackedProducts(FormulaOperator):
    """All of the weights have one format, and whole blocks of rows."""

    def low_bit(self, workload: Workload) -> LowBitFormat | None:
        return gemm.spec_for(workload.dtype, settings=(*_own(workload.options).items(),)).low_bit

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        others = {name: value for name, value in given.items() if name not in OPTIONS}
        return others | gemm.reconcile(dtype, sparsity, _own(given))

    def flaw(self, workload: Workload) -> str | None:
        if workload.options.get("w_dtype") in FORMATS:
            return f"{self.name}: only gemm takes ggml's formats"
        if (flaw := super().flaw(workload)) or not self.low_bit(workload):
            return flaw
        if "gain" in workload.options:
            return f"{self.name}: no kernel applies a norm before a low-bit weight"
        if any(own.weight and own.shape[0] % BLOCK_ROWS for own in self.as_floats(workload)):
            return f"{self.name}: a low-bit weight needs a multiple of {BLOCK_ROWS} rows"
        return None

    def as_floats(self, workload: Workload) -> tuple[Operand, ...]:
        """The inputs as the graph reads them."""
        return super().inputs(workload)

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        format = self.low_bit(workload)
        return tuple(
            replace(own, shape=format.packed_shape(*own.shape), dtype="int8")
            if format and own.weight
            else own
            for own in self.as_floats(workload)
        )

    def as_product(self, workload: Workload) -> tuple[ProductForm, Sequence[int]] | None:
        found = super().as_product(workload)
        return found and (replace(found[0], low_bit=self.low_bit(workload)), found[1])

    def decoded(self, workload: Workload, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's tensors, with the weights as floats."""
        from tuner.ops.weights.lowbit.packing import decoded

        format = self.low_bit(workload)
        weights = {own.name: own.shape for own in self.as_floats(workload) if own.weight}
        return {
            name: decoded(tensor, weights[name][0], weights[name][1], format)
            if format and name in weights
            else tensor
            for name, tensor in given.items()
        }

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        from tuner.ops.weights.lowbit.fitting import sample

        floats = [
            tensor.new_empty(own.shape, dtype=DTYPES[own.dtype].torch)
            if tensor.dim() == 3
            else tensor
            for own, tensor in zip(self.as_floats(workload), inputs, strict=True)
        ]
        super().fill(workload, floats, generator)
        for tensor, w in zip(inputs, floats, strict=True):
            if tensor is not w and (format := self.low_bit(workload)):
                tensor.copy_(sample(w, format, generator))

    def reference(self, workload: Workload, inputs: Tensors) -> tuple[Tensor, ...]:
        given = self.decoded(workload, self.named(workload, inputs))
        return super().reference(workload, [*given.values()])
