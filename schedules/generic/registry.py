"""The templates that a declared operator gets."""

from typing import Any

from tuner.ops.declared.op import DeclaredOperator
from tuner.ops.declared.product import product_of
from tuner.schedules.generic.base import FORMS, FusedTemplate
from tuner.schedules.generic.cpu.space import CpuLoops
from tuner.schedules.generic.cuda.space import CudaLoops
from tuner.schedules.generic.fallback import Fallback
from tuner.schedules.generic.product.space import ProductTemplate
from tuner.schedules.template import Template

_GEMMS = (
    "hopper.gemm", "hopper.narrow_gemm", "hopper.gemv", "cuda.gemm_wmma", "cuda.gemm_simt",
    "cpu.panel_gemm", "cpu.gemv", "cpu.gemm",
)  # fmt: skip


def templates_for(op: DeclaredOperator, known: dict[str, Any]) -> list[Template[Any]]:
    """Those that recognise its structure. A product's are made from the `known` GEMMs."""
    fused: list[FusedTemplate[Any]] = [
        kind(op, form) for kind in (CudaLoops, CpuLoops) for form in FORMS
    ]
    found: list[Template[Any]] = [Fallback(op)]
    if any(map(product_of, op.graphs.values())):
        found += (ProductTemplate(op, known[name]) for name in _GEMMS)
        for template in fused:
            template.last_resort = True
    return found + [template for template in fused if op.graphs and template.fusion(op.example)]
