"""The operators on a weight in one of ggml's formats."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike
from tuner.ops.core.dtypes import DTYPES, FLOATS, find_dtype
from tuner.ops.core.operator import Call, Defaults, Operand, Operator, Option, Tolerance
from tuner.ops.core.workload import Options, Workload
from tuner.ops.quant_gemv.reference import X_GROUP, decoded, format_of, rounded
from tuner.ops.weights.ggml.formats import FORMATS, find_format, parse_format

if TYPE_CHECKING:
    from torch import Generator, Tensor


_LAYERS = ((4096, 4096), (14336, 4096), (4096, 14336))


def prefers_gemm(rows: int, target: str, has_16_bits: bool) -> bool:
    """Whether a layer calls `gemm` in place of the GEMV. On a CPU, integer sums always win."""
    return target == "cuda" and has_16_bits and rows > 4


class QuantOperator(Operator):
    dtypes = FLOATS
    # No format is the default in a key, so that every listing names it.
    options: ClassVar = {
        "w_dtype": Option("none", parse_format, "the format of w; or use --dtype", in_packing=True)
    }
    packable = ("w",)

    def shorthand(self, dtype: object) -> Options:
        return {"w_dtype": name} if (name := find_format(dtype)) else {}

    def dtype_names(self) -> Sequence[str]:
        return (*self.dtypes, *FORMATS)

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        return {"w_dtype": "q4_k", **given}

    def flaw(self, workload: Workload) -> str | None:
        return format_of(workload).flaw(workload.shape["k"])

    def test_shapes(self, workload: Workload) -> list[Workload]:
        """K is ragged by whole blocks."""
        k, block = workload.shape["k"], format_of(workload).size
        ragged = {name: max(size - 3, 1) for name, size in workload.sizes}
        ragged["k"] = max(k - block, block)
        shapes = dict.fromkeys([workload.resized(ragged), *super().test_shapes(workload)])
        return [w for w in shapes if w != workload]

    def _weight(self, workload: Workload) -> Operand:
        shape = format_of(workload).packed_shape(workload.shape["n"], workload.shape["k"])
        return Operand("w", shape, "int32", weight=True)

    def _draw(self, workload: Workload, w: Tensor, generator: Generator) -> None:
        from tuner.ops.weights.ggml.blocks import draw

        draw(format_of(workload), w, workload.shape["n"], workload.shape["k"], generator)

    def _checked_weight(self, w: Any) -> tuple[int, int, dict[str, object]]:
        """Check the weight, and return N, K and the options."""
        if not hasattr(w, "w_dtype"):
            raise TypeError(
                f"w must be a QuantWeight, from tuner.quantize or tuner.load_gguf,"
                f" not {type(w).__name__}"
            )
        return w.shape[0], w.shape[1], {"w_dtype": w.w_dtype}


class QuantGemv(QuantOperator):
    """x is rounded to int8, with a scale for each 32 values. Kernels sum products as integers."""

    name, aliases = "quant_gemv", ("qgemv",)
    summary = "y[m, n] = x[m, k] @ w[n, k].T, for w in one of ggml's formats"
    size_names, request_sizes = ("m", "n", "k"), ("m",)
    defaults = {
        "cuda": Defaults("bf16", [(m, *layer) for m in (1, 4, 16) for layer in _LAYERS]),
        "cpu": Defaults("fp32", [(1, *layer) for layer in _LAYERS]),
    }
    arguments = ("x", "w")

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        m, _, k = workload.shape.values()
        return Operand("x", (m, k), workload.dtype), self._weight(workload)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        m, n, _ = workload.shape.values()
        return (Operand("y", (m, n), workload.dtype),)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        x, chunks = rounded(inputs[0]).double(), decoded(workload, inputs[1])
        return (torch.cat([x @ values.double().T for _, values in chunks], 1),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        """Groups of x differ in size, and a few have an outlier that coarsens their rounding."""
        groups = inputs[0].view(-1, X_GROUP)
        groups.normal_(generator=generator)
        groups[3::64, 5] *= 8
        groups *= groups.new_empty((len(groups), 1)).uniform_(0.25, 1, generator=generator)
        self._draw(workload, inputs[1], generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        acc_error = DTYPES["fp32"].epsilon * (64 + 8 * math.sqrt(workload.shape["k"]))
        return Tolerance(DTYPES[workload.dtype].epsilon, acc_error)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        x, w = arguments
        dtype, _ = check_alike({"x": x})
        n, k, given = self._checked_weight(w)
        if x.shape[-1:] != (k,):
            raise ValueError(
                f"x has shape {tuple(x.shape)}; it must be [..., {k}] to match w [{n}, {k}]"
            )
        sizes = {"m": math.prod(x.shape[:-1]), "n": n, "k": k}
        return Call(self.checked(sizes, dtype, given), ((*x.shape[:-1], n),))


class Dequantize(QuantOperator):
    """In fp32, the values are ggml's to the last bit."""

    name, aliases = "dequantize", ("dequantise",)
    summary = "values[n, k] of a weight in one of ggml's formats"
    size_names, request_sizes = ("n", "k"), ()
    defaults = dict.fromkeys(("cuda", "cpu"), Defaults("fp32", _LAYERS[:2]))
    arguments = ("w",)

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (self._weight(workload),)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("values", tuple(workload.shape.values()), workload.dtype),)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        return (torch.cat([values.double() for _, values in decoded(workload, inputs[0])]),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        self._draw(workload, inputs[0], generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        if workload.dtype == "fp32":
            return Tolerance(0, 0)
        return Tolerance(DTYPES[workload.dtype].epsilon, 2**-24)  # fp16's least value

    def call_options(self, workload: Workload) -> dict[str, object]:
        return {"dtype": workload.dtype}

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        n, k, given = self._checked_weight(arguments[0])
        if (dtype := find_dtype(options["dtype"])) not in FLOATS:
            raise TypeError(f"dtype is {options['dtype']!r}; it must be {', '.join(FLOATS)}")
        return Call(self.checked({"n": n, "k": k}, str(dtype), given), ((n, k),))
