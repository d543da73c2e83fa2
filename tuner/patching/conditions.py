"""Whether a call may go to a kernel, which is asked again at every call."""

from typing import Any

import torch
from torch import Tensor, nn

from tuner.ops.core.torch_internals import (
    FakeTensor,
    dispatch_modes,
    function_modes,
    has_dispatch_mode,
    has_function_mode,
    is_jit_tracing,
    is_transformed,
)

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
PLAIN = (Tensor, nn.Parameter, FakeTensor)  # a subclass, such as a quantised weight, is not
ATTENTION_MARK = "_tuned_attention"  # the attribute that a patched attention module has

_STRIDED = torch.strided
_compiling, _grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled
_autocasting = torch.is_autocast_enabled


class Live:
    """A fact that `__next__` works out afresh whenever `now` is read, even under torch.compile.

    Dynamo traces a property that is written in Python. It evaluates one whose getter is a builtin,
    and guards the graph on the answer. So `__next__` may use what Dynamo cannot trace, and a graph
    is only run while the answer is the one that it was compiled for.
    """

    now: Any = property(next)

    def __next__(self) -> Any:
        raise NotImplementedError


def is_observed() -> bool:
    """Whether a mode, a transform or a tracer expects to see the model's own operators."""
    if is_transformed():
        return True
    if _compiling():
        return not torch.compiler.is_exporting() and has_function_mode()
    if not (function_modes() or dispatch_modes()):
        return bool(is_jit_tracing())
    if torch.compiler.is_exporting():
        return torch.onnx.is_in_onnx_export()
    return is_jit_tracing() or has_function_mode() or has_dispatch_mode()


def suits_kernels(x: Any, *others: Any) -> bool:
    """Whether these are dense floats of one type and device, and only their values are wanted."""
    if type(x) not in PLAIN or is_observed():
        return False
    dtype, on_gpu, tracked = x.dtype, x.is_cuda, _grad_enabled()
    if dtype not in FLOATS or x.is_nested or x.layout != _STRIDED or (tracked and x.requires_grad):
        return False
    for other in others:
        if other is not None and (
            type(other) not in PLAIN
            or other.dtype != dtype
            or other.layout != _STRIDED
            or not (other.is_cuda if on_gpu else other.is_cpu)
            or (tracked and other.requires_grad)
        ):
            return False
    return not _autocasting("cuda") if on_gpu else x.is_cpu and not _autocasting("cpu")
