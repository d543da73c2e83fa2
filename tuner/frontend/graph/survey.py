"""All that the backend may call in a graph, whichever way its choices go. Nothing is compiled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from tuner.frontend.graph.backend import fuse, prepare
from tuner.frontend.graph.context import Context, has_kernel, outweighs_call
from tuner.frontend.graph.editor import Invocation
from tuner.frontend.graph.report import FusionReport
from tuner.ops import Workload
from tuner.ops.core.inductor_internals import compiled_after
from tuner.schedules.device import Device

_ALWAYS = ("gemm", "attention", "quantize_rows", "swiglu_quantize")  # however small they are


class Possibility(NamedTuple):
    """A workload, and the fused one that it is a part of, if any."""

    workload: Workload
    beside: Workload | None = None
    module: str = ""  # that makes the call, or the fused one that it is a part of


def is_needed(own: Possibility, device: Device) -> bool:
    """Whether the backend would call it, or compare it, at these sizes on such a device."""
    workload, beside, _ = own
    if workload.op in _ALWAYS or (beside and has_kernel(beside, device)):
        return True
    if workload.op in ("fused_gemm", "qkv_gemm"):
        return has_kernel(workload, device)
    return outweighs_call(workload, device.target)


class _Eager(Context):
    """It takes every fusion, and keeps what it would have compared."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.compared: list[Possibility] = []

    def outweighs_call(self, call: Invocation) -> bool:
        return bool(call.workload)

    def objection(self, whole: Workload, parts: list[Workload], place: torch.device) -> None:
        self.compared += Possibility(whole), *(Possibility(part, whole) for part in parts)


class _Surveyed(Exception):
    """It stops the compiler once a graph has been rewritten."""


def surveying(found: list[Possibility]) -> Callable[..., Any]:
    """A backend of `torch.compile` that adds to a list, and then runs each graph as it is."""

    def rewrite(aten: GraphModule) -> None:
        context = fuse(aten, _Eager)
        assert isinstance(context, _Eager)
        calls = FusionReport.of(context).calls
        found.extend(Possibility(own, None, path) for path, own in calls)
        paths = {own: path for path, own in calls}
        for own, whole, _ in reversed(context.compared):  # a fusion may be a part of a later one
            paths.setdefault(own, paths.get(whole or own, ""))
        found.extend(own._replace(module=paths[own.workload]) for own in context.compared)
        raise _Surveyed

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        prepare(module)
        with suppress(_Surveyed):
            compiled_after(rewrite, None, module, inputs, {})
        return module.forward

    return backend
