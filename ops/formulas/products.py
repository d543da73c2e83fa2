"""Products of one x with several weights, each of which is read where it lies."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.epilogue import InputNorm, Per
from tuner.ops.core.operator import Defaults, Option
from tuner.ops.core.parsing import number_parser, parse_bool
from tuner.ops.core.workload import Workload
from tuner.ops.declared.graph import Graph, Parameter, Stage
from tuner.ops.declared.nodes import Node, axes_of, axis, call, const
from tuner.ops.declared.product import Product
from tuner.ops.formulas.base import formula_options, load, numbered, size
from tuner.ops.formulas.packed import OPTIONS as PACKING, PackedProducts, rows_of
from tuner.ops.formulas.rows import broadcastable, matrix_operand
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


class _Products(PackedProducts):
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
        weights = (t.numel for t in self.as_floats(workload) if t.weight)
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
    arguments = ("x", "w0", "w1", "gain", *epilogue_operands)
    optional = arguments[2:]
    options: ClassVar = formula_options("p0*sigmoid(p0)*p1") | _NORM_OPTIONS | PACKING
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
        rows = Rows(
            (_M,),
            {name: own for name, (_, own) in operands.items()}
            | {
                name: (n, load(own[-1].name, *axes_of([_M]), COLUMN))
                for name, own in zip(sums, products, strict=True)
            },
        )
        last = rows.result("y0", formula, n)
        if more or sums[:1] != ["p0"] or rows.stages[1:]:
            raise ValueError("the formula must be one result of p0, with no reduction")
        factors, result = self.factors(workload, weights), self.parameter(workload, "y0", _M, n)
        others = [
            self.parameter(workload, t, *operands[t][0]) for t in self.used(workload, operands)
        ]
        places = {"e": last.indices, "c": last.indices[1:], "r": last.indices[:1]}
        product = Product(
            factors[0],
            tuple(factors[1 : 1 + len(sums)]),
            tuple(own[-1].load() for own in products),
            {load(own.name, *places[own.name[0]]): (own, _PER[own.name[0]]) for own in others},
            last.body,
            result,
            norm=self.norm(workload),
            parameters=(*factors, *others),
        )
        stages = [*(stage for own in products for stage in own), last]
        return self.assembled(product.parameters, [result], stages), product

    def sizes_of(self, given: Mapping[str, Any]) -> Sequence[Any]:
        return given["x"].shape[0], rows_of(given["w0"]), given["x"].shape[1]

    def test_shapes(self, workload: Workload) -> list[Workload]:
        """A low-bit weight has whole blocks, but may be ragged otherwise."""
        m, n, _ = workload.shape.values()
        ragged = workload.resized({"m": m + 5, "n": n + 64, "k": self.ragged_k(workload)})
        return [ragged] * bool(self.low_bit(workload)) + super().test_shapes(workload)

    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        from torch.nn.functional import linear

        from tuner.ops.formulas.in_torch import evaluated

        given = self.decoded(workload, dict(zip(self.arguments, arguments, strict=True)))
        given = broadcastable(given)
        x = self.normed(workload, given)
        given |= {f"p{name[1]}": linear(x, given[name]) for name in ("w0", "w1") if name in given}
        return self.rounded(workload, evaluated(self.results_of(workload), given))


class QkvGemm(_Products):
    name = "qkv_gemm"
    summary = "x[m, k] times wq[q, k], wk[kv, k] and wv[kv, k], side by side in one result"
    size_names = ("m", "q", "kv", "k")
    arguments = ("x", "wq", "wk", "wv", "gain", "bias", "k_bias", "v_bias")
    optional = arguments[4:]
    options: ClassVar = (
        {"bias": Option(False, parse_bool, "each has a bias")} | _NORM_OPTIONS | PACKING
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
        biases = [
            Parameter(name, workload.dtype, (n,))
            for name, n in zip(self.arguments[-3:], widths.values(), strict=True)
            if "bias" in workload.options
        ]
        stages, whole = list[Stage](), None
        for at, (name, n) in enumerate(widths.items()):
            stages += self.linear(workload, name, n)
            column = call("clamp", call("sub", j, starts[at]), n)
            own = load(stages[-1].name, i, column)
            own = call("add", own, load(biases[at].name, column)) if biases else own
            whole = call("select", call("lt", j, starts[at]), whole, own) if whole else own
        assert whole
        result, total, bias = Parameter("y0", workload.dtype, shape), load("p0"), load("bias")
        product = Product(
            factors[0],
            tuple(factors[1:4]),
            (total,),
            {bias: (biases[0], Per.COLUMN)} if biases else {},
            call("add", total, bias) if biases else total,
            result,
            norm=self.norm(workload),
            parameters=(*factors, *biases),
        )
        stages.append(Stage("y0", shape, whole))
        return self.assembled(product.parameters, [result], stages), product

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
        pairs = zip([*given.values()][1:4], arguments[-3:], strict=True)
        return (torch.cat([torch.nn.functional.linear(x, *pair) for pair in pairs], 1),)
