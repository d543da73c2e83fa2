"""How much work a fused kernel is, for the cost model's estimates."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuner.ops.declared.nodes import points, walk
from tuner.schedules.generic.fusion import Kernel

_CHEAP = ("add", "sub", "mul", "max", "min", "abs", "select", "load", "reduce")
_FUNCTION = 10  # instructions, roughly


@dataclass(frozen=True)
class Work:
    rows: int
    width: int  # of the widest pass
    instructions: float  # for each row, without vectors


def work_of(kernel: Kernel, sizes: Mapping[str, int]) -> Work:
    instructions = sum(
        (1 if node.op in _CHEAP else _FUNCTION) * points(node.axes - {*kernel.rows}, sizes)
        for each in kernel.passes
        for node in walk(*each.nodes)
        if node.args and (node.kind == "float" or node.op == "load")
    )
    width = max(points(each.axes[-1:], sizes) for each in kernel.passes)
    return Work(points(kernel.rows, sizes), width, instructions)
