"""Autotuned kernels for LLM operators, called from PyTorch.

The public names load on first use, so that the command line starts without importing torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuner.ops import OPERATORS as _OPERATORS

if TYPE_CHECKING:
    from tuner import nn as nn
    from tuner.api.autotune import autotune as autotune
    from tuner.api.kernel import Kernel as Kernel, load as load
    from tuner.api.operators import *  # noqa: F403
    from tuner.checkpoints.loading import from_pretrained as from_pretrained
    from tuner.frontend.decorator import bundled as bundled, operator as operator
    from tuner.frontend.graph.report import FusionReport as FusionReport, fusions as fusions
    from tuner.frontend.score_mod import score_mod as score_mod
    from tuner.ops.weights.experts import ExpertsWeight as ExpertsWeight
    from tuner.ops.weights.ggml.files import load_gguf as load_gguf
    from tuner.ops.weights.ggml.weight import QuantWeight as QuantWeight
    from tuner.ops.weights.lowbit.weight import LowBitWeight as LowBitWeight
    from tuner.ops.weights.prepacked.weight import (
        PrepackedWeight as PrepackedWeight,
        prepack as prepack,
    )
    from tuner.ops.weights.quantizing import quantize as quantize, sparsify as sparsify
    from tuner.ops.weights.sparse.weight import SparseWeight as SparseWeight
    from tuner.patching.models import (
        PatchReport as PatchReport,
        patch as patch,
        register_attention as register_attention,
        unpatch as unpatch,
    )
    from tuner.plugins import register_template as register_template
    from tuner.runtime.misses import MissError as MissError, MissWarning as MissWarning

__version__ = "0.2.0.dev0"

_EXPORTS = {
    "api.autotune": ("autotune",),
    "api.kernel": ("Kernel", "load"),
    "api.operators": tuple(name for name, op in _OPERATORS.items() if op.has_function),
    "checkpoints.loading": ("from_pretrained",),
    "frontend.decorator": ("bundled", "operator"),
    "frontend.graph.report": ("FusionReport", "fusions"),
    "frontend.score_mod": ("score_mod",),
    "ops.weights.experts": ("ExpertsWeight",),
    "ops.weights.ggml.files": ("load_gguf",),
    "ops.weights.ggml.weight": ("QuantWeight",),
    "ops.weights.lowbit.weight": ("LowBitWeight",),
    "ops.weights.quantizing": ("quantize", "sparsify"),
    "ops.weights.prepacked.weight": ("PrepackedWeight", "prepack"),
    "ops.weights.sparse.weight": ("SparseWeight",),
    "patching.models": ("PatchReport", "patch", "register_attention", "unpatch"),
    "plugins": ("register_template",),
    "runtime.misses": ("MissError", "MissWarning"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "nn"])

# So that `torch.load` knows the packed weights, and `torch.export.load` the custom ops.
if sys.modules.get("torch"):
    import_module("tuner.api.torch_ops")


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("tuner.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"tuner.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, "nn"})
