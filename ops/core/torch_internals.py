"""Every private name of torch and `os` that is used. `import tuner` does not load this module.

Each either has no public equal, or saves a share of an eager call's few microseconds.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException as DataDependentOutputException,
    DynamicOutputShapeException as DynamicOutputShapeException,
    FakeTensor as FakeTensor,
    FakeTensorMode as FakeTensorMode,
)
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode as TorchDispatchMode,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_map as tree_map

_C: Any = torch._C
_GUARDS = _C._dynamo.guards  # what torch.compile's own code calls
frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback  # None outside compiled functions
_in_functorch = _C._are_functorch_transforms_active

# It takes and gives bytes. `os.environ.get` costs a microsecond for a name that is not set.
variable = os.environ._data.get  # type: ignore[attr-defined]
dispatch_modes, function_modes = _C._len_torch_dispatch_stack, _C._is_torch_function_mode_enabled
is_jit_tracing, mark_written = _C._is_tracing, _C._increment_version
# The builtins behind torch's functions. Unlike `torch.nn.functional`'s, they take `out`.
functional, builtins = _C._nn, _C._VariableFunctions
make_copy_on_write, is_copy_on_write = torch._lazy_clone, _C._is_cow_tensor
is_alias_of, no_torch_function = _C._is_alias_of, _C._disabled_torch_function_impl
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # of a GPU, by its index


def is_transformed() -> bool:
    """Whether `torch.func` or forward AD is on, where a tensor may have a tangent or no memory."""
    return forward_ad._current_level >= 0 or bool(_in_functorch())


def may_differentiate(*values: object) -> bool:
    """Whether a derivative of a result of these values may be asked for."""
    return is_transformed() or (torch.is_grad_enabled() and _C._any_requires_grad(*values))


def has_function_mode() -> bool:
    """Whether a mode may change what torch's functions do. The default device's does not."""
    return any(not isinstance(m, DeviceContext) for m in _get_current_function_mode_stack())


def is_intercepted() -> bool:
    """Whether a transform or such a mode must see a call as torch's own operators."""
    return bool(
        forward_ad._current_level >= 0
        or _in_functorch()
        or (function_modes() and has_function_mode())
    )


def has_dispatch_mode() -> bool:
    """Whether a mode that is not one of torch's own, as fake tensors are, sees every operator."""
    return not all(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def below_autograd(op: Any, keys: Any, given: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Pass a custom op's call on from its autograd kernel."""
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *given, **keywords)


def is_only_user(tensor: Tensor) -> bool:
    """Whether no other tensor is on this one's memory. The Python object that asks counts too."""
    return bool(_C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2)


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, target: str
) -> Callable[[], Tensor]:
    """Return a fast allocator of empty tensors: 1.5 us, where `torch.empty` takes 3.2."""
    if (direct := getattr(_GUARDS, f"_empty_strided_{target}", None)) is None:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=target)
    return partial(direct, tuple(shape), strides, dtype)


def viewer(shape: tuple[int, ...], strides: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """Return a function that reshapes a tensor in place of `view`, at two thirds of the cost."""
    if (direct := getattr(_GUARDS, "_reinterpret_tensor", None)) is None:
        return lambda t: t.as_strided(shape, strides)
    return lambda t: direct(t, shape, strides, 0)


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Return a function that checks that other tensors are like these, in all but alignment."""
    guards = getattr(_GUARDS, "TensorGuards", None)
    return guards and guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def comptime() -> Any:
    """Dynamo's hook for running a function while it traces. Its import takes a second."""
    from torch._dynamo.comptime import comptime

    return comptime


def destroy(library: Any) -> None:
    """Remove a library's custom ops, so that their names can be defined again."""
    library._destroy()
