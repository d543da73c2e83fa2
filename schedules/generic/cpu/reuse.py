"""Work that a CPU can spare itself along a row: what it has done already, or will not need."""

import itertools
from collections.abc import Collection
from dataclasses import replace

from tuner.ops.declared.expressions import MATH
from tuner.ops.declared.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Node,
    affine,
    axis,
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
    ends = {
        test: call("and_", call("le", ZERO, start), substituted(test, {along: last}))
        for each in kernel.passes
        for along in each.axes[-1:]
        for last in [call("sub", along.args[0], ONE)]
        for test, (_, start) in _edges(kernel, each).items()
    }
    passes = tuple(_assuming(each, ends) for each in kernel.passes)
    return (every(ends.values()), replace(kernel, passes=passes)) if ends else None


def up_to_edge(kernel: Kernel) -> tuple[Node, Kernel] | None:
    """Likewise for a short last group, whose passes can stop where the tensor's row does.

    Past that, each term must be a constant that is enough to combine once.
    """
    passes, tests = [], []
    for each in kernel.passes:
        edges = _edges(kernel, each)
        if not each.axes:
            passes.append(each)
            continue
        if len(edges) != 1 or (each.stores and each.guard not in edges):
            return None
        ((test, (step, start)),), along = edges.items(), each.axes[-1]
        totals = []
        for name, total in each.totals:
            beyond = substituted(total.args[0], {test: FALSE})
            if beyond.axes or total.tag not in ("max", "min"):
                return None
            term = call(total.tag, total.args[0], beyond)
            totals.append((name, Node("reduce", (term, *total.args[1:]), total.tag, total.kind)))
        left = call("sub", test.args[1], start)
        if step is not ONE:
            return None
        tests += [call("le", ZERO, start), call("lt", ZERO, left), call("lt", left, along.args[0])]
        short, own = axis(along.tag, left), _assuming(replace(each, totals=tuple(totals)), [test])
        passes.append(replace(_reading(own, {along: short}), axes=(*each.axes[:-1], short)))
    return every(dict.fromkeys(tests)), replace(kernel, passes=tuple(passes))


def _edges(kernel: Kernel, each: Pass) -> dict[Node, tuple[Node, Node]]:
    """Each test of an index that rises along a pass, with that index's step and start."""
    least, found = 1 if any(other.guard is not TRUE for other in kernel.passes) else 2, {}
    edges = (node for node in walk(each.guard, *each.nodes) if node.op in ("lt", "clamp"))
    for along, edge in itertools.product(each.axes[-1:], edges):
        test = call("lt", *edge.args)
        line = affine(edge.args[0], along) if edge.args[1].is_size else None
        if not line or line[0].op != "const" or line[0].tag < least:
            continue
        if line[1].axes <= {*kernel.rows} and not test.reads_data:
            found[test] = line
    return found


def _assuming(each: Pass, tests: Collection[Node]) -> Pass:
    known = dict.fromkeys(tests, TRUE) | {call("clamp", *test.args): test.args[0] for test in tests}
    return replace(_reading(each, known), guard=known.get(each.guard, each.guard))
