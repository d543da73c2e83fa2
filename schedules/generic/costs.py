"""How much work an operator's kernels are, for the rules and the estimates of the spaces."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuner.ops.declared.nodes import points, walk
from tuner.schedules.generic.kernels import Kernel
from tuner.schedules.generic.online import online_form

_CHEAP = ("add", "sub", "mul", "max", "min", "abs", "select", "load", "reduce")
_FUNCTION = 10  # instructions, roughly


@dataclass(frozen=True)
class Work:
    rows: int
    width: int  # of the widest pass
    has_lines: bool  # whether a row has more than one axis
    reductions: int  # passes that have any; a map has none
    instructions: float  # for each row, without vectors
    has_online_form: bool


def work_of(kernel: Kernel, sizes: Mapping[str, int]) -> Work:
    instructions = sum(
        (1 if node.op in _CHEAP else _FUNCTION) * points(node.axes - {*kernel.rows}, sizes)
        for each in kernel.passes
        for node in walk(*each.nodes)
        if node.args and (node.kind == "float" or node.op == "load")
    )
    return Work(
        points(kernel.rows, sizes),
        max(points(each.axes[-1:], sizes) for each in kernel.passes),
        any(len(each.axes) > 1 for each in kernel.passes),
        sum(bool(each.totals) for each in kernel.passes),
        instructions,
        online_form(kernel) is not None,
    )
