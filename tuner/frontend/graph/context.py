"""What the passes over one graph share, and the choice between a fused call and its parts."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tuner.frontend.graph.editor import Editor, Invocation
from tuner.frontend.graph.values import aten, is_call, value_of
from tuner.ops import OPERATORS, Workload
from tuner.runtime.catalog import open_catalog
from tuner.runtime.dispatch import TUNE, device_of
from tuner.runtime.lookup import Offer
from tuner.runtime.misses import count_miss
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
        self._objections: dict[object, str | None] = {}

    def backwards(self) -> Iterator[Node]:
        """The calls that the graph has now, from the last, but for those removed meanwhile."""
        nodes = [node for node in self.editor.graph.nodes if node.op == "call_function"]
        return (node for node in reversed(nodes) if node.users)

    def outweighs_call(self, call: Invocation) -> bool:
        """Whether a small operator's work is worth a call. It raises if the operator refuses."""
        return outweighs_call(call.workload, call.device.type)

    def prefers(self, call: Invocation, parts: Sequence[Invocation]) -> bool:
        return self.reason_against(call, parts) is None

    def reason_against(self, call: Invocation, parts: Sequence[Invocation]) -> str | None:
        """Why to make a call's parts in its place. It is empty if the call cannot be made."""
        try:
            whole, *others = (each.workload for each in (call, *parts))
        except (TypeError, ValueError):
            return ""
        if (key := (whole, *others, call.device)) not in self._objections:
            self._objections[key] = self.objection(whole, others, call.device)
        if objection := self._objections[key]:
            self.notes[objection] += 1
        return objection

    def objection(self, whole: Workload, parts: list[Workload], place: torch.device) -> str | None:
        """Why not to fuse, by the times in the database. It is empty if there is no kernel.

        Inside `tuner.autotune` both ways are tuned first. Otherwise, one that is not tuned counts
        as a miss, so that a later search has both to compare.
        """
        device, catalog = device_of(place), open_catalog(database_path())
        stored = catalog.serving(whole, device)  # it spares listing the configs, which is slow
        is_built = stored and stored.standing.trial.backend == GENERATED
        if not (is_built or has_kernel(whole, device)):
            return ""
        found, fusion = [], [whole, *_left_after(whole, parts)]
        for workload in (*fusion, *parts):
            if tune := TUNE.get():
                tune(catalog, workload, device, place.index or 0)
            found.append(catalog.serving(workload, device))
            if not found[-1]:
                count_miss(workload, device, catalog.path)
        own, offers = [*filter(None, found[: len(fusion)])], [*filter(None, found[len(fusion) :])]
        if len(offers) < len(parts):
            return None
        named = " with ".join(map(str, fusion))
        if len(own) < len(fusion):
            return f"{named} is not tuned, and its parts are"
        if len({offer.tuned.sizes[0] for offer in (*own, *offers)}) > 1:  # their rows
            return None
        fused, apart = (sum(_cost(offer, device) for offer in way) for way in (own, offers))
        is_slower = apart < fused * (1 - _LEAST_GAIN)
        return f"{named} takes {fused:.1f} us, and its parts {apart:.1f}" if is_slower else None


def outweighs_call(workload: Workload, target: str) -> bool:
    return target == "cuda" or OPERATORS[workload.op].traffic(workload) >= _LEAST_CPU_BYTES


def has_kernel(workload: Workload, device: Device) -> bool:
    """The last templates have the smallest spaces, so they are asked first."""
    return any(t.configs(workload, device) for t in templates_of(workload.op, [GENERATED])[::-1])


def _left_after(whole: Workload, parts: Sequence[Workload]) -> list[Workload]:
    """The last part of a product may also quantise its result, which the product leaves to do."""
    last = parts[-1]
    if (whole.op, last.op) != ("fused_gemm", "swiglu_quantize"):
        return []
    return [OPERATORS["quantize_rows"].checked(last.shape, last.dtype, last.options)]


def _cost(offer: Offer, device: Device) -> float:
    return offer.standing.latency_us + _HOST_US[device.target]
