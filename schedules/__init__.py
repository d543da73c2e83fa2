"""How to compute: the templates of every operator, by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tuner.schedules.cpu.gemm import CpuGemm
from tuner.schedules.cpu.quantize_rows import CpuQuantizeRows
from tuner.schedules.cuda.gemm import SimtGemm, WmmaGemm
from tuner.schedules.cuda.quantize_rows import PortableQuantizeRows
from tuner.schedules.hopper.gemm import HopperGemm
from tuner.schedules.hopper.gemv import HopperGemv
from tuner.schedules.hopper.narrow_gemm import NarrowGemm
from tuner.schedules.hopper.quantize_rows import HopperQuantizeRows
from tuner.schedules.hopper.sparse_gemm import SparseGemm, SparseNarrowGemm
from tuner.schedules.template import GENERATED, Template, TorchTemplate
from tuner.schedules.vendor.cublaslt_gemm import CublasLtGemm
from tuner.schedules.vendor.cusparselt_gemm import CusparseLtGemm
from tuner.schedules.vendor.torch_gemm import TorchGemm
from tuner.schedules.vendor.torch_quantize_rows import TorchQuantizeRows

__all__ = ["GENERATED", "TEMPLATES", "parse_backends", "plain_template", "templates_of"]

TEMPLATES: dict[str, Template[Any]] = {
    template.name: template
    for template in (
        *(TorchGemm(), CublasLtGemm(), CusparseLtGemm(), HopperGemm(), NarrowGemm(), HopperGemv()),
        *(SparseGemm(), SparseNarrowGemm(), WmmaGemm(), SimtGemm(), CpuGemm()),
        *(TorchQuantizeRows(), HopperQuantizeRows(), PortableQuantizeRows(), CpuQuantizeRows()),
    )
}


def templates_of(op: str, backends: Iterable[str] | None = None) -> list[Template[Any]]:
    """An operator's templates, from the given backends or all."""
    wanted = None if backends is None else set(backends)
    return [t for t in TEMPLATES.values() if t.op == op and (wanted is None or t.backend in wanted)]


def plain_template(op: str) -> TorchTemplate:
    """The torch template that every operator has."""
    return next(t for t in templates_of(op) if isinstance(t, TorchTemplate))


def parse_backends(names: str | Iterable[str] | None, where: str) -> frozenset[str] | None:
    """Read `tvm,torch` or a list of names. None, like `all` or no name, means every backend."""
    text = names if isinstance(names, str) else ",".join(map(str, names or ()))
    wanted = frozenset(text.lower().replace(",", " ").split())
    known = sorted({t.backend for t in TEMPLATES.values()})
    for name in sorted(wanted - {*known, "all"}):
        raise ValueError(f"{where} names the unknown backend {name!r}; known: {', '.join(known)}")
    return None if not wanted or "all" in wanted else wanted
