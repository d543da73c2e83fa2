"""Dense matrix product in the layout of a linear layer: y[M, N] = x[M, K] @ w[N, K].T + bias."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core import low_precision
from tuner.ops.core.dtypes import DTYPES, FLOATS, LOW_PRECISION
from tuner.ops.core.operator import Call, Defaults, Operand, Operator, Tolerance
from tuner.ops.core.workload import OptionValue, Workload
from tuner.ops.gemm import arguments as gemm_arguments, options as gemm_options
from tuner.ops.gemm.options import BLOCK, MAX_EXACT_K, mnk, spec_of, x_columns
from tuner.ops.gemm.reference import block_scaled, finished, unpacked
from tuner.ops.weights.packed import PackedWeight
from tuner.ops.weights.prepacked import format as prepacked_format
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE

if TYPE_CHECKING:
    from torch import Generator, Tensor
    from tvm.tirx import PrimFunc

# (N, K) of qwen2.5-7b's qkv, o, gate+up and down projections.
_LAYERS = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))
_GPU_SHAPES = (
    (512, 4096, 4096),
    (4096, 4096, 4096),
    *((m, n, k) for m in (64, 512, 4096) for n, k in _LAYERS),
)
_CPU_SHAPES = ((512, 512, 512), (64, 2048, 2048), (256, 1024, 1024))
_CODE_SPREAD = {"fp8": 100.0, "int8": 32.0, "fp4": 2.0}  # about what quantising a row leaves


class Gemm(Operator):
    """Products are summed in fp32 or int32, and rounded once: after scales, bias and activation."""

    name = "gemm"
    aliases = ("matmul", "linear")
    summary = "y[m, n] = activation(x[m, k] @ w[n, k].T * scales + bias[n])"
    size_names = ("m", "n", "k")
    request_sizes = ("m",)
    dtypes = (*FLOATS, *LOW_PRECISION)
    sparse_dtypes = gemm_options.SPARSE_DTYPES
    options: ClassVar = gemm_options.OPTIONS
    defaults: ClassVar = {
        "cuda": Defaults("bf16", _GPU_SHAPES),
        "cpu": Defaults("fp32", _CPU_SHAPES),
    }
    arguments = ("x", "w", "bias", "x_scale", "w_scale")
    packable = ("w",)

    def option_defaults(self, dtype: str) -> dict[str, OptionValue]:
        return super().option_defaults(dtype) | gemm_options.type_defaults(dtype)

    def reconcile(
        self, dtype: str, sparsity: str, given: Mapping[str, OptionValue]
    ) -> Mapping[str, OptionValue]:
        return gemm_options.reconcile(dtype, sparsity, given)

    def on_target(self, workload: Workload, target: str) -> Workload:
        return workload if target == "cpu" else self.with_options(workload, {"prepacked": False})

    def flaw(self, workload: Workload) -> str | None:
        k, dtype = mnk(workload)[2], workload.dtype
        if k % DTYPES[dtype].per_element:
            return f"fp4 packs two values in a byte, so K must be even, not {k}"
        if k > MAX_EXACT_K.get(dtype, k):
            return f"{dtype} is summed in int32, so K must be at most {MAX_EXACT_K[dtype]}, not {k}"
        return None

    def compatible_workloads(self, workload: Workload) -> list[Workload]:
        spec = spec_of(workload)
        choices: list[list[tuple[str, object]]] = [
            [(f"{side}_scale", layout) for layout in ("row", "tensor")]
            for side in "xw"
            if spec.scales_result(side)
        ]
        if spec.sparse and spec.pattern.slides and not spec.blocked:
            choices.append([("lifted", spec.lifted), ("lifted", not spec.lifted)])
        others = (
            self.with_options(workload, dict(layouts)) for layouts in itertools.product(*choices)
        )
        return [other for other in others if other != workload]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, n, k), spec = mnk(workload), spec_of(workload)
        stored_k, groups = x_columns(workload) // DTYPES[spec.dtype].per_element, -(-k // BLOCK)
        w = Operand("w", (n, stored_k), spec.dtype, weight=True)
        if spec.sparse:
            shape = sparse_format.packed_shape(n, k, spec.dtype, spec.pattern)
            w = Operand("w", shape, "int8", weight=True)
        if spec.prepacked:
            shape = prepacked_format.packed_shape(n, stored_k, spec.dtype)
            w = Operand("w", shape, spec.dtype, weight=True)
        operands = [Operand("x", (m, stored_k), spec.dtype), w]
        if spec.bias:
            operands.append(Operand("bias", (n,), spec.bias_dtype))
        if spec.blocked:
            # A step of K needs one column of x's scales. cuBLASLt takes no other layout.
            operands.append(Operand("x_scale", (m, groups), "fp32", column_major=True))
            operands.append(Operand("w_scale", (-(-n // BLOCK), groups), "fp32"))
        for name, layout, rows in (("x_scale", spec.x_scale, m), ("w_scale", spec.w_scale, n)):
            if layout in ("tensor", "row"):
                operands.append(Operand(name, (rows if layout == "row" else 1,), "fp32"))
        return tuple(operands)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        m, n, _ = mnk(workload)
        return (Operand("y", (m, n), spec_of(workload).out_dtype),)

    def declare(self, workload: Workload) -> PrimFunc:
        from tuner.ops.gemm.declaration import declare

        return self.signed(declare(spec_of(workload)), workload)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        spec, given = spec_of(workload), self.named(workload, inputs)
        x, w = (
            low_precision.decode(t, torch.float64)
            for t in (given["x"], unpacked(workload, given["w"]))
        )
        if spec.blocked:
            x, w = block_scaled(x, given["x_scale"], 1), block_scaled(w, given["w_scale"], BLOCK)
        vectors = map(given.get, self.arguments[2:])
        return (finished(x @ w.T, spec, *vectors),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        import torch

        given, (_, n, k), spec = self.named(workload, inputs), mnk(workload), spec_of(workload)
        if "bias" in given:
            given["bias"].normal_(generator=generator)
        spread, w = _spread(workload), given["w"]
        if spec.sparse or spec.prepacked:
            w = given["x"].new_empty((n, k // DTYPES[spec.dtype].per_element))
        floats = spec.dtype in FLOATS
        low_precision.draw(given["x"], 1 if floats else spread, generator)
        low_precision.draw(w, k**-0.5 if floats else spread, generator)  # sums of unit variance
        if spec.sparse:
            given["w"].copy_(sparse_format.pack(w, spec.dtype, spec.pattern, prune=True))
        if spec.prepacked:
            given["w"].view(torch.int32).copy_(
                prepacked_format.pack(w, spec.dtype).view(torch.int32)
            )
        scales = [given[name] for name in ("x_scale", "w_scale") if name in given]
        for scale in scales:
            mean = (spread**2 * k**0.5) ** (-1 / len(scales))
            scale.uniform_(0.75 * mean, 1.25 * mean, generator=generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        spec, k = spec_of(workload), mnk(workload)[2]
        if spec.out_dtype == "int32":
            return Tolerance(0, 0)
        # One unit in the last place of the result and of a typical sum, plus the random walk of
        # K roundings in fp32.
        epsilon = DTYPES[spec.out_dtype].epsilon
        absolute = epsilon + 8 * DTYPES["fp32"].epsilon * math.sqrt(k)
        if spec.allow_tf32:
            absolute += 2**-8
        if spec.dtype == "fp8":  # Hopper's tensor cores cut every partial sum to 14 bits
            absolute += 2**-8 * (max(k / 256, 1) if spec.fast_accum else 1)
        if spec.dtype in LOW_PRECISION and spec.x_scale == spec.w_scale == "none":
            absolute *= _spread(workload) ** 2 * math.sqrt(k)
        return Tolerance(epsilon if spec.activation == "none" else 2 * epsilon, absolute)

    def flops(self, workload: Workload) -> int:
        return 2 * math.prod(mnk(workload))

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        x, w, bias, x_scale, w_scale = arguments
        if x is None or w is None:
            raise TypeError(f"{'x' if x is None else 'w'} must be a torch.Tensor, not None")
        dtype, n, k = gemm_arguments.check_operands(x, w, bias, bool(options.get("lifted")))
        for name, tensor in zip(self.arguments[2:], arguments[2:], strict=True):
            gemm_arguments.check_float(name, tensor)
        rows = tuple(x.shape[:-1])
        given = {name: value for name, value in options.items() if value is not None}
        given |= gemm_arguments.scale_layouts(x_scale, w_scale, rows, n, k)
        given.setdefault("out_dtype", gemm_arguments.implied_out_dtype(dtype, bias, given))
        sizes = {"m": math.prod(rows), "n": n, "k": k}
        sparsity = w.pattern if isinstance(w, PackedWeight) else DENSE
        given |= {"bias": bias is not None, "prepacked": w.data.dim() == 3}
        workload = self.checked(sizes, dtype, given, sparsity)
        return Call(workload, ((*rows, n),))


def _spread(workload: Workload) -> float:
    """The deviation of test codes: small where no scale would keep their sums within fp16."""
    spec = spec_of(workload)
    unscaled = spec.x_scale == spec.w_scale == "none" and spec.out_dtype != "int32"
    return 2.0 if unscaled else _CODE_SPREAD.get(spec.dtype, 1.0)
