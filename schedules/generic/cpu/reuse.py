"""Work that a CPU can spare itself along a row: what it has done already, or will not need."""

import itertools
from dataclasses import replace

from tuner.ops.declared.expressions import MATH
from tuner.ops.declared.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Node,
    affine,
    call,
    every,
    loads,
    substituted,
    walk,
)
from tuner.schedules.generic.kernels import Kernel, Pass

_DEAR = (*MATH, "sigmoid", "rsqrt")


def with_kept_rows(kernel: Kernel) -> tuple[Kernel, list[Node]]:
    """Store the dear values that a later pass needs again. Also give a load of each such row."""
    passes, kept = list(kernel.passes), list[Node]()
    for at in (at for at, each in enumerate(passes) if each.totals and len(each.axes) == 1):
        own, along = set(walk(*passes[at].nodes)), passes[at].axes[0]
        later = [node for each in passes[at + 1 :] if each.axes == (along,) for node in each.nodes]
        used = (*later, *(arg for node in walk(*later) if node not in own for arg in node.args))
        names = {
            node: Node("load", (along,), f"kept.{at}.{number}", "float")
            for number, node in enumerate(dict.fromkeys(used))
            if node in own and node.kind == "float" and node.op != "load"
            and any(part.op in _DEAR and along in part.axes for part in walk(node))
        }  # fmt: skip
        passes[at] = replace(
            passes[at], stores=passes[at].stores + tuple((to, node) for node, to in names.items())
        )
        passes[at + 1 :] = (
            _reading(each, names) if each.axes == (along,) else each for each in passes[at + 1 :]
        )
        kept += names.values()
    return replace(kernel, passes=tuple(passes)), kept


def _reading(each: Pass, names: dict[Node, Node]) -> Pass:
    totals, stores = (
        tuple((substituted(to, names), substituted(value, names)) for to, value in pairs)
        for pairs in (each.totals, each.stores)
    )
    return replace(each, totals=totals, stores=stores)


def needed_only_if(kernel: Kernel, each: Pass, total: Node) -> Node | None:
    """A condition on the row without which a total of this pass is never used, if there is one."""
    at = kernel.passes.index(each)
    later = [value for p in kernel.passes[at + 1 :] for _, value in p.totals + p.stores]
    names = [name for p in kernel.passes for name, _ in p.totals]
    unknown = {*names[names.index(total) :]}
    for test in (node.args[0] for node in walk(*later) if node.op == "select"):
        if test.axes <= {*kernel.rows} and not unknown & {*loads(test)}:
            for outcome, otherwise in ((TRUE, call("not", test)), (FALSE, test)):
                if total not in walk(*(substituted(value, {test: outcome}) for value in later)):
                    return otherwise
    return None


def without_edges(kernel: Kernel) -> tuple[Node, Kernel] | None:
    """A test that a row reaches no edge, and the kernel without guards and clamps for that case.

    It is for those that would cost the row its vectors: a short last group's, or a strided load's.
    """
    is_grouped = any(each.guard is not TRUE for each in kernel.passes)
    ends: dict[Node, Node] = {}  # each test of an index that rises along a pass, for the whole pass
    for each in kernel.passes:
        edges = (node for node in walk(each.guard, *each.nodes) if node.op in ("lt", "clamp"))
        for along, edge in itertools.product(each.axes[-1:], edges):
            test = call("lt", *edge.args)
            line = affine(edge.args[0], along) if edge.args[1].is_size else None
            if not line or line[0].op != "const" or line[0].tag < (1 if is_grouped else 2):
                continue
            if line[1].axes <= {*kernel.rows} and not test.reads_data:
                last = substituted(test, {along: call("sub", along.args[0], ONE)})
                ends[test] = call("and_", call("le", ZERO, line[1]), last)
    known = dict.fromkeys(ends, TRUE) | {call("clamp", *test.args): test.args[0] for test in ends}
    passes = (replace(_reading(p, known), guard=known.get(p.guard, p.guard)) for p in kernel.passes)
    return (every(ends.values()), replace(kernel, passes=tuple(passes))) if ends else None
