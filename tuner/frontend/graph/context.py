"""What the passes over one graph share, and the choice between a fused call and its parts."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.fx import Graph, Node

from tuner.frontend.graph.editor import Editor, Invocation
from tuner.frontend.graph.values import aten, is_call, value_of
from tuner.ops import OPERATORS, Workload
from tuner.runtime.catalog import open_catalog
from tuner.runtime.dispatch import TUNE, device_of
from tuner.runtime.lookup import Offer
from tuner.schedules import GENERATED, templates_of
from tuner.schedules.device import Device
from tuner.search_db import database_path

_HOST_US = {"cpu": 15, "cuda": 0}  # of a call, which a GPU hides and a kernel's time leaves out
_LEAST_GAIN = 0.02  # by which the parts must win, since noise should not undo a fusion
_LEAST_CPU_BYTES = 1 << 20  # below this, a call costs a CPU more than Inductor's whole loop


class Context:
    def __init__(self, graph: Graph) -> None:
        self.editor = Editor(graph)
        inputs = map(value_of, graph.find_nodes(op="placeholder"))
        self.dtypes = {value.dtype for value in inputs if isinstance(value, Tensor)}
        self.may_change_strides = not any(
            is_call(node, aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype)
            for node in graph.nodes
        )
        self.notes = Counter[str]()  # what was left alone for a reason, and how often
        self.compared: dict[Workload, None] = {}  # all whose times decide something
        self._has_kernels: dict[tuple[Workload, Device], bool] = {}

    def backwards(self) -> Iterator[Node]:
        """The calls that the graph has now, from the last, but for those removed meanwhile."""
        nodes = [node for node in self.editor.graph.nodes if node.op == "call_function"]
        return (node for node in reversed(nodes) if node.users)

    def arguments(self, op: str) -> Sequence[str]:
        return OPERATORS[op].arguments

    def outweighs_call(self, call: Invocation) -> bool:
        """Whether a small operator's work is worth a call. It raises if the operator refuses."""
        traffic = call.op.traffic(call.workload)
        return call.device.type == "cuda" or traffic >= _LEAST_CPU_BYTES

    def prefers(self, call: Invocation, parts: Sequence[Invocation]) -> bool:
        """Whether to make one call rather than its parts, by their times in the database.

        Inside `tuner.autotune` both are tuned first. If only one way is tuned, that is taken.
        """
        try:
            workloads = [each.workload for each in (call, *parts)]
        except (TypeError, ValueError):
            return False
        device, catalog = device_of(call.device), open_catalog(database_path())
        if not self._has_kernel(workloads[0], device):
            return False
        self.compared |= dict.fromkeys(workloads)
        if tune := TUNE.get():
            for workload in workloads:
                tune(catalog, workload, device, call.device.index or 0)
        whole, *others = (catalog.serving(workload, device) for workload in workloads)
        offers = [*filter(None, others)]
        if len(offers) < len(others):
            return True
        if whole is None:
            self.notes[f"{workloads[0]} is not tuned, and its parts are"] += 1
            return False
        if {offer.tuned.shape["m"] for offer in offers} != {whole.tuned.shape["m"]}:
            return True
        fused, apart = (sum(_cost(o, device) for o in own) for own in ([whole], offers))
        if apart < fused * (1 - _LEAST_GAIN):
            self.notes[f"{workloads[0]} takes {fused:.1f} us, and its parts {apart:.1f}"] += 1
            return False
        return True

    def _has_kernel(self, workload: Workload, device: Device) -> bool:
        if (workload, device) not in self._has_kernels:
            spaces = (t.configs(workload, device) for t in templates_of(workload.op, [GENERATED]))
            self._has_kernels[workload, device] = any(spaces)
        return self._has_kernels[workload, device]


def _cost(offer: Offer, device: Device) -> float:
    return offer.standing.latency_us + _HOST_US[device.target]
