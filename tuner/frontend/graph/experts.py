"""transformers' experts as calls of `moe`, in the graph that Dynamo gives.

Their interface says what its own code computes, so that is known by the source of its nodes, which
holds for any version of it. The activation is the model's code, and is read as `patch` reads it.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from tuner.frontend.graph.editor import Invocation
from tuner.frontend.graph.replay import Replay, added, example_of, name_of
from tuner.ops.core.inductor_internals import hint
from tuner.ops.moe.options import ExpertsSpec
from tuner.patching.conditions import PLAIN
from tuner.patching.experts import TunedExperts
from tuner.patching.formulas import Symbol
from tuner.patching.forwards import Facts
from tuner.patching.tracing import Trace

MOE = torch.ops.tuner.moe.default
_INTERFACE = "transformers.integrations.moe"
_IMPLEMENTATIONS = ("grouped_mm_experts_forward", "batched_mm_experts_forward")
_PRODUCTS = ("_grouped_mm", "grouped_mm", "grouped_mm_fallback", "bmm")
_FRAME = re.compile(r'^  File "(.*)", line \d+, in (\S+)$', re.MULTILINE)


def mark_experts(graph: Graph) -> None:
    if path := getattr(sys.modules.get(_INTERFACE), "__file__", None):
        runs = groupby(graph.nodes, lambda node: bool(_frames(node, path)))
        for nodes in [[*nodes] for is_inside, nodes in runs if is_inside]:
            _mark(nodes, path)


def _frames(node: Node, path: str) -> list[tuple[str, str]]:
    """The file and the function of each call that led to a node, from an implementation's on."""
    if node.op == "placeholder" or path not in (text := node.stack_trace or ""):
        return []
    frames = _FRAME.findall(text)
    starts = (at for at, own in enumerate(frames) if own[0] == path and own[1] in _IMPLEMENTATIONS)
    return frames[next(starts, len(frames)) :]


def _is_models(node: Node, path: str) -> bool:
    """Whether it comes from the activation, or from any other code that is not the interface's."""
    files = path, nn.functional.__file__
    return any(own not in files or "_apply_gate" in name for own, name in _frames(node, path))


def _mark(nodes: list[Node], path: str) -> None:
    products = [node for node in nodes if name_of(node) in _PRODUCTS]
    gate = [node for node in nodes if _is_models(node, path)]
    if not (len(products) == 2 and gate and products[0] < gate[0] and gate[-1] < products[1]):
        return
    if not (_has_one_result(nodes) and _has_one_result(gate)):
        return
    read = (own for node in _tensors(nodes) for own in node.all_input_nodes if own not in nodes)
    operands = _operands(dict.fromkeys(_tensors(read)))
    if operands and (options := moe_options(operands, gate)):
        nodes[-1].replace_all_uses_with(add_moe(nodes[-1], operands, options))
        for node in reversed(nodes):
            if not node.users and name_of(node) != "item":  # which binds a dynamic float's symbol
                node.graph.erase_node(node)


def _tensors(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if isinstance(example_of(node), Tensor)]


def _has_one_result(nodes: list[Node]) -> bool:
    """Whether the last is the only tensor among them that any other node reads."""
    return [own for own in _tensors(nodes) if own.users.keys() - nodes] == nodes[-1:]


def _operands(inputs: Iterable[Node]) -> dict[str, Node] | None:
    """Name the tensors that the experts read, which come in the order of their first uses."""
    tensors = {node: example_of(node) for node in inputs}
    own = [node for node, value in tensors.items() if isinstance(value, nn.Parameter)]
    stacks, biases = ([node for node in own if tensors[node].ndim == rank] for rank in (3, 2))
    given = [node for node in tensors if node not in own]
    ids = [node for node in given if not tensors[node].is_floating_point()]
    if len(stacks) != 2 or len(own) != 2 + len(biases) or len(biases) not in (0, 2):
        return None
    if len(given) != 3 or len(ids) != 1 or any(tensors[node].ndim != 2 for node in given):
        return None
    k = hint(tensors[ids[0]].shape[1])
    floats = {hint(tensors[node].shape[1]) == k: node for node in given if node not in ids}
    if len(floats) != 2:  # x is as wide as the weights, and cannot be told from them
        return None
    names = "x", "weights", "ids", "gate_up", "down", "gate_up_bias", "down_bias"
    return dict(zip(names, (floats[False], floats[True], *ids, *stacks, *biases), strict=False))


def moe_options(
    operands: dict[str, Node], gate: Sequence[Node], layouts: Sequence[bool] = (False, True)
) -> dict[str, Any] | None:
    """`moe`'s options for experts whose activation is these nodes, if it computes them.

    Of the `layouts`, which say whether the weights are transposed, only one may fit their shapes.
    """
    examples = {name: example_of(node) for name, node in operands.items()}
    if not all(type(own) in PLAIN for own in examples.values()):
        return None
    if not (facts := _activation(gate)):
        return None
    activation, limit, is_interleaved, has_gate = facts
    options = {"activation": activation, "limit": limit or None, "interleaved": is_interleaved}
    fitting = []
    for is_transposed in layouts:
        call = Invocation("moe", examples, options | {"transposed": is_transposed})
        with suppress(TypeError, ValueError):
            fitting += [dict(call.options)] * (ExpertsSpec.of(call.workload).gated == has_gate)
    return fitting[0] if len(fitting) == 1 and call.device.type in ("cpu", "cuda") else None


def _activation(gate: Sequence[Node]) -> Facts | None:
    """The nodes must make their last from the first tensor that they read, and from no other."""
    inputs = (own for node in gate for own in node.all_input_nodes)
    source = next((own for own in _tensors(inputs) if example_of(own).ndim), None)
    if source is None:
        return None

    def replayed(_: Any, x: Symbol) -> Symbol | None:
        replay = Replay(x.tape, {source: x})
        return replay.value(gate[-1]) if replay.run(gate) else None

    trace = Trace(nn.Module(), replayed)
    return TunedExperts.facts_of(trace) if trace.formula else None


def add_moe(origin: Node, operands: dict[str, Node], options: dict[str, Any]) -> Node:
    names = "x", "gate_up", "down", "weights", "ids", "gate_up_bias", "down_bias"
    return added(origin, MOE, *map(operands.get, names), **options)
