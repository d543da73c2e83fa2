"""Work that a CPU can spare itself along a row: what it has done already, or will not need."""

from dataclasses import replace

from tuner.ops.declared.expressions import MATH
from tuner.ops.declared.nodes import FALSE, TRUE, Node, call, loads, substituted, walk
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
        tuple((to, substituted(value, names)) for to, value in pairs)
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
