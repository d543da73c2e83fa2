"""A declared product on a GEMM's template, whose main loop, knobs and estimates it takes over."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from tuner.ops import Workload
from tuner.ops.core.epilogue import Epilogue, Per, Step
from tuner.ops.declared.op import DeclaredOperator
from tuner.ops.declared.product import Product, product_of
from tuner.schedules.device import Device
from tuner.schedules.generic.base import DeclaredTemplate
from tuner.schedules.template import C, Features, GeneratedTemplate

_MOST_ROW_OPERANDS = 4  # that the narrow GEMM has room for


class ProductTemplate(DeclaredTemplate[C], GeneratedTemplate[C]):
    def __init__(self, operator: DeclaredOperator, gemm: GeneratedTemplate[C]) -> None:
        super().__init__(operator, gemm.name)
        self.gemm, self.summary = gemm, f"{gemm.name}, with the declared epilogue"
        self.parts = (gemm,)
        for name in (
            "targets", "config_type", "needs", "needs_alignment", "packages", "last_resort",
            "pipeline", "pass_config",
        ):  # fmt: skip
            setattr(self, name, getattr(gemm, name))

    def product(self, workload: Workload) -> Product:
        found = product_of(self.operator.graphs[workload.dtype])
        assert found
        return found

    def as_gemm(self, workload: Workload, epilogue: Epilogue | None = None) -> Workload:
        """It is never stored. Two weights count as one whose rows alternate between them."""
        product = self.product(workload)
        (m, k), (n, _) = (own.sized(workload.shape) for own in (product.x, product.weights[0]))
        options: Any = {
            "out_dtype": product.result.dtype,
            "declared": epilogue or epilogue_for(product),
            "w_parts": len(product.weights),
        }
        sizes = ("m", m), ("n", n * len(product.weights)), ("k", k)
        return Workload("gemm", sizes, product.x.dtype, settings=tuple(options.items()))

    def applies(self, workload: Workload, device: Device) -> bool:
        product = product_of(self.operator.graphs[workload.dtype])
        return (
            product is not None
            and [per for _, per in product.operands.values()].count(Per.ROW) <= _MOST_ROW_OPERANDS
            and min((gemm := self.as_gemm(workload)).shape.values()) > 0
            and self.gemm.applies(gemm, device)
        )

    def flaw(self, config: C, workload: Workload, device: Device) -> str | None:
        return self.gemm.flaw(config, self.as_gemm(workload), device)

    def waste(self, config: C, workload: Workload, device: Device) -> str | None:
        return self.gemm.waste(config, self.as_gemm(workload), device)

    def configs(self, workload: Workload, device: Device) -> list[C]:
        return (
            self.gemm.configs(self.as_gemm(workload), device)
            if self.applies(workload, device)
            else []
        )

    def features(self, config: C, workload: Workload, device: Device) -> Features:
        return self.gemm.features(config, self.as_gemm(workload), device)

    def variant(self, workload: Workload, device: Device) -> Mapping[str, Any]:
        inner = self.gemm.variant(self.as_gemm(workload), device)
        return {**inner, "declared": workload.dtype}

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        return (self,)


def _gather(activate: object, value: Any, operand: Any) -> list[Any]:
    return [*value, operand] if isinstance(value, list) else [value, operand]


def epilogue_with(product: Product, compute: Any) -> Epilogue:
    """`compute` is given the accumulators, and then the value of each of the product's operands."""

    def finish(activate: object, value: Any) -> Any:
        return compute(*value) if isinstance(value, list) else compute(value)

    steps = [Step("pair", lambda _, *both: ([*both],), takes=2)] * (len(product.weights) - 1)
    steps += (
        Step(f"operand{at}", _gather, per, own.dtype)
        for at, (own, per) in enumerate(product.operands.values())
    )
    return Epilogue((*steps, Step("declared", finish)), product.result.dtype)


@cache
def epilogue_for(product: Product) -> Epilogue:
    """Its operands and its shape, which are all that a space reads."""
    return epilogue_with(product, None)
