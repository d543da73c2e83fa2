"""Dense matrix product in the layout of a linear layer: y[M, N] = x[M, K] @ w[N, K].T + bias."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from tuner.ops import gemm_arguments, gemm_options, narrow
from tuner.ops.dtypes import DTYPES, FLOATS, NARROW
from tuner.ops.gemm_options import BLOCK, MAX_EXACT_K, spec_of
from tuner.ops.operator import Call, Defaults, Operand, Operator, Tolerance
from tuner.ops.workload import OptionValue, Workload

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


def mnk(workload: Workload) -> tuple[int, int, int]:
    """A GEMM workload's sizes."""
    (_, m), (_, n), (_, k) = workload.sizes
    return m, n, k


def activated(y: Tensor, name: str) -> Tensor:
    from torch.nn import functional

    if name.startswith("gelu"):
        return functional.gelu(y, approximate="tanh" if name == "gelu_tanh" else "none")
    return y if name == "none" else functional.relu(y) if name == "relu" else functional.silu(y)


def block_scaled(values: Tensor, scale: Tensor, rows: int) -> Tensor:
    """A matrix times the scales of its blocks of `rows` x BLOCK."""
    spread = scale.repeat_interleave(rows, 0)[: len(values)].repeat_interleave(BLOCK, 1)
    return values * spread[:, : values.shape[1]]


class Gemm(Operator):
    """Products are summed in fp32 or int32, and rounded once: after scales, bias and activation."""

    name = "gemm"
    aliases = ("matmul", "linear")
    summary = "y[m, n] = activation(x[m, k] @ w[n, k].T * scales + bias[n])"
    size_names = ("m", "n", "k")
    request_sizes = ("m",)
    dtypes = (*FLOATS, *NARROW)
    options: ClassVar = gemm_options.OPTIONS
    defaults: ClassVar = {
        "cuda": Defaults("bf16", _GPU_SHAPES),
        "cpu": Defaults("fp32", _CPU_SHAPES),
    }
    arguments = ("x", "w", "bias", "x_scale", "w_scale")

    def option_defaults(self, dtype: str) -> dict[str, OptionValue]:
        return super().option_defaults(dtype) | gemm_options.type_defaults(dtype)

    def reconcile(self, dtype: str, given: Mapping[str, OptionValue]) -> Mapping[str, OptionValue]:
        return gemm_options.reconcile(dtype, given)

    def flaw(self, workload: Workload) -> str | None:
        k, dtype = mnk(workload)[2], workload.dtype
        if k % DTYPES[dtype].per_element:
            return f"fp4 packs two values in a byte, so K must be even, not {k}"
        if k > MAX_EXACT_K.get(dtype, k):
            return f"{dtype} is summed in int32, so K must be at most {MAX_EXACT_K[dtype]}, not {k}"
        return None

    def kin(self, workload: Workload) -> list[Workload]:
        spec = spec_of(workload)
        choices = [
            [(f"{side}_scale", layout) for layout in ("row", "tensor")]
            for side in "xw"
            if spec.scales_result(side)
        ]
        others = (
            self.with_options(workload, dict(layouts)) for layouts in itertools.product(*choices)
        )
        return [other for other in others if other != workload]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, n, k), spec = mnk(workload), spec_of(workload)
        stored_k, groups = k // DTYPES[spec.dtype].per_element, -(-k // BLOCK)
        operands = [
            Operand("x", (m, stored_k), spec.dtype),
            Operand("w", (n, stored_k), spec.dtype, weight=True),
        ]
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
        from tuner.ops.gemm_declaration import declare

        return self.signed(declare(spec_of(workload)), workload)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        spec, given = spec_of(workload), self.named(workload, inputs)
        x, w = (narrow.decode(given[name], torch.float64) for name in "xw")
        if spec.blocked:
            x, w = block_scaled(x, given["x_scale"], 1), block_scaled(w, given["w_scale"], BLOCK)
        y = x @ w.T
        if spec.scales_result("x"):
            y *= given["x_scale"][:, None]
        if spec.scales_result("w"):
            y *= given["w_scale"]
        if spec.bias:
            y += given["bias"]
        return (activated(y, spec.activation),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        import torch

        given, k = self.named(workload, inputs), mnk(workload)[2]
        if "bias" in given:
            given["bias"].normal_(generator=generator)
        if workload.dtype in FLOATS:
            given["x"].normal_(generator=generator)
            given["w"].normal_(std=k**-0.5, generator=generator)  # sums of unit variance
            return
        spread = _spread(workload)
        for codes in (given["x"], given["w"]):
            values = torch.empty(len(codes), k, device=codes.device)
            drawn = narrow.encode(values.normal_(std=spread, generator=generator), workload.dtype)
            codes.view(torch.uint8).copy_(drawn.view(torch.uint8))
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
        if spec.dtype in NARROW and spec.x_scale == spec.w_scale == "none":
            absolute *= _spread(workload) ** 2 * math.sqrt(k)
        return Tolerance(epsilon if spec.activation == "none" else 2 * epsilon, absolute)

    def flops(self, workload: Workload) -> int:
        return 2 * math.prod(mnk(workload))

    def describe(self, arguments: Sequence[Tensor | None], options: Mapping[str, object]) -> Call:
        x, w, bias, x_scale, w_scale = arguments
        if x is None or w is None:
            raise TypeError(f"{'x' if x is None else 'w'} must be a torch.Tensor, not None")
        dtype, n, k = gemm_arguments.check_operands(x, w, bias)
        for name, tensor in zip(self.arguments[2:], arguments[2:], strict=True):
            gemm_arguments.check_float(name, tensor)
        rows = tuple(x.shape[:-1])
        given = {name: value for name, value in options.items() if value is not None}
        given |= gemm_arguments.scale_layouts(x_scale, w_scale, rows, n, k)
        given.setdefault("out_dtype", gemm_arguments.implied_out_dtype(dtype, bias, given))
        sizes = {"m": math.prod(rows), "n": n, "k": k}
        return Call(self.checked(sizes, dtype, given | {"bias": bias is not None}), ((*rows, n),))


def _spread(workload: Workload) -> float:
    """The deviation of test codes: small where no scale would keep their sums within fp16."""
    spec = spec_of(workload)
    unscaled = spec.x_scale == spec.w_scale == "none" and spec.out_dtype != "int32"
    return 2.0 if unscaled else _CODE_SPREAD[spec.dtype]
