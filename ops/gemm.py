"""Dense matrix product in the layout of a linear layer: y[M, N] = x[M, K] @ w[N, K].T + bias."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from tuner.ops.dtypes import DTYPES, find_dtype
from tuner.ops.operator import Call, Defaults, Operand, Operator, Option, Tolerance
from tuner.ops.parsing import parse_bool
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


def mnk(workload: Workload) -> tuple[int, int, int]:
    """A GEMM workload's sizes."""
    (_, m), (_, n), (_, k) = workload.sizes
    return m, n, k


def has_bias(workload: Workload) -> bool:
    return bool(workload.options.get("bias"))


class Gemm(Operator):
    """Products are summed in fp32, and rounded once, after the bias is added."""

    name = "gemm"
    aliases = ("matmul", "linear")
    summary = "y[m, n] = x[m, k] @ w[n, k].T + bias[n]"
    size_names = ("m", "n", "k")
    request_sizes = ("m",)
    dtypes = ("bf16", "fp16", "fp32")
    options: ClassVar = {"bias": Option(False, parse_bool, "add a vector to every row")}
    defaults: ClassVar = {
        "cuda": Defaults("bf16", _GPU_SHAPES),
        "cpu": Defaults("fp32", _CPU_SHAPES),
    }
    arguments = ("x", "w", "bias")

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        m, n, k = mnk(workload)
        x = Operand("x", (m, k), workload.dtype)
        w = Operand("w", (n, k), workload.dtype, weight=True)
        return (x, w, Operand("bias", (n,), workload.dtype)) if has_bias(workload) else (x, w)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        m, n, _ = mnk(workload)
        return (Operand("y", (m, n), workload.dtype),)

    def declare(self, workload: Workload) -> PrimFunc:
        from tvm import tirx
        from tvm.script import tirx as T

        m, n, k = (tirx.Var(name, "int64") for name in self.size_names)
        dtype, biased = DTYPES[workload.dtype].long_name, has_bias(workload)
        # TVM assumes 64-byte alignment unless told otherwise, and a sliced tensor then segfaults.
        align = DTYPES[workload.dtype].itemsize

        @T.prim_func(s_tir=True)
        def main(x_: T.handle, w_: T.handle, bias_: T.handle, y_: T.handle) -> None:
            T.func_attr({"tirx.noalias": True})  # lets LLVM keep a tile of sums in registers
            x = T.match_buffer(x_, (m, k), dtype, align=align)
            w = T.match_buffer(w_, (n, k), dtype, align=align)
            bias = T.match_buffer(bias_, (n,), dtype, align=align)
            y = T.match_buffer(y_, (m, n), dtype, align=align)
            x32 = T.sblock_alloc_buffer((m, k), "float32")
            w32 = T.sblock_alloc_buffer((n, k), "float32")
            sums = T.sblock_alloc_buffer((m, n), "float32")
            for i, r in T.grid(m, k):
                with T.sblock("widen_x"):
                    vi, vr = T.axis.remap("SS", [i, r])
                    x32[vi, vr] = T.cast(x[vi, vr], "float32")
            for j, r in T.grid(n, k):
                with T.sblock("widen_w"):
                    vj, vr = T.axis.remap("SS", [j, r])
                    w32[vj, vr] = T.cast(w[vj, vr], "float32")
            for i, j, r in T.grid(m, n, k):
                with T.sblock("product"):
                    vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                    with T.init():
                        sums[vi, vj] = T.float32(0)
                    sums[vi, vj] += x32[vi, vr] * w32[vj, vr]
            for i, j in T.grid(m, n):
                with T.sblock("epilogue"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    if biased:
                        y[vi, vj] = T.cast(sums[vi, vj] + T.cast(bias[vj], "float32"), dtype)
                    else:
                        y[vi, vj] = T.cast(sums[vi, vj], dtype)

        return self.signed(main, workload)

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        x, w, *bias = inputs
        y = x.double() @ w.double().T
        return (y.add_(bias[0].double()) if bias else y,)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        x, w, *bias = inputs
        w.normal_(std=mnk(workload)[2] ** -0.5, generator=generator)  # outputs of unit variance
        for tensor in (x, *bias):
            tensor.normal_(generator=generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        # One unit in the last place of the result and of a typical sum, plus the random walk of
        # K roundings in fp32.
        epsilon = DTYPES[workload.dtype].epsilon
        walk = 8 * DTYPES["fp32"].epsilon * math.sqrt(mnk(workload)[2])
        return Tolerance(relative=epsilon, absolute=epsilon + walk)

    def flops(self, workload: Workload) -> int:
        return 2 * math.prod(mnk(workload))

    def describe(
        self, arguments: Sequence[Tensor | None], options: Mapping[str, OptionValue]
    ) -> Call:
        x, w, bias = arguments
        if x is None or w is None:
            raise TypeError(f"{'x' if x is None else 'w'} must be a torch.Tensor, not None")
        dtype = find_dtype(x.dtype)
        if dtype not in self.dtypes:
            raise TypeError(f"x has dtype {x.dtype}; gemm takes {', '.join(self.dtypes)}")
        for name, other in (("w", w), ("bias", bias)):
            if other is not None and other.dtype != x.dtype:
                raise TypeError(f"{name} has dtype {other.dtype}; it must match x, {x.dtype}")
        if w.dim() != 2:
            raise ValueError(f"w has shape {tuple(w.shape)}; it must be [N, K]")
        n, k = w.shape
        if x.shape[-1:] != (k,):
            raise ValueError(
                f"x has shape {tuple(x.shape)}; it must be [..., {k}] to match w [{n}, {k}]"
            )
        if bias is not None and bias.shape != (n,):
            raise ValueError(f"bias has shape {tuple(bias.shape)}; it must be [{n}] to match w")
        sizes = (("m", math.prod(x.shape[:-1])), ("n", n), ("k", k))
        settings = self.settings({**options, "bias": bias is not None})
        return Call(Workload(self.name, sizes, dtype, settings=settings), ((*x.shape[:-1], n),))
