"""A public function's call as its custom op, for a compiler or a tracer that is watching."""

from typing import Any

import torch
from torch import Tensor

from tuner.ops import Operator
from tuner.ops.weights.packed import PackedWeight
from tuner.runtime.arguments import Arguments, Options, check_out


def traced(op: Operator, arguments: Arguments, out: Tensor | None, options: Options) -> Any:
    """torch.compile traces this function itself."""
    keywords: dict[str, object] = {
        name: str(value) if isinstance(value, torch.dtype) else value
        for name, value in options
        if name in op.keywords and value is not None and value != "none"
    }
    plain, packings = [], []
    for name, argument in zip(op.arguments, arguments, strict=True):
        is_packed = isinstance(argument, PackedWeight)
        plain.append(argument.data if is_packed else argument)
        if name in op.packable:
            packings.append(argument.packing if is_packed else "")
    if any(packings):
        keywords["packing"] = ";".join(packings)
    results = getattr(torch.ops.tuner, op.name).default(*plain, **keywords)
    if isinstance(results, list | tuple):
        results = results[0] if len(results) == 1 else tuple(results)
    if out is None:
        return results
    if not isinstance(results, Tensor) or (out.shape, out.dtype) != (results.shape, results.dtype):
        check_out(op, op.describe(arguments, dict(options)), out)
    return out.copy_(results)
