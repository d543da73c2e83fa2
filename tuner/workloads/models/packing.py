"""Give a fake model the packed layers that `from_pretrained` would load, or `patch` would make."""

from typing import Any

import torch
from torch import Tensor, nn

from tuner.checkpoints.schemes import Quantization, Scheme
from tuner.nn import Linear
from tuner.ops.core.dtypes import DTYPES, parse_dtype
from tuner.ops.weights.experts import ExpertsWeight
from tuner.ops.weights.lowbit.format import ONLY_WEIGHTS, LowBitFormat, stored_group
from tuner.ops.weights.lowbit.weight import DEFAULT_GROUPS, LowBitWeight
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS
from tuner.ops.weights.sparse.weight import SparseWeight
from tuner.patching.choice import Choice
from tuner.patching.conversion import Conversion, become
from tuner.patching.models import conversions
from tuner.patching.stock_experts import Held, StockExperts, stock_experts
from tuner.workloads.models.fakes import fake


def pack_layers(model: nn.Module, stored: Quantization, dtype: str) -> None:
    modules = dict(model.named_modules())
    for name, own in stock_experts(modules):
        scheme = stored.scheme_of(f"{name}.0.down_proj")
        if isinstance(own, StockExperts) and scheme != Scheme():
            own.prepared(*(_of_experts(w, scheme, dtype) for w in own.weights))()
    for name, module in modules.items():
        if type(module) is nn.Linear and (scheme := stored.scheme_of(name)) != Scheme():
            become(module, _layer(module, scheme, dtype))


class _FakeConversion(Conversion):
    def _packed(self, w: Tensor) -> tuple[Any, Tensor | None]:
        if self.dtype in ONLY_WEIGHTS:
            scheme = Scheme(codes=self.dtype, span=DEFAULT_GROUPS[self.dtype])
        else:
            scheme = Scheme(self.dtype, w_scale="row", sparsity=self.pattern)
        return (_of_layer if w.dim() == 2 else _of_experts)(w, scheme, parse_dtype(w.dtype))


def convert_layers(model: nn.Module, conversion: Conversion) -> None:
    modules, faking = dict(model.named_modules()), _FakeConversion(**vars(conversion))
    for *_, change in [*conversions(modules, faking, Choice(None, None, [*modules]), {}, {})]:
        assert callable(change)
        change()


def _matrix(n: int, k: int, scheme: Scheme, dtype: str) -> Any:
    kind = scheme.dtype or dtype
    if scheme.codes:
        format = LowBitFormat(scheme.codes, dtype, stored_group(scheme.span), scheme.zero_points)
        return LowBitWeight(fake(format.packed_shape(n, k), torch.int8), n, k, format)
    if scheme.sparsity != DENSE:
        shape = sparse_format.packed_shape(n, k, kind, PATTERNS[scheme.sparsity])
        return SparseWeight(fake(shape, torch.int8), n, k, kind, scheme.sparsity)
    return fake((n, k), DTYPES[kind].torch)


def _layer(floats: Any, scheme: Scheme, dtype: str) -> Linear:
    weight, scale = _of_layer(floats.weight, scheme, dtype)
    input_scale = fake((1,), torch.float32) if scheme.static else None
    return Linear(weight, floats.bias, scale=scale, input_scale=input_scale)


def _of_layer(floats: Tensor, scheme: Scheme, dtype: str) -> Held:
    n, k = floats.shape
    scale = fake(scheme.scale_shape(n, k), torch.float32) if scheme.dtype else None
    return _matrix(n, k, scheme, dtype), scale


def _of_experts(floats: Tensor, scheme: Scheme, dtype: str) -> Held:
    count, n, k = floats.shape
    one = _matrix(n, k, scheme, dtype)
    data = fake((count, *one.data.shape), one.data.dtype)
    scales = scheme.scale_shape(n, k) if scheme.w_scale == "block" else (n, 1)
    scale = fake((count, *scales), torch.float32) if scheme.dtype else None
    return data if isinstance(one, Tensor) else ExpertsWeight(data, one), scale
