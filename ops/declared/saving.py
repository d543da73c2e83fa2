"""A declaration as JSON, which a server reads where there is no TVM to declare it again."""

from dataclasses import fields, is_dataclass
from typing import Any

from tuner.ops.declared.graph import Check, Graph, Parameter, Stage
from tuner.ops.declared.nodes import Node
from tuner.ops.declared.op import Declaration

_CLASSES = {kind.__name__: kind for kind in (Graph, Parameter, Stage, Check)}


def to_json(declaration: Declaration) -> dict[str, Any]:
    """Each node is listed once, after its arguments. The reference only verifies, and stays out."""
    places: dict[Node, int] = {}
    nodes: list[list[Any]] = []

    def place(node: Node) -> int:
        if node not in places:
            nodes.append([node.op, [*map(place, node.args)], node.tag, node.kind])
            places[node] = len(nodes) - 1
        return places[node]

    def written(value: Any) -> Any:
        if isinstance(value, Node):
            return {"Node": place(value)}
        if is_dataclass(value):
            own = {field.name: written(getattr(value, field.name)) for field in fields(value)}
            return {type(value).__name__: own}
        return [*map(written, value)] if isinstance(value, tuple | list) else value

    return {
        "name": declaration.name,
        "summary": declaration.summary,
        "sizes": declaration.size_names,
        "graphs": {dtype: written(graph) for dtype, graph in declaration.graphs.items()},
        "scalars": dict(declaration.examples),
        "nodes": nodes,
    }


def from_json(stored: dict[str, Any]) -> Declaration:
    nodes: list[Node] = []
    for op, args, tag, kind in stored["nodes"]:
        nodes.append(Node(op, tuple(nodes[at] for at in args), tag, kind))

    def read(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(read, value)) if isinstance(value, list) else value
        ((kind, own),) = value.items()
        if kind == "Node":
            return nodes[own]
        return _CLASSES[kind](**{name: read(part) for name, part in own.items()})

    graphs = {dtype: read(graph) for dtype, graph in stored["graphs"].items()}
    sizes = tuple(stored["sizes"])
    return Declaration(stored["name"], stored["summary"], sizes, graphs, stored["scalars"])
