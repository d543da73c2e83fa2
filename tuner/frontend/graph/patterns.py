"""Formulas that other operators have an option or a kernel for."""

import operator
from typing import Any

from torch.fx import Node

from tuner.frontend.graph.editor import Invocation
from tuner.frontend.graph.values import RESHAPES, is_call
from tuner.ops.declared.nodes import Node as Term, const, walk
from tuner.ops.formulas.language import read, term

_X, _GAIN = term("operand", tag="e0"), term("operand", tag="c0")


def norm_before(x: Node) -> tuple[Node, Invocation, dict[str, Any]] | None:
    """The RMS norm that makes x, if nothing else reads it: its node, its call and its options."""
    while is_call(x, operator.getitem, *RESHAPES) and len(x.users) == 1:
        x = x.all_input_nodes[0]
    norm = Invocation.of(x)
    if norm and len(x.users) == 1 and (options := _rms_norm_of(norm)):
        return x, norm, options
    return None


def _rms_norm_of(call: Invocation) -> dict[str, Any] | None:
    """If a call is only an RMS norm, its `eps`, and whether it adds one to its weight."""
    if call.name != "fused_rows" or "types" in call.options:
        return None
    formula, *more = read(call.options["formula"])
    mean, one = term("mean", term("mul", _X, _X)), const(1.0)
    gains = {_GAIN: False, term("add", _GAIN, one): True, term("add", one, _GAIN): True}
    for eps in (each for each in walk(formula) if each.op == "const" and each.tag >= 0):
        for gain, plus_one in gains.items():
            wanted = _X, gain, term("rsqrt", term("add", mean, eps))
            if not more and sorted(_factors(formula), key=id) == sorted(wanted, key=id):
                return {"eps": eps.tag, "plus_one": plus_one}
    return None


def swiglu_of(formula: Term) -> tuple[str, str] | None:
    """If a formula is only `silu(gate) * up`, the names of the gate and the up."""
    for names in (("e0", "e1"), ("e1", "e0")):
        gate, up = (term("operand", tag=name) for name in names)
        if sorted(_factors(formula), key=id) == sorted((gate, term("sigmoid", gate), up), key=id):
            return names
    return None


def _factors(each: Term) -> list[Term]:
    return [own for arg in each.args for own in _factors(arg)] if each.op == "mul" else [each]
