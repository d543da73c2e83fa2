"""transformers' eager attention with a soft cap or sinks, in the graph that Dynamo gives.

Such models have no SDPA. The steps are read backwards from the last product. Each must be known.
"""

from typing import Any

import torch
from torch import SymFloat, Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tuner.frontend.graph.replay import example_of, name_of
from tuner.frontend.graph.sdpa import replace_attention

_SOURCE = "in eager_attention_forward\n"


class _Other(Exception):
    """The graph computes something else."""


def mark_eager_attention(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.matmul):
        if _SOURCE in (node.stack_trace or ""):
            steps = _Steps(node)
            try:
                given = steps.read()
            except (_Other, ValueError):  # or a step has other arguments
                continue
            is_private = all(own.users.keys() <= {*steps.nodes} for own in steps.nodes[1:])
            if is_private and replace_attention(node, given):
                for own in sorted(steps.nodes[1:], reverse=True):
                    graph.erase_node(own)


def _require(condition: object) -> None:
    if not condition:
        raise _Other


def _number(value: Any) -> float:
    value = example_of(value)
    _require(isinstance(value, int | float | SymFloat))
    return float(guard_scalar(value))


class _Steps:
    def __init__(self, last: Node) -> None:
        self.nodes = [last]

    def _undo(self, node: Any, name: str, **keywords: Any) -> tuple[Any, ...]:
        """The arguments of a step, which must have this name, and these keywords among its own."""
        _require(name_of(node) == name and keywords.items() <= node.kwargs.items())
        _require(node.kwargs.keys() <= {*keywords, "dtype", "p", "training"})
        self.nodes.append(node)
        return node.args  # type: ignore[no-any-return]

    def read(self) -> dict[str, Any]:
        """The arguments of torch's attention, with any `softcap` and `sinks`."""
        weights, value = self.nodes[0].args
        scores, sinks = self._softmax(weights)
        mask, softcap = None, None
        if name_of(scores) == "add":
            scores, bias = self._undo(scores, "add")
            mask = _visible(bias)
        scores, scale = self._undo(scores, "mul")
        if name_of(scores) == "tanh":
            scores, softcap = self._undo(self._undo(scores, "tanh")[0], "truediv")
            _require(0 < (softcap := _number(softcap)) == _number(scale))
            scores, scale = self._undo(scores, "mul")
        query, turned = self._undo(scores, "matmul")
        key, *dims = self._undo(turned, "transpose")
        _require({dim % 4 for dim in dims} == {2, 3} and (softcap or sinks))
        return {
            "query": query, "key": key, "value": value, "attn_mask": mask, "scale": _number(scale),
            "softcap": softcap, "sinks": sinks,
        }  # fmt: skip

    def _softmax(self, weights: Any) -> tuple[Any, Node | None]:
        """The scores that these weights come from, and any sinks beside them."""
        while (name := name_of(weights)) in ("to", "dropout"):
            _require(name == "to" or weights.kwargs.get("training") is False)
            _require(example_of(weights).dtype == example_of(self.nodes[0]).dtype or name != "to")
            weights = self._undo(weights, name)[0]
        if name_of(weights) != "getitem":
            return self._undo(weights, "softmax", dim=-1)[0], None
        weights, kept = self._undo(weights, "getitem")
        _require(kept == (..., slice(None, -1)))
        joined, largest = self._undo(self._undo(weights, "softmax", dim=-1)[0], "sub")
        pair, _ = self._undo(largest, name_of(largest))
        _require(name_of(largest) in ("getattr", "getitem") and largest.args[1] in ("values", 0))
        _require(self._undo(pair, "max", dim=-1, keepdim=True) == (joined,))
        self.nodes += [user for user in pair.users if not user.users]
        ((scores, column),) = self._undo(joined, "cat", dim=-1)
        sinks, *shape = self._undo(self._undo(column, "expand")[0], "reshape")
        _require(shape == [1, -1, 1, 1] and example_of(column).shape[3] == 1)
        _require(example_of(sinks).shape == example_of(scores).shape[1:2])
        _require(example_of(sinks).dtype == example_of(self.nodes[0]).dtype)
        return scores, sinks


def _visible(bias: Any) -> Any:
    """The boolean mask that an additive one was made from."""
    _require(name_of(bias) == "where" and bias.target is torch.where)
    mask, zero, least = bias.args
    is_zero = name_of(zero) == "zeros" or (name_of(zero) == "tensor" and zero.args == (0.0,))
    _require(is_zero and isinstance(example_of(zero), Tensor) and not example_of(zero).ndim)
    _require(_number(least) <= torch.finfo(example_of(bias).dtype).min)
    return mask
