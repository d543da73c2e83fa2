"""Dense matrix product in the layout of a linear layer: y[M, N] = x[M, K] @ w[N, K].T + bias."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core import low_precision
from tuner.ops.core.arguments import check_float
from tuner.ops.core.dtypes import DTYPES, FLOATS, LOW_PRECISION
from tuner.ops.core.epilogue import Per
from tuner.ops.core.operator import Call, Defaults, Operand, Tolerance
from tuner.ops.core.workload import Options, OptionValue, Workload
from tuner.ops.gemm import arguments as gemm_arguments, options as gemm_options
from tuner.ops.gemm.epilogue import OPERANDS, epilogue_of, operand_names
from tuner.ops.gemm.options import (
    BLOCK,
    MOST_INT8_K,
    mnk,
    spec_for,
    spec_of,
    stacked_names,
    x_columns,
)
from tuner.ops.gemm.reference import block_scaled, unpacked
from tuner.ops.gemm.shorthand import TakesLowBit
from tuner.ops.weights import expanded
from tuner.ops.weights.packed import PackedWeight
from tuner.ops.weights.prepacked import format as prepacked_format
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE

if TYPE_CHECKING:
    from torch import Generator, Tensor
    from tvm.tirx import PrimFunc

# (N, K) of qwen2.5-7b's qkv, o, gate+up and down projections.
_LAYERS = ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944))
_ON_GPU = [(512, 4096, 4096), (4096, 4096, 4096)]
_ON_GPU += [(m, n, k) for m in (64, 512, 4096) for n, k in _LAYERS]
_ON_CPU = ((512, 512, 512), (64, 2048, 2048), (256, 1024, 1024))
_TYPED = [name for name in OPERANDS if not name.endswith("_scale")]  # in a type of y's or x's
_CODE_SPREAD = {"fp8": 100.0, "int8": 32.0, "fp4": 2.0}  # about what quantising a row leaves


class Gemm(TakesLowBit):
    """Products are summed in fp32 or int32, and rounded once: after scales, bias and activation."""

    name, aliases = "gemm", ("matmul", "linear")
    summary = "y[m, n] = activation(x[m, k] @ w[n, k].T * scales + bias[n])"
    size_names, request_sizes = ("m", "n", "k"), ("m",)
    dtypes = (*FLOATS, *LOW_PRECISION)
    sparse_dtypes = gemm_options.SPARSE_DTYPES
    options: ClassVar = gemm_options.OPTIONS
    defaults = {"cuda": Defaults("bf16", _ON_GPU), "cpu": Defaults("fp32", _ON_CPU)}
    arguments = ("x", "w", *OPERANDS)
    optional = OPERANDS
    packable = ("w",)

    def option_defaults(self, dtype: str) -> dict[str, OptionValue]:
        return super().option_defaults(dtype) | gemm_options.type_defaults(dtype)

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        options = gemm_options.reconcile(dtype, sparsity, given)
        spec = spec_for(dtype, sparsity, tuple(options.items()))
        if spec.out_dtype == "int32" and (dtype != "int8" or epilogue_of(spec).steps):
            raise ValueError("out_dtype int32 is for int8 without scales, bias or activation")
        return options

    def on_target(self, workload: Workload, target: str) -> Workload:
        return workload if target == "cpu" else self.with_options(workload, {"prepacked": False})

    def flaw(self, workload: Workload) -> str | None:
        (_, n, k), dtype, spec = mnk(workload), workload.dtype, spec_of(workload)
        if k % DTYPES[dtype].per_element:
            return f"fp4 packs two values in a byte, so K must be even, not {k}"
        if spec.acc_dtype == "int32" and k > MOST_INT8_K:
            return f"{dtype} is summed in int32, so K must be at most {MOST_INT8_K}, not {k}"
        if n % epilogue_of(spec).span:
            return f"{spec.activation} takes w's rows in pairs, so N must be even, not {n}"
        return spec.ggml.flaw(k) if spec.ggml else None

    def test_shapes(self, workload: Workload) -> list[Workload]:
        """In one of ggml's formats, K is ragged by whole blocks."""
        (m, n, k), format = mnk(workload), spec_of(workload).ggml
        if not format:
            return super().test_shapes(workload)
        ragged = {"m": m + 5, "n": n + 6, "k": max(k - format.size, format.size)}
        return [workload.resized(ragged), *super().test_shapes(workload)]

    def compatible_workloads(self, workload: Workload) -> list[Workload]:
        spec = spec_of(workload)
        choices: list[list[tuple[str, object]]] = [
            [(f"{side}_scale", layout) for layout in ("row", "tensor")]
            for side in "xw"
            if spec.scales_result(side)
        ]
        if spec.sparse and spec.pattern.slides and not spec.blocked:
            choices.append([("lifted", spec.lifted), ("lifted", not spec.lifted)])
        others = (self.with_options(workload, dict(some)) for some in itertools.product(*choices))
        return [other for other in others if other != workload]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, n, k), spec = mnk(workload), spec_of(workload)
        x = Operand("x", (m, x_columns(workload) // DTYPES[spec.x_dtype].per_element), spec.x_dtype)
        shape: tuple[int, ...] = n, k // DTYPES[spec.w_dtype].per_element
        if spec.sparse:
            shape = sparse_format.packed_shape(n, k, spec.w_dtype, spec.pattern)
        if spec.prepacked:
            shape = prepacked_format.packed_shape(n, shape[1], spec.w_dtype)
        if spec.expanded:
            shape = spec.expanded.packed_shape(n, k)
        shape = shape[0] // spec.w_parts, *shape[1:]
        heights = [-(-rows * shape[0] // n) for rows in spec.stack] or shape[
            :1
        ] * 2  # may be blocks
        ws = [
            Operand(name, (rows, *shape[1:]), spec.stored_dtype, weight=True)
            for name, rows in zip(spec.w_names, heights, strict=False)
        ]
        ws += [Operand("gain", (k,), spec.x_dtype)] * bool(spec.norm)
        others, epilogue, groups = [], epilogue_of(spec), -(-k // BLOCK)
        for step in epilogue.operands():
            columns = epilogue.narrowed(n, step)
            shape = (m,) if step.per == Per.ROW else (m,) * (step.per == Per.ELEMENT) + (columns,)
            is_scalar = step.may_be_scalar and getattr(spec, step.name) == "tensor"
            others.append(Operand(step.name, (1,) if is_scalar else shape, step.dtype))
        if spec.blocked:
            # A step of K needs one column of x's scales. cuBLASLt takes no other layout.
            others.append(Operand("x_scale", (m, groups), "fp32", column_major=True))
            others.append(Operand("w_scale", (-(-n // BLOCK), groups), "fp32"))
        others.sort(key=lambda operand: operand_names(spec).index(operand.name))
        if spec.stack:
            others = [
                Operand(name, (rows,), own.dtype)
                for own in others
                for name, rows in zip(stacked_names(own.name, spec.stack), spec.stack, strict=True)
            ]
        return x, *ws, *others

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, n, _), epilogue = mnk(workload), epilogue_of(spec_of(workload))
        return (Operand("y", (m, epilogue.narrowed(n)), epilogue.out_dtype),)

    def declare(self, workload: Workload) -> PrimFunc:
        from tuner.ops.gemm.declaration import declare

        return declare(spec_of(workload))

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        import torch

        spec, given = spec_of(workload), self.named(workload, inputs)
        x = low_precision.decode(given["x"], torch.float64)
        w = low_precision.decode(unpacked(workload, given["w"]), torch.float64)
        if spec.blocked:
            x, w = block_scaled(x, given["x_scale"], 1), block_scaled(w, given["w_scale"], BLOCK)
        return (epilogue_of(spec).in_torch(x @ w.T, given),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        import torch

        given, (_, n, k), spec = self.named(workload, inputs), mnk(workload), spec_of(workload)
        for name in (name for name in given if name in _TYPED):
            given[name].normal_(generator=generator)
        spread, w = _spread(workload), given["w"]
        if spec.packed:
            kind = DTYPES[spec.w_dtype]
            w = w.new_empty((n, k // kind.per_element), dtype=kind.torch)
        floats = spec.x_dtype in FLOATS
        low_precision.draw(given["x"], 1 if floats else spread, generator)
        low_precision.draw(w, k**-0.5 if floats else spread, generator)  # sums of unit variance
        if spec.sparse:
            given["w"].copy_(sparse_format.pack(w, spec.w_dtype, spec.pattern, prune=True))
        if spec.prepacked:
            packed = prepacked_format.pack(w, spec.w_dtype)
            given["w"].view(torch.int32).copy_(packed.view(torch.int32))
        if spec.expanded:
            expanded.draw(given["w"], w, spec.expanded, generator)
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
        if spec.x_dtype == "fp8":  # Hopper's tensor cores cut every partial sum to 14 bits
            absolute += 2**-8 * (max(k / 256, 1) if spec.fast_accum else 1)
        span = epilogue_of(spec).span
        absolute *= 8 ** (span - 1)  # the error of one of a pair is multiplied by the other
        if spec.x_dtype in LOW_PRECISION and spec.x_scale == spec.w_scale == "none":
            absolute *= (_spread(workload) ** 2 * math.sqrt(k)) ** span
        return Tolerance(epsilon if spec.activation == "none" else 2 * epsilon, absolute)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        named = dict(zip(self.arguments, arguments, strict=True))
        x, w, is_lifted = named["x"], named["w"], bool(options.get("lifted"))
        if x is None or w is None:
            raise TypeError(f"{'x' if x is None else 'w'} must be a torch.Tensor, not None")
        dtype, n, k = gemm_arguments.check_operands(x, w, named["bias"], is_lifted)
        for name in OPERANDS:
            check_float(name, named[name])
        rows, typed = tuple(x.shape[:-1]), [named[n] for n in _TYPED if named[n] is not None]
        given = {name: value for name, value in options.items() if value is not None}
        given |= gemm_arguments.scale_layouts(named["x_scale"], named["w_scale"], rows, n, k)
        given.setdefault("out_dtype", gemm_arguments.implied_out_dtype(dtype, typed, given))
        given |= {name: named[name] is not None for name in _TYPED}
        given["prepacked"] = w.data.dim() == 3
        if format := getattr(w, "low_bit", None):
            given |= format.options
        given |= {"w_dtype": w.w_dtype} if hasattr(w, "w_dtype") else {}
        sparsity = w.pattern if isinstance(w, PackedWeight) else DENSE
        workload = self.checked({"m": math.prod(rows), "n": n, "k": k}, dtype, given, sparsity)
        epilogue = epilogue_of(spec_of(workload))
        for step in epilogue.operands(Per.ELEMENT):
            shape = (*rows, epilogue.narrowed(n, step))
            gemm_arguments.check_like_result(step.name, named[step.name], shape, step.dtype)
        return Call(workload, ((*rows, epilogue.narrowed(n)),))


def _spread(workload: Workload) -> float:
    """The deviation of test codes: small where no scale would keep their sums within fp16."""
    spec = spec_of(workload)
    unscaled = spec.x_scale == spec.w_scale == "none" and spec.out_dtype != "int32"
    return 2.0 if unscaled else _CODE_SPREAD.get(spec.x_dtype, 1.0)
