"""How to compute: the templates of every operator, by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tuner.ops import ELEMENTWISE, ROWS
from tuner.schedules.cosine_base import ALGORITHMS
from tuner.schedules.cpu.attention import CpuAttention
from tuner.schedules.cpu.cosine import CpuCosine
from tuner.schedules.cpu.elementwise import CpuElementwise
from tuner.schedules.cpu.gating import CpuGating
from tuner.schedules.cpu.gemm import CpuGemm
from tuner.schedules.cpu.gemv import CpuGemv
from tuner.schedules.cpu.panel_gemm import PanelGemm
from tuner.schedules.cpu.quant import CpuDequantize, CpuQuantGemv
from tuner.schedules.cpu.quantize_rows import CpuQuantizeRows
from tuner.schedules.cpu.rows import CpuRows
from tuner.schedules.cuda.attention import PortableAttention
from tuner.schedules.cuda.cosine import PortableCosine
from tuner.schedules.cuda.elementwise import PortableElementwise
from tuner.schedules.cuda.gating import PortableGating
from tuner.schedules.cuda.gemm import SimtGemm, WmmaGemm
from tuner.schedules.cuda.quant import PortableDequantize, PortableQuantGemv
from tuner.schedules.cuda.quantize_rows import PortableQuantizeRows
from tuner.schedules.cuda.rows import OnlineRows, PortableRows
from tuner.schedules.hopper.attention import HopperAttention
from tuner.schedules.hopper.cosine import HopperCosine
from tuner.schedules.hopper.dot import HopperDot
from tuner.schedules.hopper.elementwise import HopperElementwise
from tuner.schedules.hopper.gating import HopperGating
from tuner.schedules.hopper.gemm import HopperGemm
from tuner.schedules.hopper.gemv import HopperGemv
from tuner.schedules.hopper.narrow_gemm import NarrowGemm
from tuner.schedules.hopper.quant_gemv import HopperQuantGemv
from tuner.schedules.hopper.quantize_rows import HopperQuantizeRows
from tuner.schedules.hopper.rows import HopperRows
from tuner.schedules.hopper.sparse_gemm import SparseGemm, SparseNarrowGemm
from tuner.schedules.template import GENERATED, Template, TorchTemplate
from tuner.schedules.vendor.baseline import Baseline
from tuner.schedules.vendor.baseline_attention import SdpaBaseline
from tuner.schedules.vendor.baseline_gemm import GemmBaseline
from tuner.schedules.vendor.baseline_rows import CosineBaseline, GatingBaseline, RowsBaseline
from tuner.schedules.vendor.cublaslt_gemm import CublasLtGemm
from tuner.schedules.vendor.cusparselt_gemm import CusparseLtGemm
from tuner.schedules.vendor.onednn_gemm import OneDnnGemm
from tuner.schedules.vendor.torch_attention import CudnnAttention, FlashAttention, TorchAttention
from tuner.schedules.vendor.torch_elementwise import TorchElementwise
from tuner.schedules.vendor.torch_gemm import TorchGemm
from tuner.schedules.vendor.torch_quant import TorchDequantize, TorchQuantGemv
from tuner.schedules.vendor.torch_quantize_rows import TorchQuantizeRows
from tuner.schedules.vendor.torch_rows import TorchCosine, TorchDot, TorchGating, TorchRows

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
