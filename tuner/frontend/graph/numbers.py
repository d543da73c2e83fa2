"""With `dynamic=True`, torch makes a tensor of each float. A formula needs a norm's own number."""

import operator

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tuner.frontend.graph.values import is_call


def fix_epsilons(module: GraphModule) -> None:
    """In the graph that Dynamo gives. Another value then compiles another graph."""
    for node in module.graph.find_nodes(op="call_method", target="item"):
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and value.node.hint is not None:
            for user in [user for user in node.users if _is_under_root(user)]:
                user.args = tuple(guard_scalar(value) if arg is node else arg for arg in user.args)
    module.recompile()


def _is_under_root(node: Node) -> bool:
    roots = torch.rsqrt, torch.sqrt, "rsqrt", "sqrt"
    return is_call(node, operator.add) and all(user.target in roots for user in node.users)
