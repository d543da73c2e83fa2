"""Give a fake model the packed layers that `from_pretrained` would load from its checkpoint."""

from typing import Any

import torch
from torch import nn

from tuner.checkpoints.schemes import Quantization, Scheme
from tuner.nn import Linear, Weight
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.weights.lowbit.format import LowBitFormat, stored_group
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS
from tuner.ops.weights.sparse.weight import SparseWeight
from tuner.patching.conversion import become
from tuner.workloads.models.fakes import fake


def pack_layers(model: nn.Module, stored: Quantization, dtype: str) -> None:
    for name, module in model.named_modules():
        if type(module) is nn.Linear and (scheme := stored.scheme_of(name)) != Scheme():
            become(module, _layer(module, scheme, dtype))


def _layer(floats: Any, scheme: Scheme, dtype: str) -> Linear:
    (n, k), kind = floats.weight.shape, scheme.dtype or dtype
    weight: Weight = fake((n, k), DTYPES[kind].torch)
    if scheme.codes:
        format = LowBitFormat(scheme.codes, dtype, stored_group(scheme.span), scheme.zero_points)
        weight = LowBitWeight(fake(format.packed_shape(n, k), torch.int8), n, k, format)
    if scheme.sparsity != DENSE:
        shape = sparse_format.packed_shape(n, k, kind, PATTERNS[scheme.sparsity])
        weight = SparseWeight(fake(shape, torch.int8), n, k, kind, scheme.sparsity)
    scale = fake(scheme.scale_shape(n, k), torch.float32) if scheme.dtype else None
    input_scale = fake((1,), torch.float32) if scheme.static else None
    return Linear(weight, floats.bias, scale=scale, input_scale=input_scale)
