"""Run a model with no memory for its weights, and so with no values in what follows from them.

Floats that depend on a weight are fake tensors. Token ids, positions and masks stay real, because
models branch on them. Any whole number that would follow from a fake is made up.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tuner.ops.core.torch_internals import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
)

_ATEN, _DEVICE, _CPU = torch.ops.aten, torch.ops.prim.device.default, torch.device("cpu")
# What makes a state or a mask, which may be large.
_FACTORIES = {_ATEN.zeros.default, _ATEN.full.default, _ATEN.empty.memory_format}
_MOST_REAL = 1 << 20  # values
_FAKING = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def make_fake(model: nn.Module) -> None:
    """Replace the meta tensors of a model by fake ones on the CPU, where `patch` takes them."""
    for module in model.modules():
        for name, tensor in list(_tensors(module)):
            if tensor.is_meta:
                made = _Like.of(tensor).made()
                is_weight = isinstance(tensor, nn.Parameter)
                setattr(module, name, nn.Parameter(made, False) if is_weight else made)


def fake(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return FakeTensor(_FAKING, torch.empty(shape, dtype=dtype, device="meta"), _CPU)


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
    yield from ((name, each) for name, each in vars(module).items() if isinstance(each, Tensor))


class _Like(NamedTuple):
    """Holds all that there is to know of a fake tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Like":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def made(self) -> Tensor:
        if not _is_float(self.dtype):
            return torch.zeros(self.shape, dtype=self.dtype)
        meta = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")
        return FakeTensor(_FAKING, meta, _CPU)


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class FakeRun(TorchDispatchMode):
    """Lets a fake model run inside it. Our own operators are never really called."""

    def __init__(self) -> None:
        super().__init__()
        # Layers repeat, and looking a result up here is several times faster than faking it.
        self._results: dict[object, Any] = {}

    @classmethod
    def is_infra_mode(cls) -> bool:
        """A patched layer runs its own code under any other kind of mode."""
        return True

    def __torch_dispatch__(self, op: Any, _: Any, given: Any = (), keywords: Any = None) -> Any:
        if op is _DEVICE:
            return _CPU
        keywords = keywords or {}
        fakes: list[Tensor] = []
        key = op, _key(given, fakes), _key([*keywords.items()], fakes)
        is_large = op in _FACTORIES and math.prod(given[0]) > _MOST_REAL
        if not (fakes or is_large or op.namespace == "tuner"):
            return op(*given, **keywords)
        if key not in self._results:
            try:
                with _FAKING:
                    results = op(*given, **keywords)
            except (DataDependentOutputException, DynamicOutputShapeException):
                return _on_zeros(op, given, keywords)
            if torch.Tag.inplace_view in op.tags:
                return results
            self._results[key] = _each(results, Tensor, _Like.of)
        results = _each(self._results[key], _Like, _Like.made)
        if op is _ATEN.topk.default:  # every token chooses the first few, and none of them twice
            return results[0], _first_indices(results[1], *given[2:3])
        return results


def _on_zeros(op: Any, given: Any, keywords: Any) -> Any:
    """Really run an operator whose result has a size that depends on values, such as a mask's."""
    zeros = _each(given, FakeTensor, lambda t: torch.zeros((), dtype=t.dtype).expand(t.shape))
    results = op(*zeros, **keywords)
    return _each(results, Tensor, lambda t: _Like.of(t).made() if _is_float(t.dtype) else t)


def _key(value: Any, fakes: list[Tensor]) -> object:
    """Return what an operator's result depends on, and collect the fakes among its operands."""
    if isinstance(value, Tensor):
        fakes += [value] * isinstance(value, FakeTensor)
        return _Like.of(value)
    if isinstance(value, list | tuple):
        return tuple([_key(each, fakes) for each in value])
    return type(value), value


def _each(results: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(results, kind):
        return change(results)
    if isinstance(results, list | tuple):
        return type(results)(_each(each, kind, change) for each in results)
    return results


def _first_indices(like: Tensor, dim: int = -1) -> Tensor:
    indices = torch.arange(like.shape[dim]).expand(like.movedim(dim, -1).shape)
    return indices.movedim(-1, dim).contiguous()
