"""How to compute: the templates of every operator, by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tuner.ops import ELEMENTWISE, ROWS
from tuner.schedules.common.cosine_topk import ALGORITHMS
from tuner.schedules.cpu.attention.space import CpuAttention
from tuner.schedules.cpu.cosine_topk.space import CpuCosine
from tuner.schedules.cpu.elementwise.space import CpuElementwise
from tuner.schedules.cpu.gating.space import CpuGating
from tuner.schedules.cpu.gemm.blocked.space import CpuGemm
from tuner.schedules.cpu.gemm.gemv.space import CpuGemv
from tuner.schedules.cpu.gemm.panel.space import PanelGemm
from tuner.schedules.cpu.quant_gemv.space import CpuDequantize, CpuQuantGemv
from tuner.schedules.cpu.quantize_rows.space import CpuQuantizeRows
from tuner.schedules.cpu.norm.space import CpuRows
from tuner.schedules.cuda.portable.attention.space import PortableAttention
from tuner.schedules.cuda.portable.cosine_topk.space import PortableCosine
from tuner.schedules.cuda.portable.elementwise.space import PortableElementwise
from tuner.schedules.cuda.portable.gating.space import PortableGating
from tuner.schedules.cuda.portable.gemm.space import SimtGemm, WmmaGemm
from tuner.schedules.cuda.portable.quant_gemv.space import PortableDequantize, PortableQuantGemv
from tuner.schedules.cuda.portable.quantize_rows.space import PortableQuantizeRows
from tuner.schedules.cuda.portable.norm.space import OnlineRows, PortableRows
from tuner.schedules.cuda.sm90.attention.space import HopperAttention
from tuner.schedules.cuda.sm90.cosine_topk.space import HopperCosine
from tuner.schedules.cuda.sm90.dot.space import HopperDot
from tuner.schedules.cuda.sm90.elementwise.space import HopperElementwise
from tuner.schedules.cuda.sm90.gating.space import HopperGating
from tuner.schedules.cuda.sm90.gemm.persistent.space import HopperGemm
from tuner.schedules.cuda.sm90.gemm.gemv.space import HopperGemv
from tuner.schedules.cuda.sm90.gemm.narrow.space import NarrowGemm
from tuner.schedules.cuda.sm90.quant_gemv.space import HopperQuantGemv
from tuner.schedules.cuda.sm90.quantize_rows.space import HopperQuantizeRows
from tuner.schedules.cuda.sm90.norm.space import HopperRows
from tuner.schedules.cuda.sm90.gemm.sparse import SparseGemm, SparseNarrowGemm
from tuner.schedules.template import GENERATED, Template, TorchTemplate
from tuner.schedules.vendor.baseline import Baseline
from tuner.schedules.vendor.baselines.attention import SdpaBaseline
from tuner.schedules.vendor.baselines.gemm import GemmBaseline
from tuner.schedules.vendor.baselines.rows import CosineBaseline, GatingBaseline, RowsBaseline
from tuner.schedules.vendor.cublaslt.space import CublasLtGemm
from tuner.schedules.vendor.cusparselt.space import CusparseLtGemm
from tuner.schedules.vendor.pytorch.onednn import OneDnnGemm
from tuner.schedules.vendor.pytorch.attention import CudnnAttention, FlashAttention, TorchAttention
from tuner.schedules.vendor.pytorch.elementwise import TorchElementwise
from tuner.schedules.vendor.pytorch.gemm import TorchGemm
from tuner.schedules.vendor.pytorch.quant_gemv import TorchDequantize, TorchQuantGemv
from tuner.schedules.vendor.pytorch.quantize_rows import TorchQuantizeRows
from tuner.schedules.vendor.pytorch.rows import TorchCosine, TorchDot, TorchGating, TorchRows

__all__ = [
    "GENERATED",
    "TEMPLATES",
    "baselines_of",
    "parse_backends",
    "plain_template",
    "templates_of",
]

_ELEMENTWISE = (TorchElementwise, HopperElementwise, PortableElementwise, CpuElementwise)
_SOFTMAXES = ("online", "full_row")
_BASELINES: tuple[Template[Any], ...] = (
    *(GemmBaseline(), SdpaBaseline(), GatingBaseline("topk_gating"), CosineBaseline("cosine_topk")),
    *(RowsBaseline(op.name) for op in ROWS),
)
TEMPLATES: dict[str, Template[Any]] = {
    template.name: template
    for template in (
        *(TorchGemm(), CublasLtGemm(), CusparseLtGemm(), HopperGemm(), NarrowGemm(), HopperGemv()),
        *(SparseGemm(), SparseNarrowGemm(), WmmaGemm(), SimtGemm()),
        *(OneDnnGemm(), PanelGemm(), CpuGemv(), CpuGemm()),
        *(TorchQuantizeRows(), HopperQuantizeRows(), PortableQuantizeRows(), CpuQuantizeRows()),
        *(TorchQuantGemv(), HopperQuantGemv(), PortableQuantGemv(), CpuQuantGemv()),
        *(TorchDequantize(), PortableDequantize(), CpuDequantize()),
        *(TorchAttention(), CudnnAttention(), FlashAttention()),
        *map(HopperAttention, (*_SOFTMAXES, "split_kv")),
        *(kind(form) for kind in (PortableAttention, CpuAttention) for form in _SOFTMAXES),
        *(kind(op.name) for op in ELEMENTWISE for kind in _ELEMENTWISE),
        *(kind(op.name) for op in ROWS for kind in (TorchRows, HopperRows, PortableRows, CpuRows)),
        *(OnlineRows("layer_norm"), OnlineRows("softmax")),
        *(kind("dot") for kind in (TorchDot, HopperDot, PortableRows, CpuRows)),
        *(TorchGating("topk_gating"), HopperGating(), PortableGating(), CpuGating()),
        TorchCosine("cosine_topk"),
        *(
            kind(algorithm)
            for kind in (HopperCosine, PortableCosine, CpuCosine)
            for algorithm in ALGORITHMS
        ),
        *_BASELINES,
    )
}


def templates_of(op: str, backends: Iterable[str] | None = None) -> list[Template[Any]]:
    """The templates that compete to serve an operator, from the given backends or all."""
    return [t for t in _registered(op, backends) if not isinstance(t, Baseline)]


def baselines_of(op: str, backends: Iterable[str] | None = None) -> list[Template[Any]]:
    """The templates that are only timed beside those, and take nothing from a search's trials."""
    return [t for t in _registered(op, backends) if isinstance(t, Baseline)]


def _registered(op: str, backends: Iterable[str] | None) -> list[Template[Any]]:
    wanted = None if backends is None else set(backends)
    return [t for t in TEMPLATES.values() if t.op == op and (wanted is None or t.backend in wanted)]


def plain_template(op: str) -> TorchTemplate:
    """The torch template that every operator has. It comes before any other of its kind."""
    return next(t for t in templates_of(op) if isinstance(t, TorchTemplate))


def parse_backends(names: str | Iterable[str] | None, where: str) -> frozenset[str] | None:
    """Read `tvm,torch` or a list of names. None, like `all` or no name, means every backend."""
    text = names if isinstance(names, str) else ",".join(map(str, names or ()))
    wanted = frozenset(text.lower().replace(",", " ").split())
    known = sorted({t.backend for t in TEMPLATES.values()})
    for name in sorted(wanted - {*known, "all"}):
        raise ValueError(f"{where} names the unknown backend {name!r}; known: {', '.join(known)}")
    return None if not wanted or "all" in wanted else wanted
