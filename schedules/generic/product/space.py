"""A declared product on a GEMM's template, whose main loop, knobs and estimates it takes over."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from tuner.ops import Workload
from tuner.ops.core.dtypes import FLOATS
from tuner.ops.core.epilogue import Epilogue, Per, Step
from tuner.ops.declared.base import GraphOperator
from tuner.ops.declared.product import ProductForm
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.schedules.common.gemm import GemmTemplate
from tuner.schedules.device import Device
from tuner.schedules.generic.base import DeclaredTemplate
from tuner.schedules.template import C, Features, GeneratedTemplate, KernelFunction

_MOST_ROW_OPERANDS = 4  # that the narrow GEMM has room for


class ProductTemplate(DeclaredTemplate[C], GeneratedTemplate[C]):
    def __init__(self, operator: GraphOperator, gemm: GemmTemplate[C]) -> None:
        super().__init__(operator, gemm.name)
        self.gemm, self.summary = gemm, f"{gemm.name}, with the declared epilogue"
        self.parts = (gemm,)
        for name in (
            "targets", "config_type", "needs", "needs_alignment", "packages", "last_resort",
            "yields_to", "pipeline", "pass_config",
        ):  # fmt: skip
            setattr(self, name, getattr(gemm, name))

    def as_gemm(self, workload: Workload, epilogue: Epilogue | None = None) -> Workload:
        """It is never stored. Two weights count as one whose rows alternate between them."""
        product = self.operator.as_product(workload)
        assert product
        form, (m, n, k) = product
        options: Any = {
            "out_dtype": form.out_dtype,
            "declared": epilogue or epilogue_for(form),
            "w_parts": form.weights,
            "stack": form.stack,
            "norm": form.norm,
            **(form.low_bit.options if form.low_bit else {}),
            **({"fast_accum": True} if form.fast_accum else {}),
        }
        sizes = ("m", m), ("n", n * form.weights), ("k", k)
        return Workload("gemm", sizes, form.dtype, workload.sparsity, tuple(options.items()))

    def applies(self, workload: Workload, device: Device) -> bool:
        form, sizes = self.operator.as_product(workload) or (None, ())
        return (
            form is not None
            and [per for per, _ in form.operands].count(Per.ROW) <= _MOST_ROW_OPERANDS
            and min(sizes) > 0
            and (not form.stack or self.gemm.takes_stacks)
            and (not form.norm or self.gemm.takes_norms)
            and (form.dtype in FLOATS or self._takes_codes(workload, form))
            and self.gemm.applies(self.as_gemm(workload), device)
        )

    def _takes_codes(self, workload: Workload, form: ProductForm) -> bool:
        """Plain FMAs never beat a GPU's tensor cores, and a CPU reads one sparse weight at most."""
        if "cpu" in self.targets:
            return form.weights == 1 or workload.sparsity == DENSE
        return not self.gemm.last_resort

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

    def scratch_bytes(self, config: C, workload: Workload, device: Device) -> int | None:
        return self.gemm.scratch_bytes(config, self.as_gemm(workload), device)

    def variant(self, workload: Workload, device: Device) -> Mapping[str, Any]:
        inner = self.gemm.variant(self.as_gemm(workload), device)
        inner = {name: value for name, value in inner.items() if name not in ("stack", "norm")}
        return {**inner, "declared": workload.dtype, **workload.options}

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        return (self,)

    def adapted(self, kernel: KernelFunction, workload: Workload) -> KernelFunction:
        """Only x and the weights can be codes, and those come first in both operators."""
        return self.gemm.adapted(kernel, self.as_gemm(workload))


def _gather(activate: object, value: Any, operand: Any) -> list[Any]:
    return [*value, operand] if isinstance(value, list) else [value, operand]


def epilogue_with(form: ProductForm, compute: Any) -> Epilogue:
    """`compute` is given the accumulators, and then the value of each of the product's operands."""

    def finish(activate: object, value: Any) -> Any:
        return compute(*value) if isinstance(value, list) else compute(value)

    steps = [Step("pair", lambda _, *both: ([*both],), takes=2)] * (form.weights - 1)
    steps += (Step(f"operand{at}", _gather, *operand) for at, operand in enumerate(form.operands))
    return Epilogue((*steps, Step("declared", finish)), form.out_dtype)


@cache
def epilogue_for(form: ProductForm) -> Epilogue:
    """Its operands and its shape, which are all that a space reads."""
    return epilogue_with(form, None)
