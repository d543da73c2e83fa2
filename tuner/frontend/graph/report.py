"""What the backend made of each graph, for a user to read."""

import re
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tuner.ops import Workload

if TYPE_CHECKING:
    from torch.fx import Node

    from tuner.frontend.graph.context import Context

_VIEWS = {
    "alias", "expand", "getitem", "permute", "reshape", "select", "slice", "split", "squeeze",
    "sym_size", "unsqueeze", "view", "_unsafe_view", "inductor_force_stride_order",
}  # fmt: skip
_REPORTS: deque["FusionReport"] = deque(maxlen=64)


@dataclass(frozen=True)
class FusionReport:
    """One compiled graph. Workloads have the sizes of the call that it was compiled for."""

    calls: Mapping[tuple[str, Workload], int]  # by module, with `*` for a layer's number
    left: Mapping[str, int]  # torch's operators that Inductor compiles
    notes: Mapping[str, int]  # what was not fused, with the reason

    @classmethod
    def of(cls, context: "Context") -> Self:
        calls, left = Counter[tuple[str, Workload]](), Counter[str]()
        for node in context.editor.graph.nodes:
            name = getattr(node.target, "__name__", "").partition(".")[0]
            if call := node.meta.get("tuner"):
                calls[_module(node), call.workload] += 1
            elif node.op == "call_function" and name not in _VIEWS:
                left[name] += 1
        return cls(calls, dict(left.most_common()), context.notes)

    def __str__(self) -> str:
        lines = [f"{sum(self.calls.values())} calls:"]
        lines += (f"{n:5} x {own}  [{module}]" for (module, own), n in self.calls.items())
        lines += (f"not fused ({count} x): {note}" for note, count in self.notes.items())
        left = ", ".join(f"{count} {name}" for name, count in self.left.items())
        return "\n".join([*lines, f"left to Inductor: {left or 'nothing'}"])


def _module(node: "Node") -> str:
    """Dynamo spells a module's path as Python would reach it from the locals, `L`."""
    paths = [path for path, _ in node.meta["nn_module_stack"].values() if not path.startswith("G[")]
    noise = r"^L(\[[^\]]*\])+|\._module\(\)|\.__dict__|\['_modules'\]|\._modules|['\]]"
    path = re.sub(noise, "", ["", *paths][-1]).replace("[", ".")
    return re.sub(r"\b\d+\b", "*", path).strip(".") or "the model"


def remember(report: FusionReport) -> None:
    _REPORTS.append(report)


def fusions() -> list[FusionReport]:
    """A report for each of the last 64 graphs that the backend has fused in this process."""
    return [*_REPORTS]
