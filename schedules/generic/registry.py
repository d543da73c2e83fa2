"""The templates that an operator gets from its declaration."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuner.ops.declared.base import BuiltIn, GraphOperator
from tuner.ops.declared.op import DeclaredOperator
from tuner.ops.declared.product import ProductForm, product_of
from tuner.ops.dot.op import Dot
from tuner.ops.elementwise.op import Elementwise
from tuner.ops.formulas.base import FormulaOperator
from tuner.ops.norm.op import RowOperator
from tuner.ops.quantize_rows.op import QuantizeRows
from tuner.schedules.generic.base import FORMS, FusedTemplate
from tuner.schedules.generic.cpu import config as cpu
from tuner.schedules.generic.cpu.space import CpuLoops
from tuner.schedules.generic.cuda import config as cuda
from tuner.schedules.generic.cuda.space import CudaLoops, HopperLoops
from tuner.schedules.generic.fallback import Fallback
from tuner.schedules.generic.product.space import ProductTemplate
from tuner.schedules.template import Template

_GEMMS = (
    "hopper.gemm", "hopper.narrow_gemm", "hopper.gemv", "ampere.gemm", "cuda.gemm_wmma",
    "cuda.gemm_simt", "cpu.amx_gemm", "cpu.panel_gemm", "cpu.gemv", "cpu.gemm",
)  # fmt: skip
_PACKED = (
    "hopper.lowbit_gemm", "hopper.lowbit_narrow_gemm", "cpu.lowbit_gemm", "hopper.sparse_gemm",
    "hopper.sparse_narrow_gemm", "ampere.lowbit_gemm", "ampere.sparse_gemm",
)  # fmt: skip
_KNOBS: dict[str, tuple[Any, Any]] = {
    "map": (cuda.MapConfig, cpu.MapConfig),
    "rows": (cuda.RowsConfig, cpu.RowsConfig),
    "stages": (cuda.StagesConfig, cpu.StagesConfig),
}
_STREAMED = CudaLoops, cuda.StreamedConfig, "any width: a row is read at every pass"
# These operators' templates are named after their family alone, and each has a part of the knobs.
_FAMILIES: dict[type, tuple[tuple[Any, Any, str], ...]] = {
    Elementwise: (
        (HopperLoops, cuda.MapConfig, "vector loads, all ahead of the arithmetic"),
        (CudaLoops, cuda.OneVectorConfig, "a few neighbouring values for each thread"),
        (CpuLoops, cpu.MapConfig, "vectorised, with polynomials for exp and erf"),
    ),
    RowOperator: (
        (HopperLoops, cuda.ResidentConfig, "one read, into the registers of up to eight blocks"),
        _STREAMED,
        (CpuLoops, cpu.RowsConfig, "vectorised passes over each row, while it is in cache"),
    ),
    QuantizeRows: (
        _STREAMED,
        (CpuLoops, cpu.GroupsConfig, "two passes over each group, while it is in cache"),
    ),
    Dot: (_STREAMED,),
}


def templates_for(op: DeclaredOperator, known: Mapping[str, Any]) -> list[Template[Any]]:
    """Those that recognise its structure. A product's are made from the `known` GEMMs."""
    fused = [template for form in FORMS for template in _loops(op, form)]
    found: list[Template[Any]] = [Fallback(op)]
    if product := next(filter(None, map(product_of, op.graphs.values())), None):
        found += _products(op, product.form({}), known)
        for template in fused:
            template.last_resort = True
    return found + [template for template in fused if op.graphs and template.fusion(op.example)]


def formula_templates(op: FormulaOperator, known: Mapping[str, Any]) -> Sequence[Template[Any]]:
    """All that any of its formulas may need. Each tells whether it applies to one."""
    if product := op.as_product(op.example):
        return _products(op, product[0], known, _PACKED)
    return [template for form in FORMS for template in _loops(op, form)]


def built_in_templates(op: BuiltIn, known: Mapping[str, Any]) -> Iterator[Template[Any]]:
    form = "rows" if op.rows(op.example)[2] else "map"
    family = next((own for kind, own in _FAMILIES.items() if isinstance(op, kind)), ())
    for kind, knobs, summary in family:
        yield kind(op, form, knobs, f"{kind.family}.{op.name}", summary)
    if op.reductions == 2:
        summary = "any width: one read for a row's statistics, and one for its result"
        yield CudaLoops(op, form, cuda.OnlineConfig, f"cuda.online_{op.name}", summary)
    if product := op.as_product(op.example):
        yield from _products(op, product[0], known)
    elif not family:
        yield from _loops(op, form)


def _products(
    op: GraphOperator, form: ProductForm, known: Mapping[str, Any], more: Sequence[str] = ()
) -> list[Template[Any]]:
    names = (name for name in (*more, *_GEMMS) if form.weights == 1 or name != "cuda.gemm_wmma")
    gemms = (known[name] for name in names)
    return [ProductTemplate(op, gemm) for gemm in gemms if not form.stack or gemm.takes_stacks]


def _loops(op: GraphOperator, form: str) -> list[FusedTemplate[Any]]:
    return [CudaLoops(op, form, _KNOBS[form][0]), CpuLoops(op, form, _KNOBS[form][1])]
