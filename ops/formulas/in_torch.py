"""A formula in eager torch, which serves a miss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tuner.ops.declared.nodes import Node, walk
from tuner.ops.formulas.language import REDUCTIONS, UNARY

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (*UNARY, "add", "sub", "mul", "div", "neg")},
    **{op: partial(getattr(torch, op), dim=-1, keepdim=True) for op in REDUCTIONS},
    "max": torch.maximum,
    "min": torch.minimum,
}


def evaluated(results: Sequence[Node], operands: Mapping[str, Tensor]) -> list[Tensor]:
    """The results in fp32, of operands that broadcast against each other."""
    values: dict[Node, Tensor] = {}
    for each in walk(*results):
        args = [values[arg] for arg in each.args]
        if each.op == "operand":
            values[each] = operands[each.tag].float()
        elif each.op == "const":
            values[each] = next(iter(operands.values())).new_full((), each.tag, dtype=torch.float32)
        elif each.op == "slice":
            values[each] = args[0][..., slice(*each.tag)]
        elif each.op == "cat":
            rows = torch.broadcast_shapes(*(arg.shape[:-1] for arg in args))
            values[each] = torch.cat([arg.expand(*rows, -1) for arg in args], -1)
        else:
            values[each] = _FUNCTIONS[each.op](*args)
    return [values[each] for each in results]
