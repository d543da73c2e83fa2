"""Autotuned kernels for LLM operators, called from PyTorch.

The public names load on first use, so that the command line starts without importing torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner.api.autotune import autotune
    from tuner.api.kernel import Kernel, load
    from tuner.api.operators import attention, dequantize, gemm, quant_gemv, quantize_rows
    from tuner.ops.weights.ggml.files import load_gguf
    from tuner.ops.weights.ggml.weight import QuantWeight, quantize
    from tuner.ops.weights.prepacked.weight import PrepackedWeight, prepack
    from tuner.ops.weights.sparse.weight import SparseWeight, sparsify
    from tuner.patching.models import PatchReport, patch, register_attention, unpatch
    from tuner.plugins import register_template
    from tuner.runtime.elementwise import add, axpy, gelu, silu, swiglu
    from tuner.runtime.misses import MissError, MissWarning
    from tuner.runtime.reductions import (
        cosine_topk,
        dot,
        layer_norm,
        rms_norm,
        softmax,
        topk_gating,
    )

__version__ = "0.1.0"
__all__ = [
    "Kernel", "MissError", "MissWarning", "PatchReport", "PrepackedWeight", "QuantWeight",
    "SparseWeight", "add", "attention", "autotune", "axpy", "cosine_topk", "dequantize", "dot",
    "gelu", "gemm", "layer_norm", "load", "load_gguf", "patch", "prepack", "quant_gemv", "quantize",
    "quantize_rows", "register_attention", "register_template", "rms_norm", "silu", "softmax",
    "sparsify", "swiglu", "topk_gating", "unpatch",
]  # fmt: skip

_HOMES = {
    "Kernel": "runtime.kernel",
    "MissError": "runtime.misses",
    "MissWarning": "runtime.misses",
    "autotune": "runtime.autotune",
    "load": "runtime.kernel",
    "load_gguf": "ops.gguf_files",
    "register_template": "plugins",
    **dict.fromkeys(("PatchReport", "patch", "register_attention", "unpatch"), "patching.models"),
    **dict.fromkeys(("PrepackedWeight", "prepack"), "ops.prepacked_weight"),
    **dict.fromkeys(("QuantWeight", "quantize"), "ops.quant_weight"),
    **dict.fromkeys(("SparseWeight", "sparsify"), "ops.sparse_weight"),
    **dict.fromkeys(
        ("attention", "dequantize", "gemm", "quant_gemv", "quantize_rows"), "runtime.functions"
    ),
    **dict.fromkeys(("add", "axpy", "gelu", "silu", "swiglu"), "runtime.elementwise"),
    **dict.fromkeys(
        ("cosine_topk", "dot", "layer_norm", "rms_norm", "softmax", "topk_gating"),
        "runtime.reductions",
    ),
}

# So that `torch.load` knows the packed weights, and `torch.export.load` the custom ops.
if sys.modules.get("torch"):
    import_module("tuner.api.torch_ops")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"tuner.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
