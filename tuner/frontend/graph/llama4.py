"""Llama 4's experts, in the graph that Dynamo gives.

Each takes every token times a score, which is zero unless it is chosen. So only the chosen are run.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from tuner.frontend.graph.experts import add_moe, moe_options
from tuner.frontend.graph.replay import added, between, example_of, name_of
from tuner.frontend.graph.routers import add_gating, replay_from_logits
from tuner.ops.core.inductor_internals import expression
from tuner.patching.formulas import term
from tuner.patching.routes import spread_route_of

_RESHAPES = ("view", "reshape")


def mark_llama4_experts(graph: Graph) -> None:
    for repeat in graph.find_nodes(op="call_method", target="repeat"):
        scaled = _reader(repeat, "mul")
        first = scaled and _reader(scaled, "bmm")
        later = between(first, graph.output_node()) if first else []
        second = next((node for node in later if name_of(node) == "bmm"), None)
        if scaled and first and second and (total := _reader(second, "sum")):
            _mark(repeat, scaled, first, second, total)


def _reader(node: Node, name: str) -> Node | None:
    """The call of this name that alone reads a node, through any reshapes."""
    while len(node.users) == 1:
        if name_of(node := next(iter(node.users))) not in _RESHAPES:
            return node if name_of(node) == name else None
    return None


def _mark(repeat: Node, scaled: Node, first: Any, second: Any, total: Node) -> None:
    """Check that these are the experts, and give `moe` a row for each token's each choice."""
    if len(first.args) != 2 or len(second.args) != 2:
        return
    x, gate_up, down = repeat.all_input_nodes[0], first.args[1], second.args[1]
    count, hidden = map(expression, example_of(gate_up).shape[:2])
    shape, gate = [*map(expression, example_of(x).shape)], between(first, second)
    if shape[1:] != [hidden] or gate[-1:] != [second.args[0]] or first not in gate[0].args:
        return
    factor = next((own for own in scaled.args if name_of(own) in _RESHAPES), None)
    if not (isinstance(factor, Node) and (found := replay_from_logits(factor, total.next))):
        return
    replay, logits = found
    match replay.formula(factor):
        case ("reshape", ("transpose", scores, 0, 1), -1, 1):
            route = spread_route_of(replay.tape, replay.formula(logits), scores)
        case _:
            return
    copies = term("mul", term("repeat", replay.formula(x), count, 1), replay.formula(factor))
    rows, results = (
        term("reshape", own, count, -1, hidden) for own in (copies, replay.formula(second))
    )
    if not (
        route
        and [*map(expression, example_of(logits).shape)] == [shape[0], count]
        and example_of(total).dtype == example_of(x).dtype
        and replay.formula(first) == term("bmm", rows, replay.formula(gate_up))
        and replay.formula(total) == term("sum", results, 0)
    ):
        return
    if routing := add_gating(route, replay, logits):
        add, dtype = partial(added, total), example_of(x).dtype
        weights, ids = (add("unsqueeze", own, -1) for own in routing)
        operands = {
            "x": add(operator.mul, add("unsqueeze", x, 1), add("to", weights, dtype)),
            "weights": add(torch.ones_like, weights), "ids": ids, "gate_up": gate_up, "down": down,
        }  # fmt: skip
        if options := moe_options(operands, gate, layouts=[True]):
            total.replace_all_uses_with(add("sum", add_moe(total, operands, options), 1))
