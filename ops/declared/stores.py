"""What a store inside loops amounts to, once it is seen from the elements that it writes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.ops.declared.graph import Check, Parameter, Stage
from tuner.ops.declared.nodes import FALSE, ONE, ZERO, Node, affine, axes_of, call, every, loads

Loops = tuple[Node, ...]


class Access(NamedTuple):
    """A load or a store, with the loops around it."""

    store: int  # the number of the store that it is, or that follows it
    loops: Loops
    indices: tuple[Node, ...]
    region: Node | None = None  # the elements that it writes; None for a load


@dataclass
class Buffer:
    """A buffer, as far as its function has been read."""

    parameter: Parameter
    is_parameter: bool
    loops: Loops = ()  # around its allocation; each is one more dimension, before its own
    guards: tuple[Node, ...] = ()  # likewise the conditions
    latest: Stage | None = None  # its value so far
    written: Node = FALSE  # where it has one
    is_read_first: bool = False
    accesses: list[Access] = field(default_factory=list)


def inverted(own: Parameter, indices: list[Node]) -> tuple[dict[Node, Node], Node]:
    """Each loop's index in terms of the element that is written, and which elements are."""
    renamed, region = {}, []
    for index, element, extent in zip(indices, axes_of(own.shape), own.shape, strict=True):
        if index.is_size:
            region.append(call("eq", element, index))
            continue
        loop, *others = index.axes or [ZERO]
        line = None if others or index.reads_data or loop in renamed else affine(index, loop)
        if line is None or line[0].op != "const" or line[0] is ZERO:
            raise ValueError(
                f"{own.name} is written at {index}; each index of a store must be a loop of its"
                " own, with a constant step and any offset. Loads may use any index"
            )
        (step, offset), count = line, loop.args[0]
        renamed[loop] = element
        if (step, offset, count) != (ONE, ZERO, extent):
            moved = call("sub", element, offset)
            at = call("floordiv", moved, step)
            renamed[loop] = at
            region += call("le", ZERO, at), call("lt", at, count)
            region += [call("eq", call("mod", moved, step), ZERO)] * (step is not ONE)
    return renamed, every(region)


def reduced_term(buffer: Buffer, store: Access, value: Node, guards: tuple[Node, ...]) -> Node:
    """What a store that is repeated for one element combines with that element's value."""
    name = buffer.latest and buffer.latest.name
    terms = [arg for arg in value.args if (arg.op, arg.tag) != ("load", name)]
    if (
        value.op not in ("add", "mul", "max", "min")
        or len(terms) != 1
        or store._replace(region=None) not in buffer.accesses
        or any(load.tag == name for load in loads(*terms, *guards))
    ):
        raise ValueError(
            f"an element of {buffer.parameter.name} is written more than once, and not as a sum,"
            " a product, a maximum or a minimum"
        )
    return terms[0]


def is_identity(start: Node, combine: str, dtype: str) -> bool:
    """TVM starts a maximum from its type's lowest number, which stands for minus infinity."""
    if start.op != "const" or combine in ("add", "mul"):
        return start.op == "const" and start.tag == (combine == "mul")
    signed = start.tag if combine == "min" else -start.tag
    return start.kind == "float" and signed >= (65504 if dtype == "fp16" else 3e38)


def order_checks(buffer: Buffer) -> Iterator[Check]:
    """Stages run one after another, so no iteration of a loop may depend on another."""
    fault = f"{buffer.parameter.name} is used across the iterations of a loop, as in a scan"
    for store in buffer.accesses:
        for other in buffer.accesses if store.region else ():
            shared = set(store.loops) & set(other.loops)
            pairs = zip(store.indices, other.indices, strict=True)
            agreed = {loop for ours, its in pairs if ours is its for loop in ours.axes}
            if other[:3] == store[:3] or shared <= agreed:
                continue
            if not (store.region and other.region):
                raise ValueError(fault)
            yield Check(call("not", call("and_", store.region, other.region)), (), fault)
