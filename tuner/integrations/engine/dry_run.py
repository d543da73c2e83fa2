"""Learn which workloads a function calls, without running their kernels."""

from collections.abc import Callable
from typing import Any

import torch

from tuner.api.torch_ops import with_packed
from tuner.ops import OPERATORS, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.torch_internals import TorchDispatchMode


class _Noting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.workloads: dict[Workload, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func.namespace != "tuner":
            return func(*args, **options)
        op = OPERATORS[func.overloadpacket.__name__]
        given: list[Any] = [*args, *map(op.scalars.get, op.arguments[len(args) :])]
        call = op.describe(with_packed(op, given, options.pop("packing", None)), options)
        self.workloads[call.workload] = None
        results = [
            torch.zeros(shape, dtype=DTYPES[own.dtype].torch, device=given[op.lead].device)
            for own, shape in zip(op.returned(call.workload), call.result_shapes, strict=True)
        ]
        if op.results_vary:
            return results
        return results[0] if len(results) == 1 else tuple(results) or None


def workloads_of(function: Callable[[], object]) -> list[Workload]:
    """Its tensors may be on the meta device. Our operators give it zeros."""
    with torch.inference_mode(), _Noting() as noting:
        function()
    return [*noting.workloads]
