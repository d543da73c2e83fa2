"""Autotuned kernels for LLM operators, called from PyTorch.

The public names load on first use, so that the command line starts without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuner.runtime.autotune import autotune
    from tuner.runtime.functions import gemm, quantize_rows
    from tuner.runtime.kernel import Kernel, load
    from tuner.runtime.misses import MissError, MissWarning

__version__ = "0.1.0"
__all__ = ["Kernel", "MissError", "MissWarning", "autotune", "gemm", "load", "quantize_rows"]

_HOMES = {
    "Kernel": "kernel",
    "MissError": "misses",
    "MissWarning": "misses",
    "autotune": "autotune",
    "gemm": "functions",
    "load": "kernel",
    "quantize_rows": "functions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"tuner.runtime.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
