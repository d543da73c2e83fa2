"""Recognise two passes over a row that one read can do, as for a softmax or a variance."""

from dataclasses import dataclass
from functools import lru_cache

from tuner.ops.declared.nodes import Node, call
from tuner.schedules.generic.kernels import Kernel


@dataclass(frozen=True)
class Online:
    """The first pass finds a `centre`: the maximum of some values, or their mean.

    Each term of the second is the exponential, or a square, of a value's `difference` from that. So
    its totals can be corrected whenever the centre of the values so far has moved.
    """

    centre: Node
    difference: Node
    is_mean: bool


@lru_cache(256)
def online_form(kernel: Kernel) -> Online | None:
    first, second, *_ = *kernel.passes, kernel.passes[0]
    if not (len(first.totals) == len(first.axes) == 1 and second.totals and second is not first):
        return None
    ((total, reduction),), width = first.totals, first.axes[0].args[0]
    is_mean = reduction.tag == "add"
    centre = call("div", total, call("to_float", width)) if is_mean else total
    difference = call("sub", reduction.args[0], centre)

    def is_corrigible(term: Node) -> bool:
        if not is_mean:
            return reduction.tag == "max" and term is call("exp", difference)
        root = term.args[0] if term.op == "mul" and term.args[0] is term.args[1] else term
        is_scaled = root.op == "mul" and root.args[0] is difference and root.args[1].op == "const"
        return root is not term and (root is difference or is_scaled)

    fits = all(own.tag == "add" and is_corrigible(own.args[0]) for _, own in second.totals)
    return Online(centre, difference, is_mean) if fits and second.axes == first.axes else None
