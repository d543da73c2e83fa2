"""Find a declaration's sizes from the dimensions of its inputs."""

from collections.abc import Sequence

from tuner.ops.declared.graph import Parameter
from tuner.ops.declared.nodes import ONE, ZERO, Node, affine, call, walk


def solved(
    names: Sequence[str], inputs: Sequence[Parameter], results: Sequence[Parameter]
) -> tuple[tuple[str, Node], ...]:
    """A formula for each size, from one dimension and the sizes before it."""
    dimensions = [
        (Node("size", (), f"{tensor.name}.{at}", "int"), extent)
        for tensor in inputs
        for at, extent in enumerate(tensor.shape)
    ]
    dimensions.sort(key=lambda pair: pair[1].op != "size")  # the plainest first
    found: dict[str, Node] = {}
    for _ in names:
        for given, extent in dimensions:
            unknown = [node for node in walk(extent) if node.op == "size" and node.tag not in found]
            line = affine(extent, unknown[0]) if len(unknown) == 1 else None
            if line and line[0] is not ZERO:
                slope = line[0] if line[0].op == "const" else call("max", line[0], ONE)
                found[unknown[0].tag] = call("floordiv", call("sub", given, line[1]), slope)
    for name in (name for name in names if name not in found):
        users = [
            tensor.name
            for tensor in (*inputs, *results)
            if any(node.tag == name for node in walk(*tensor.shape))
        ]
        where = f" of {users[0]}" if users else ""
        raise ValueError(f"the size {name}{where} is unbound: no input's dimension gives it")
    return tuple(found.items())
