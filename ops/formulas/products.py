"""Products of one x with several weights, each of which is read where it lies."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.epilogue import InputNorm, Per
from tuner.ops.core.operator import Defaults, Option
from tuner.ops.core.parsing import number_parser, parse_bool
from tuner.ops.core.workload import Workload
from tuner.ops.declared.graph import Graph, Parameter, Stage
from tuner.ops.declared.nodes import Node, axes_of, axis, call, const
from tuner.ops.declared.product import Product
from tuner.ops.formulas.base import formula_options, load, numbered, size
from tuner.ops.formulas.packed import OPTIONS as PACKING, rows_of
from tuner.ops.formulas.rows import broadcastable, matrix_operand
from tuner.ops.formulas.scaled import OPTIONS as SCALING, Reads, ScaledProducts, scaled
from tuner.ops.formulas.stages import COLUMN, Rows

if TYPE_CHECKING:
    from torch import Tensor

_M, _K = size("m"), size("k")
_PER = {"e": Per.ELEMENT, "c": Per.COLUMN, "r": Per.ROW}


_NORM_OPTIONS = {
    "gain": Option(False, parse_bool, "x first goes through an RMS norm with this weight"),
    "eps": Option(0.0, number_parser(), "of that norm"),
    "plus_one": Option(False, parse_bool, "that norm adds one to its weight, as Gemma's does"),
}


class _Products(ScaledProducts):
    """With a norm, x times its gain is rounded to x's type, and the sums are scaled afterwards."""

    request_sizes = ("m",)

    @abstractmethod
    def declared(self, workload: Workload) -> tuple[Graph, Product]: ...

    def build(self, workload: Workload) -> Graph:
        return _declared(self, workload)[0]

    def product(self, workload: Workload) -> Product:
        return _declared(self, self.form_of(workload))[1]

    def norm(self, workload: Workload) -> InputNorm | None:
        given = self.all_options(workload)
        return InputNorm(float(given["eps"]), bool(given["plus_one"])) if given["gain"] else None

    def flops(self, workload: Workload) -> int:
        weights = (t.numel for t in self.unpacked(workload) if t.weight)
        return 2 * workload.shape["m"] * sum(weights)

    def factors(self, workload: Workload, widths: Mapping[str, Node]) -> list[Parameter]:
        """x, the weights with so many rows, and any gain. All have one type."""
        shapes = {"x": (_M, _K)} | {name: (n, _K) for name, n in widths.items()}
        shapes |= {"gain": (_K,)} if self.norm(workload) else {}  # type: ignore[dict-item]
        return [Parameter(name, workload.dtype, shape) for name, shape in shapes.items()]

    def linear(self, workload: Workload, weight: str, n: Node) -> list[Stage]:
        """The stages of a product, which is the last of them."""
        (i, j), r, norm = axes_of((_M, n)), axis("r", _K), self.norm(workload)
        x = plain = load("x", i, r)
        if norm:
            x = call("mul", plain, load("gain", r))
            x = call("add", x, plain) if norm.plus_one else x
            x = x if workload.dtype == "fp32" else Node("round", (x,), workload.dtype, "float")
        sums = Stage(f"{weight}.sums", (_M, n), _sum(call("mul", x, load(weight, j, r)), r))
        if not norm:
            return [sums]
        squares = Stage(f"{weight}.squares", (_M,), _sum(call("mul", plain, plain), r))
        mean = call("div", squares.load(), call("to_float", _K))
        scaled = call("mul", sums.load(), call("rsqrt", call("add", mean, const(norm.eps))))
        return [sums, squares, Stage(f"{weight}.scaled", (_M, n), scaled)]

    def normed(self, workload: Workload, given: Mapping[str, Any]) -> Tensor:
        """x as the weights meet it, in torch."""
        x: Tensor = given["x"]
        if not (norm := self.norm(workload)):
            return x
        wide = x.float()
        factor = (wide.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        gain: Tensor = given["gain"].float() + norm.plus_one
        return (wide * factor * gain).to(x.dtype)


@lru_cache(1024)
def _declared(op: _Products, form: Workload) -> tuple[Graph, Product]:
    return op.declared(form)


def _sum(value: Node, along: Node) -> Node:
    return Node("reduce", (value, along), "add", "float")


class FusedGemm(_Products):
    name = "fused_gemm"
    summary = "a formula of p0 = x[m, k] @ w0[n, k].T, p1 likewise, e[m, n], c[n] and r[m]"
    size_names = ("m", "n", "k")
    epilogue_operands = (*numbered("e", 2), *numbered("c", 3), "r0")
    arguments = ("x", "w0", "w1", "gain", *epilogue_operands, "x_scale", "w0_scale", "w1_scale")
    optional = arguments[2:]
    options: ClassVar = formula_options("p0*sigmoid(p0)*p1") | _NORM_OPTIONS | PACKING | SCALING
    defaults = {
        "cuda": Defaults("bf16", [(m, 8192, 2048) for m in (1, 16, 2048)]),
        "cpu": Defaults("fp32", [(m, 1536, 576) for m in (1, 256)]),
    }

    def declared(self, workload: Workload) -> tuple[Graph, Product]:
        (formula, *more), n = self.results_of(workload), size("n")
        sums = self.used(workload, ("p0", "p1"))
        weights = {f"w{name[1]}": n for name in sums}
        products = [self.linear(workload, name, n) for name in weights]
        operands = {name: matrix_operand(name) for name in self.epilogue_operands}
        scales, (i,) = self.scales(workload, weights), axes_of([_M])
        elements = {name: own for name, (_, own) in operands.items()}
        for name, weight, stages in zip(sums, weights, products, strict=True):
            own, _ = scaled(load(stages[-1].name, i, COLUMN), scales, weight, i, COLUMN)
            elements[name] = n, own
        rows = Rows((_M,), elements)
        last = rows.result("y0", formula, n)
        if more or sums[:1] != ["p0"] or rows.stages[1:]:
            raise ValueError("the formula must be one result of p0, with no reduction")
        factors, result = self.factors(workload, weights), self.parameter(workload, "y0", _M, n)
        others = [
            self.parameter(workload, t, *operands[t][0]) for t in self.used(workload, operands)
        ]
        places = {"e": last.indices, "c": last.indices[1:], "r": last.indices[:1]}
        read: Reads = {}
        for weight, stages in zip(weights, products, strict=True):
            read |= scaled(stages[-1].load(), scales, weight, *last.indices)[1]
        read |= {load(own.name, *places[own.name[0]]): (own, _PER[own.name[0]]) for own in others}
        product = Product(
            factors[0],
            tuple(factors[1 : 1 + len(sums)]),
            tuple(own[-1].load() for own in products),
            read,
            last.body,
            result,
            norm=self.norm(workload),
            parameters=(*factors, *scales.values(), *others),
        )
        stages = [*(stage for own in products for stage in own), last]
        return self.assembled(product.parameters, [result], stages), product

    def sizes_of(self, given: Mapping[str, Any]) -> Sequence[Any]:
        return given["x"].shape[0], rows_of(given["w0"]), given["x"].shape[1]

    def test_shapes(self, workload: Workload) -> list[Workload]:
        """A packed weight has whole blocks, but may be ragged otherwise."""
        m, n, _ = workload.shape.values()
        ragged = workload.resized({"m": m + 5, "n": n + 64, "k": self.ragged_k(workload)})
        return [ragged] * self.spec(workload).in_blocks + super().test_shapes(workload)

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from tuner.ops.formulas.in_torch import evaluated

        given = self.decoded(workload, dict(zip(self.arguments, arguments, strict=True)))
        x, used = self.normed(workload, given), self.used(workload, ("p0", "p1"))
        sums = {name: self.product_in_torch(x, given, f"w{name[1]}") for name in used}
        given = sums | broadcastable({name: given[name] for name in self.epilogue_operands})
        return self.rounded(workload, evaluated(self.results_of(workload), given))


class QkvGemm(_Products):
    name = "qkv_gemm"
    summary = "x[m, k] times wq[q, k], wk[kv, k] and wv[kv, k], side by side in one result"
    size_names = ("m", "q", "kv", "k")
    weights, biases = ("wq", "wk", "wv"), ("bias", "k_bias", "v_bias")
    arguments = ("x", *weights, "gain", *biases, "x_scale", "wq_scale", "wk_scale", "wv_scale")
    optional = arguments[4:]
    options: ClassVar = (
        {"bias": Option(False, parse_bool, "each has a bias")} | _NORM_OPTIONS | PACKING | SCALING
    )
    defaults = {
        "cuda": Defaults("bf16", [(m, 4096, 1024, 4096) for m in (1, 16, 2048)]),
        "cpu": Defaults("fp32", [(m, 576, 192, 576) for m in (1, 256)]),
    }

    def declared(self, workload: Workload) -> tuple[Graph, Product]:
        q, kv = size("q"), size("kv")
        widths, starts = {"wq": q, "wk": kv, "wv": kv}, (const(0), q, call("add", q, kv))
        shape = _M, call("add", starts[-1], kv)
        factors, (i, j) = self.factors(workload, widths), axes_of(shape)
        scales, dtype = self.scales(workload, widths), self.float_type(workload)
        biases = {
            weight: Parameter(name, dtype, (widths[weight],))
            for weight, name in zip(widths, self.biases, strict=True)
            if "bias" in workload.options
        }

        def finished(sums: Node, weight: str, column: Node) -> tuple[Node, Reads]:
            """An element of one weight's result, and the operands that it reads."""
            value, read = scaled(sums, scales, weight, i, column)
            if not biases:
                return value, read
            bias = load(biases[weight].name, column)
            return call("add", value, bias), read | {bias: (biases[weight], Per.COLUMN)}

        stages, whole = list[Stage](), None
        for at, (name, n) in enumerate(widths.items()):
            stages += self.linear(workload, name, n)
            column = call("clamp", call("sub", j, starts[at]), n)
            own, _ = finished(load(stages[-1].name, i, column), name, column)
            whole = call("select", call("lt", j, starts[at]), whole, own) if whole else own
        assert whole
        result, total = Parameter("y0", dtype, shape), load("p0")
        epilogue, operands = finished(total, "wq", j)
        # A stack's GEMM takes every operand once for each weight, even the scale of x.
        of_x = [own for name, own in scales.items() if name == "x"] * (len(widths) - 1)
        product = Product(
            factors[0],
            tuple(factors[1:4]),
            (total,),
            operands,
            epilogue,
            result,
            norm=self.norm(workload),
            parameters=(*factors, *of_x, *scales.values(), *biases.values()),
        )
        stages.append(Stage("y0", shape, whole))
        return self.assembled([*dict.fromkeys(product.parameters)], [result], stages), product

    def sizes_of(self, given: Mapping[str, Any]) -> Sequence[Any]:
        return given["x"].shape[0], rows_of(given["wq"]), rows_of(given["wk"]), given["x"].shape[1]

    def test_shapes(self, workload: Workload) -> list[Workload]:
        """Kernels need whole boxes of each weight, so those are kept."""
        m, q, kv, _ = workload.shape.values()
        return [
            workload.resized({"m": m + 5, "q": q + 64, "k": self.ragged_k(workload)}),
            workload.resized({"m": (m + 1) // 2, "kv": kv + 64}),
        ]

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        import torch

        given = self.decoded(workload, dict(zip(self.arguments, arguments, strict=True)))
        x = self.normed(workload, given)
        pairs = zip(self.weights, self.biases, strict=True)
        results = [self.product_in_torch(x, given, name, given[bias]) for name, bias in pairs]
        return (torch.cat(results, 1).to(DTYPES[self.float_type(workload)].torch),)
