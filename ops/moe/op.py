"""The operators that multiply each row by the weight of its group or its experts."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Operator, Tensors, Tolerance
from tuner.ops.core.workload import Options, Workload
from tuner.ops.moe.options import GROUPED_OPTIONS, MOE_OPTIONS, ExpertsSpec

if TYPE_CHECKING:
    from torch import Generator, Tensor

_MOST_ROWS = 2**31 - 1


def experts_hit(rows: int, experts: int) -> float:
    """How many get any of the rows, on average."""
    return experts * (1 - (1 - 1 / experts) ** rows)


def _check_indices(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if (dtype := str(getattr(tensor, "dtype", None))) not in ("torch.int32", "torch.int64"):
        raise TypeError(f"{name} has dtype {dtype}; it must be int32 or int64")
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {tuple(shape)}")


def _sizes_of(name: str, w: Tensor, transposed: bool) -> tuple[int, int, int]:
    """A weight's E, N and K."""
    if len(shape := check_alike({name: w})[1]) != 3:
        raise ValueError(f"{name} has shape {shape}; it must have a matrix for each expert")
    return (shape[0], shape[2], shape[1]) if transposed else (shape[0], shape[1], shape[2])


class Experts(Operator):
    dtypes = FLOATS

    @abstractmethod
    def rows(self, workload: Workload) -> int:
        """Those that are each multiplied by one expert."""

    @abstractmethod
    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]: ...

    def count(self, workload: Workload) -> int:
        """The number of its groups or experts."""
        return workload.sizes[1][1]

    def reference(self, workload: Workload, inputs: Tensors) -> tuple[Tensor, ...]:
        given = self.named(workload, inputs) | {"x": inputs[0].double()}
        return self.in_torch(workload, *map(given.get, self.arguments))

    def flaw(self, workload: Workload) -> str | None:
        if (rows := self.rows(workload)) > _MOST_ROWS:
            return f"{self.name} sorts at most 2^31 - 1 rows, not {rows}"
        return None

    def flops(self, workload: Workload) -> int:
        weights = (t for t in self.inputs(workload) if t.weight)
        return 2 * self.rows(workload) * sum(math.prod(t.shape[1:]) for t in weights)

    def traffic(self, workload: Workload) -> int:
        """An expert that gets no row is not read."""
        count = self.count(workload)
        share = experts_hit(self.rows(workload), count) / count
        return round(sum(t.nbytes * (share if t.weight else 1) for t in self.operands(workload)))


