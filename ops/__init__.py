"""What to compute: the operators, and the workloads that name one problem of each."""

from collections.abc import Mapping
from typing import Any

from tuner.ops.append_kv.op import AppendKv, RopeAppendKv
from tuner.ops.attention.op import Attention
from tuner.ops.attention.paged import PagedAttention
from tuner.ops.core.operator import Operand, Operator
from tuner.ops.core.workload import Workload
from tuner.ops.cosine_topk.op import CosineTopk
from tuner.ops.dot.op import Dot
from tuner.ops.elementwise.op import Add, Axpy, Gelu, Silu, Swiglu
from tuner.ops.formulas.heads import CachedHeads, FusedHeads
from tuner.ops.formulas.products import FusedGemm, QkvGemm
from tuner.ops.formulas.rows import FusedRows
from tuner.ops.fused_quantize.op import RmsNormQuantize, SwigluQuantize
from tuner.ops.gated_gemm.op import GatedGemm
from tuner.ops.gating.op import TopkGating
from tuner.ops.gemm.op import Gemm
from tuner.ops.moe.op import GroupedGemm, Moe
from tuner.ops.norm.op import LayerNorm, RmsNorm, Softmax
from tuner.ops.quant_gemv.op import Dequantize, QuantGemv
from tuner.ops.quantize_rows.op import QuantizeRows
from tuner.ops.rope.op import Rope

__all__ = [
    "OPERATORS", "Operand", "Operator", "Workload", "get_operator", "operators_of",
    "stored_workload",
]  # fmt: skip

# An operator's one registration. Its torch op, its tests' samples and its benchmark follow from it.
OPERATORS: dict[str, Operator] = {
    op.name: op
    for op in (
        Gemm(), QuantizeRows(), QuantGemv(), Dequantize(), Attention(), TopkGating(), RmsNorm(),
        LayerNorm(), Softmax(), Silu(), Gelu(), Swiglu(), Add(), Axpy(), Dot(), CosineTopk(),
        Rope(), GatedGemm(), SwigluQuantize(), RmsNormQuantize(), GroupedGemm(), Moe(),
        PagedAttention(), AppendKv(),
        FusedRows(), FusedGemm(), QkvGemm(), FusedHeads(), CachedHeads(), RopeAppendKv(),
    )
}  # fmt: skip


def operators_of(kind: type[Any]) -> list[Any]:
    """The operators of this class, for a template that serves them all."""
    return [op for op in OPERATORS.values() if isinstance(op, kind)]


def get_operator(name: str) -> Operator:
    """The operator with this name or alias, in any case."""
    wanted = str(name).strip().lower().replace("-", "_")
    for op in OPERATORS.values():
        if wanted == op.name or wanted in op.aliases:
            return op
    raise ValueError(
        f"unknown operator {name!r}; known: {', '.join(OPERATORS)}."
        " A declared one needs its module imported, or named in TUNER_PLUGINS"
    )


def stored_workload(stored: Mapping[str, Any]) -> Workload:
    """The reverse of `Workload.to_json`, validated."""
    described = (stored[name] for name in ("shape", "dtype", "options", "sparsity"))
    return get_operator(stored["op"]).workload(*described)


def size_names() -> set[str]:
    """The names of every operator's sizes, those of declared operators included."""
    return {name for op in OPERATORS.values() for name in op.size_names}
