"""The operators that multiply each row by the weight of its group or its experts."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Tensors, Tolerance
from tuner.ops.core.workload import Options, Workload
from tuner.ops.gemm.shorthand import TakesLowBit
from tuner.ops.moe import options as moe_options
from tuner.ops.moe.arguments import check_indices, sizes_of, storage_of
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.weights.lowbit.format import BLOCK_ROWS

if TYPE_CHECKING:
    from torch import Generator, Tensor

_MOST_ROWS = 2**31 - 1
_LAYOUT = "; a weight is [E, N, K], or [E, K, N] with transposed=True"


def experts_hit(rows: int, experts: int) -> float:
    """How many get any of the rows, on average."""
    return experts * (1 - (1 - 1 / experts) ** rows)


def _fp8_sums(workload: Workload) -> float:
    """The error of a product in fp8, whose partial sums Hopper's tensor cores cut to 14 bits."""
    return 2**-8 * (ExpertsSpec.of(workload).w_dtype == "fp8")


class Experts(TakesLowBit):
    """A kernel may round what an fp8 or int8 weight with a scale multiplies to that type too."""

    dtypes = sparse_dtypes = FLOATS

    @abstractmethod
    def rows(self, workload: Workload) -> int:
        """Those that are each multiplied by one expert."""

    @abstractmethod
    def matrices(self, workload: Workload) -> dict[str, tuple[int, int]]:
        """The N and the K of each weight."""

    @abstractmethod
    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]: ...

    def count(self, workload: Workload) -> int:
        """The number of its groups or experts."""
        return workload.sizes[1][1]

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        return moe_options.reconcile(dtype, sparsity, given)

    def _weights(self, workload: Workload) -> tuple[list[Operand], list[Operand]]:
        """The weights, and any scales."""
        spec, count = ExpertsSpec.of(workload), self.count(workload)
        sized = [(name, count, *shape) for name, shape in self.matrices(workload).items()]
        scales = [spec.scale(*own) for own in sized if spec.scaled]
        return [spec.weight(*own) for own in sized], scales

    def _fill_factors(
        self, workload: Workload, given: Mapping[str, Tensor], generator: Generator
    ) -> None:
        from tuner.ops.moe import drawing

        spec = ExpertsSpec.of(workload)
        drawing.draw_x(given["x"], spec, generator)
        for name, shape in self.matrices(workload).items():
            drawing.draw_weights(given[name], given.get(f"{name}_scale"), shape, spec, generator)

    def reference(self, workload: Workload, inputs: Tensors) -> tuple[Tensor, ...]:
        given = self.named(workload, inputs) | {"x": inputs[0].double()}
        return self.in_torch(workload, *map(given.get, self.arguments))

    def flaw(self, workload: Workload) -> str | None:
        if (rows := self.rows(workload)) > _MOST_ROWS:
            return f"{self.name} sorts at most 2^31 - 1 rows, not {rows}"
        return None

    def flops(self, workload: Workload) -> int:
        return 2 * self.rows(workload) * sum(map(math.prod, self.matrices(workload).values()))

    def traffic(self, workload: Workload) -> int:
        """An expert that gets no row is not read."""
        count = self.count(workload)
        share = experts_hit(self.rows(workload), count) / count
        return round(sum(t.nbytes * (share if t.weight else 1) for t in self.operands(workload)))


