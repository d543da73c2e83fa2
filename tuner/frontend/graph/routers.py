"""The routers of experts as calls of `topk_gating`. A top-k that feeds no experts is left alone."""

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from tuner.frontend.graph.context import Context
from tuner.frontend.graph.editor import Invocation, mark
from tuner.frontend.graph.experts import MOE
from tuner.frontend.graph.replay import Replay, added, between, example_of, name_of
from tuner.frontend.graph.values import arguments_of, is_call, prims
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.core.inductor_internals import expression
from tuner.patching.conditions import PLAIN
from tuner.patching.formulas import Tape
from tuner.patching.routers import call_gating
from tuner.patching.routes import Route, route_of

_GATING = torch.ops.tuner.topk_gating.default
_LONGEST = 64  # nodes from a router's product to its experts' result


def mark_routers(graph: Graph) -> None:
    """In the graph that Dynamo gives, once its experts call `moe`."""
    for moe in graph.find_nodes(op="call_function", target=MOE):
        given = arguments_of(moe)
        weights, ids = given["weights"], given["ids"]
        if not (found := replay_from_logits(ids, moe)):
            continue
        replay, logits = found
        route = route_of(replay.tape, *map(replay.formula, (logits, weights, ids)))
        if results := route and add_gating(route, replay, logits):
            for old, new in zip((weights, ids), results, strict=True):
                cast = added(new, "to", new, example_of(old).dtype)
                old.replace_all_uses_with(cast, partial(operator.le, moe))  # from `moe` on


def replay_from_logits(choice: Any, end: Node) -> tuple[Replay, Node] | None:
    """Find the linear layer that a choice of experts follows from, and read on up to a node."""
    logits = choice
    while not is_call(logits, functional.linear):
        if not (name_of(logits) and logits.all_input_nodes):
            return None
        logits = max(logits.all_input_nodes)
    replay, nodes = Replay(Tape()), between(logits, end)
    return (replay, logits) if len(nodes) <= _LONGEST and replay.run(nodes) else None


def add_gating(route: Route, replay: Replay, logits: Node) -> list[Node] | None:
    """Return the nodes of the weights and the ids, unless the operator would refuse."""
    bias = replay.outside[route.bias] if route.bias else None
    examples = [example_of(own) for own in (logits, bias) if own is not None]
    experts = expression(examples[0].shape[-1])
    if not (
        all(type(own) in PLAIN and find_dtype(own.dtype) in FLOATS for own in examples)
        and examples[0].ndim == 2
        and isinstance(experts, int)
        and route.takes(experts, example_of(bias))
    ):
        return None
    logits = _without_casts(logits)
    call = call_gating(partial(added, logits, _GATING), logits, bias, route.spec)
    return [added(logits, operator.getitem, call, at) for at in (0, 1)]


def _without_casts(logits: Node) -> Node:
    """A product of two tensors that were just cast up to fp32 can read them as they were."""
    casts: Any = logits.args
    if (
        len(casts) != 2
        or logits.kwargs
        or {*casts} != {logits.prev, logits.prev.prev}
        or not all(name_of(own) in ("to", "type", "float") for own in casts)
    ):
        return logits
    sources = [own.args[0] for own in casts]
    kinds = {(type(own) in PLAIN, own.dtype, own.device) for own in map(example_of, sources)}
    wide = example_of(logits)
    if wide.dtype != torch.float32 or not any(
        kinds == {(True, half, wide.device)} for half in (torch.bfloat16, torch.float16)
    ):
        return logits
    product = added(logits, torch.ops.tuner.gemm.default, *sources, out_dtype="fp32")
    logits.replace_all_uses_with(product)
    return product


def join_routers(context: Context) -> None:
    """In ATen's graph, report each gating, and let `moe` read its results with no casts between."""
    for node in context.editor.graph.nodes:
        if call := Invocation.traced(node, "topk_gating"):
            mark(node, call, [node])
        elif call := Invocation.traced(node, "moe"):
            for at, cast in enumerate((call.tensors["weights"], call.tensors["ids"])):
                if is_call(cast, prims.convert_element_type.default) and _is_result(
                    cast.args[0], at
                ):
                    node.replace_input_with(cast, cast.args[0])


def _is_result(node: Any, at: int) -> bool:
    return is_call(node, operator.getitem) and is_call(node.args[0], _GATING) and node.args[1] == at