class GroupedGemm(Experts):
    name, summary = "grouped_gemm", "x[m, k] @ w[groups, n, k].T, for rows that come in groups"
    size_names, request_sizes = ("m", "groups", "n", "k"), ("m",)
    options: ClassVar = GROUPED_OPTIONS
    defaults = {
        "cuda": Defaults("bf16", [(m, 128, 1536, 2048) for m in (8, 128, 2048, 32768)]),
        "cpu": Defaults("fp32", [(m, 16, 768, 1024) for m in (4, 512)]),
    }
    arguments, optional = ("x", "w", "offsets", "bias"), ("bias",)

    def rows(self, workload: Workload) -> int:
        return workload.shape["m"]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, groups, n, k), spec = workload.shape.values(), ExpertsSpec.of(workload)
        return (
            Operand("x", (m, k), spec.dtype),
            Operand("w", spec.weight_shape(groups, n, k), spec.dtype, weight=True),
            Operand("offsets", (groups,), "int32"),
            *[Operand("bias", (groups, n), spec.dtype)] * spec.bias,
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("y", (workload.shape["m"], workload.shape["n"]), workload.dtype),)

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from tuner.ops.moe.reference import grouped

        x, w, offsets, bias = arguments
        return (grouped(x, w, offsets, bias, ExpertsSpec.of(workload).transposed),)

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        from tuner.ops.moe import drawing

        x, w, offsets, *bias = inputs
        for tensor in (x, *bias):
            tensor.normal_(generator=generator)
        drawing.draw_weights(w, x.shape[1], generator)
        drawing.draw_offsets(offsets, len(x), generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        epsilon, k = DTYPES[workload.dtype].epsilon, workload.shape["k"]
        return Tolerance(epsilon, epsilon + 8 * DTYPES["fp32"].epsilon * math.sqrt(k))

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        (x, w, offsets, bias), given = arguments, self.parse_options(options)
        dtype, shape = check_alike({"x": x})
        groups, n, k = _sizes_of("w", w, bool(given.get("transposed")))
        if len(shape) != 2 or shape[1] != k:
            raise ValueError(f"x has shape {shape}; it must be [rows, {k}] to match w")
        check_like("w", w, "x", x, tuple(w.shape))
        _check_indices("offsets", offsets, [groups])
        if bias is not None:
            check_like("bias", bias, "w", w, (groups, n))
        sizes = {"m": shape[0], "groups": groups, "n": n, "k": k}
        workload = self.checked(sizes, dtype, given | {"bias": bias is not None})
        return Call(workload, ((shape[0], n),))


class Moe(Experts):
    """A kernel may round the inner values, and each expert's result, to x's type."""

    name, summary = "moe", "the weighted sum of the MLPs of each token's k experts"
    size_names, request_sizes = ("tokens", "experts", "k", "hidden", "inner"), ("tokens",)
    options: ClassVar = MOE_OPTIONS
    defaults = {
        "cuda": Defaults("bf16", [(tokens, 128, 8, 2048, 768) for tokens in (1, 16, 256, 4096)]),
        "cpu": Defaults("fp32", [(tokens, 16, 4, 1024, 384) for tokens in (1, 128)]),
    }
    arguments = ("x", "gate_up", "down", "weights", "ids", "gate_up_bias", "down_bias")
    optional = arguments[-2:]

    def rows(self, workload: Workload) -> int:
        return workload.shape["tokens"] * workload.shape["k"]

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        needs_gate = given.get("interleaved") or given.get("limit")
        if given.get("gated") is False and (needs_gate or given.get("activation") == "swiglu_oai"):
            raise ValueError("interleaved, limit and swiglu_oai are for experts with a gate")
        return given

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (tokens, count, k, hidden, inner), spec = workload.shape.values(), ExpertsSpec.of(workload)
        dtype, n = spec.dtype, spec.parts * inner
        biases = {"gate_up_bias": n, "down_bias": hidden} if spec.bias else {}
        return (
            Operand("x", (tokens, hidden), dtype),
            Operand("gate_up", spec.weight_shape(count, n, hidden), dtype, weight=True),
            Operand("down", spec.weight_shape(count, hidden, inner), dtype, weight=True),
            Operand("weights", (tokens, k), "fp32"),
            Operand("ids", (tokens, k), "int32"),
            *(Operand(name, (count, width), dtype) for name, width in biases.items()),
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        shape = workload.shape["tokens"], workload.shape["hidden"]
        return (Operand("y", shape, workload.dtype),)

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from tuner.ops.moe.reference import mixture

        return (mixture(ExpertsSpec.of(workload), *arguments),)

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        from tuner.ops.moe import drawing

        x, gate_up, down, weights, ids, *biases = inputs
        _, experts, k, hidden, inner = workload.shape.values()
        x.normal_(generator=generator)
        for bias in biases:
            bias.normal_(std=0.5, generator=generator)
        drawing.draw_weights(gate_up, hidden, generator)
        drawing.draw_weights(down, inner, generator)
        weights.uniform_(0.5 / k**0.5, 1 / k**0.5, generator=generator)
        drawing.draw_ids(ids, experts, generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        """With few inner values, the error of one large one is not averaged out."""
        epsilon, (*_, hidden, inner) = DTYPES[workload.dtype].epsilon, workload.shape.values()
        sums = 8 * DTYPES["fp32"].epsilon * (math.sqrt(hidden) + math.sqrt(inner))
        return Tolerance(epsilon, (2 * epsilon + sums) * (1 + 8 / math.sqrt(inner)))

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        (x, gate_up, down, weights, ids, *biases), given = arguments, self.parse_options(options)
        dtype, shape = check_alike({"x": x})
        transposed = bool(given.get("transposed"))
        experts, hidden, inner = _sizes_of("down", down, transposed)
        count, n, depth = _sizes_of("gate_up", gate_up, transposed)
        for name, own in (("gate_up", depth), ("down", hidden)):
            if shape[-1:] != (own,):
                raise ValueError(f"{name} is for a hidden size of {own}, but x has shape {shape}")
        if count != experts or n not in (2 * inner, inner):
            wanted = (experts, hidden, 2 * inner) if transposed else (experts, 2 * inner, hidden)
            raise ValueError(
                f"gate_up has shape {tuple(gate_up.shape)}; it must be {wanted} to match down,"
                f" or have {inner} in place of {2 * inner} if there is no gate"
            )
        for name, w in (("gate_up", gate_up), ("down", down)):
            check_like(name, w, "x", x, tuple(w.shape))
        check_alike({"weights": weights})
        if not weights.dim() or weights.shape[:-1] != shape[:-1]:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}; it must have k values for each token"
                f" of x, which is {shape}"
            )
        _check_indices("ids", ids, weights.shape)
        if (biases[0] is None) != (biases[1] is None):
            raise ValueError("give both gate_up_bias and down_bias, or neither")
        for name, bias, width in zip(self.optional, biases, (n, hidden), strict=True):
            if bias is not None:
                check_like(name, bias, "x", x, (experts, width))
        sizes = math.prod(shape[:-1]), experts, weights.shape[-1], hidden, inner
        given |= {"bias": biases[0] is not None, "gated": bool(n == 2 * inner)}
        workload = self.checked(dict(zip(self.size_names, sizes, strict=True)), dtype, given)
        return Call(workload, (shape,))