class GroupedGemm(Experts):
    name, summary = "grouped_gemm", "x[m, k] @ w[groups, n, k].T, for rows that come in groups"
    size_names, request_sizes = ("m", "groups", "n", "k"), ("m",)
    options: ClassVar = moe_options.GROUPED_OPTIONS
    defaults = {
        "cuda": Defaults("bf16", [(m, 128, 1536, 2048) for m in (8, 128, 2048, 32768)]),
        "cpu": Defaults("fp32", [(m, 16, 768, 1024) for m in (4, 512)]),
    }
    arguments = ("x", "w", "offsets", "bias", "w_scale")
    optional, packable = arguments[3:], ("w",)

    def rows(self, workload: Workload) -> int:
        return workload.shape["m"]

    def matrices(self, workload: Workload) -> dict[str, tuple[int, int]]:
        return {"w": (workload.shape["n"], workload.shape["k"])}

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (m, groups, n, k), spec = workload.shape.values(), ExpertsSpec.of(workload)
        weights, scales = self._weights(workload)
        return (
            Operand("x", (m, k), spec.dtype),
            *weights,
            Operand("offsets", (groups,), "int32"),
            *[Operand("bias", (groups, n), spec.dtype)] * spec.bias,
            *scales,
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("y", (workload.shape["m"], workload.shape["n"]), workload.dtype),)

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from tuner.ops.moe.reference import Matrices, grouped

        x, w, offsets, bias, scale = arguments
        own = Matrices(ExpertsSpec.of(workload), w, scale, self.matrices(workload)["w"])
        return (grouped(x, own, offsets, bias),)

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        from tuner.ops.moe import drawing

        given = self.named(workload, inputs)
        self._fill_factors(workload, given, generator)
        if "bias" in given:
            given["bias"].normal_(generator=generator)
        drawing.draw_offsets(given["offsets"], self.rows(workload), generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        epsilon, k = DTYPES[workload.dtype].epsilon, workload.shape["k"]
        sums = 8 * DTYPES["fp32"].epsilon * math.sqrt(k) + _fp8_sums(workload)
        return Tolerance(epsilon, epsilon + sums)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        (x, w, offsets, bias, scale), given = arguments, self.parse_options(options)
        dtype, shape = check_alike({"x": x})
        groups, n, k = sizes_of("w", w, bool(given.get("transposed")))
        if len(shape) != 2 or shape[1] != k:
            raise ValueError(f"x has shape {shape}; it must be [rows, {k}] to match w{_LAYOUT}")
        stored, sparsity = storage_of(x, {"w": w}, [scale])
        check_indices("offsets", offsets, [groups])
        if bias is not None:
            check_like("bias", bias, "x", x, (groups, n))
        sizes = {"m": shape[0], "groups": groups, "n": n, "k": k}
        workload = self.checked(sizes, dtype, given | stored | {"bias": bias is not None}, sparsity)
        return Call(workload, ((shape[0], n),))


class Moe(Experts):
    """A kernel may round the inner values, and each expert's result, to x's type."""

    name, summary = "moe", "the weighted sum of the MLPs of each token's k experts"
    size_names, request_sizes = ("tokens", "experts", "k", "hidden", "inner"), ("tokens",)
    options: ClassVar = moe_options.MOE_OPTIONS
    defaults = {
        "cuda": Defaults("bf16", [(tokens, 128, 8, 2048, 768) for tokens in (1, 16, 256, 4096)]),
        "cpu": Defaults("fp32", [(tokens, 16, 4, 1024, 384) for tokens in (1, 128)]),
    }
    packable = ("gate_up", "down")
    optional = ("gate_up_bias", "down_bias", "gate_up_scale", "down_scale")
    arguments = ("x", *packable, "weights", "ids", *optional)

    def rows(self, workload: Workload) -> int:
        return workload.shape["tokens"] * workload.shape["k"]

    def matrices(self, workload: Workload) -> dict[str, tuple[int, int]]:
        (*_, hidden, inner), parts = workload.shape.values(), ExpertsSpec.of(workload).parts
        return {"gate_up": (parts * inner, hidden), "down": (hidden, inner)}

    def flaw(self, workload: Workload) -> str | None:
        if ExpertsSpec.of(workload).packed and (inner := workload.shape["inner"]) % BLOCK_ROWS:
            return f"packed experts need an inner size that is a multiple of 64, not {inner}"
        return super().flaw(workload)

    def test_shapes(self, workload: Workload) -> list[Workload]:
        """Packed and scaled weights are ragged too, but for whole blocks of the inner size."""
        tokens, experts, _, hidden, inner = workload.shape.values()
        ragged = {"tokens": tokens + 5, "experts": min(experts + 1, 7), "inner": inner + BLOCK_ROWS}
        ragged["hidden"] = hidden - 16 * (hidden > 32)
        own = [] if ExpertsSpec.of(workload).plain else [workload.resized(ragged)]
        return own + super().test_shapes(workload)

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        (tokens, count, k, hidden, _), spec = workload.shape.values(), ExpertsSpec.of(workload)
        (weights, scales), matrices = self._weights(workload), self.matrices(workload).items()
        biases = [Operand(f"{name}_bias", (count, n), spec.dtype) for name, (n, _) in matrices]
        return (
            Operand("x", (tokens, hidden), spec.dtype),
            *weights,
            Operand("weights", (tokens, k), "fp32"),
            Operand("ids", (tokens, k), "int32"),
            *biases * spec.bias,
            *scales,
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        shape = workload.shape["tokens"], workload.shape["hidden"]
        return (Operand("y", shape, workload.dtype),)

    def in_torch(
        self, workload: Workload, *arguments: Any, quantizes: bool = False
    ) -> tuple[Tensor, ...]:
        from tuner.ops.moe.reference import Matrices, mixture

        spec, given = ExpertsSpec.of(workload), dict(zip(self.arguments, arguments, strict=True))
        gate_up, down = (
            Matrices(spec, given[name], given[f"{name}_scale"], shape)
            for name, shape in self.matrices(workload).items()
        )
        routing = (given[name] for name in ("weights", "ids", *self.optional[:2]))
        return (mixture(given["x"], gate_up, down, *routing, quantizes=quantizes),)

    def excusing_ties(
        self, workload: Workload, inputs: Tensors, outputs: Tensors, expected: Tensors
    ) -> Tensors:
        """A kernel that quantises the inner values may have the noise that the reference gets so.

        Which way a value goes is a near tie, so only the size of each row's noise can be compared.
        """
        if not ExpertsSpec.of(workload).scaled:
            return expected
        exact, absolute = expected[0], self.tolerance(workload).absolute
        if (error := outputs[0] - exact).abs().max() <= absolute:
            return expected
        given = self.named(workload, inputs) | {"x": inputs[0].double()}
        noise = self.in_torch(workload, *map(given.get, self.arguments), quantizes=True)[0] - exact
        if not (error - noise).norm() < error.norm():  # so it is not that noise
            return expected
        size, allowed = (own.square().mean(1, keepdim=True).sqrt() for own in (error, noise))
        allowed = allowed.where(size <= 1.25 * allowed + absolute / 2, 0)
        return [exact + error.clamp(-7 * allowed, 7 * allowed)]

    def fill(self, workload: Workload, inputs: Tensors, generator: Generator) -> None:
        from tuner.ops.moe import drawing

        given, k = self.named(workload, inputs), workload.shape["k"]
        self._fill_factors(workload, given, generator)
        for name in (name for name in given if name.endswith("_bias")):
            given[name].normal_(std=0.5, generator=generator)
        given["weights"].uniform_(0.5 / k**0.5, 1 / k**0.5, generator=generator)
        drawing.draw_ids(given["ids"], self.count(workload), generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        """With few inner values, the error of one large one is not averaged out."""
        epsilon, (*_, hidden, inner) = DTYPES[workload.dtype].epsilon, workload.shape.values()
        sums = 8 * DTYPES["fp32"].epsilon * (math.sqrt(hidden) + math.sqrt(inner))
        sums += 2 * _fp8_sums(workload)
        return Tolerance(epsilon, (2 * epsilon + sums) * (1 + 8 / math.sqrt(inner)))

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        (x, gate_up, down, weights, ids, *rest), given = arguments, self.parse_options(options)
        dtype, shape = check_alike({"x": x})
        biases, transposed = rest[:2], bool(given.get("transposed"))
        experts, hidden, inner = sizes_of("down", down, transposed)
        count, n, depth = sizes_of("gate_up", gate_up, transposed)
        for name, own in (("gate_up", depth), ("down", hidden)):
            if shape[-1:] != (own,):
                raise ValueError(
                    f"{name} is for a hidden size of {own}, but x has shape {shape}{_LAYOUT}"
                )
        if count != experts or n not in (2 * inner, inner):
            wanted = (experts, hidden, 2 * inner) if transposed else (experts, 2 * inner, hidden)
            raise ValueError(
                f"gate_up has shape {tuple(gate_up.shape)}; it must be {wanted} to match down,"
                f" or have {inner} in place of {2 * inner} if there is no gate"
            )
        stored, sparsity = storage_of(x, {"gate_up": gate_up, "down": down}, rest[2:])
        check_alike({"weights": weights})
        if not weights.dim() or weights.shape[:-1] != shape[:-1]:
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}; it must have k values for each token"
                f" of x, which is {shape}"
            )
        check_indices("ids", ids, weights.shape)
        if (biases[0] is None) != (biases[1] is None):
            raise ValueError("give both gate_up_bias and down_bias, or neither")
        for name, bias, width in zip(self.optional, biases, (n, hidden), strict=False):
            if bias is not None:
                check_like(name, bias, "x", x, (experts, width))
        sizes = math.prod(shape[:-1]), experts, weights.shape[-1], hidden, inner
        given |= stored | {"bias": biases[0] is not None, "gated": bool(n == 2 * inner)}
        named = dict(zip(self.size_names, sizes, strict=True))
        return Call(self.checked(named, dtype, given, sparsity), (shape,))
