"""Plans: all that a call does once its kernel is chosen, settled ahead for one signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from tuner.candidates import Candidate
from tuner.ops import Operand, Operator, Workload
from tuner.ops.dtypes import DTYPES
from tuner.ops.operator import Call
from tuner.ops.packed import PackedWeight
from tuner.schedules import plain_template
from tuner.schedules.device import Device
from tuner.schedules.template import KernelFunction, Template, TorchTemplate

Arguments = Sequence[Any]  # the public function's tensors, with None for those left out
Plan = Callable[[Arguments, Tensor | None], Any]
Adapter = Callable[[Any], Tensor]
Sources = list[tuple[int, Adapter | None]]  # for each input: its argument, and how to fit it


@dataclass(frozen=True)
class Choice:
    """A loaded kernel, and the stored result that it was chosen for."""

    template: Template[Any]
    config: dict[str, Any]
    function: KernelFunction
    candidate: Candidate | None  # None if the stored config no longer fits the template's knobs
    scratch_bytes: int | None = None
    latency_us: float | None = None

    def resized(self, workload: Workload, loaded: Workload, device: Device) -> Choice | None:
        """The same kernel for other sizes than it was `loaded` for, if it takes them."""
        candidate = self.candidate
        if candidate is None or not candidate.serves(workload, loaded, device):
            return None
        function = self.function if candidate.generated else candidate.load(workload, device, None)
        return replace(
            self, function=function, scratch_bytes=candidate.scratch_bytes(workload, device)
        )


def place_of(arguments: Arguments) -> torch.device:
    place: torch.device = next(t.device for t in arguments if hasattr(t, "device"))
    return place


def takes(template: Template[Any], operand: Operand, tensor: Tensor | PackedWeight) -> bool:
    """Whether a kernel can use a tensor's own memory as this operand."""
    if isinstance(tensor, PackedWeight):
        return True
    if tensor.dtype != DTYPES[operand.dtype].torch:
        return False
    try:
        view = tensor if tensor.shape == operand.shape else tensor.view(operand.shape)
    except RuntimeError:  # its leading dimensions do not flatten
        return False
    return template.takes_layout(operand, view.stride(), view.data_ptr() % 16)


def plain_plan(op: Operator, call: Call, device: torch.device) -> Plan:
    """Run on torch, which also records gradients."""
    function = plain_template(op.name).function(call.workload)
    kind, autocasting = device.type, torch.is_autocast_enabled

    def run(arguments: Arguments, out: Tensor | None) -> Any:
        if autocasting(kind):  # the result's type must not depend on which kernel won
            with torch.autocast(kind, enabled=False):
                return run(arguments, out)
        result: Any = function(*arguments)
        return result if out is None else out.copy_(result)

    return run


def kernel_plan(
    op: Operator, call: Call, choice: Choice, arguments: Arguments, out: Tensor | None
) -> Plan:
    """Run a kernel on tensors laid out like these, copying those that it cannot take."""
    device = place_of(arguments)
    if isinstance(choice.template, TorchTemplate) and out is None:
        return plain_plan(op, call, device)
    function = choice.function
    if choice.scratch_bytes is not None:
        function = _with_scratch(function, choice.scratch_bytes, device.type)
    sources = [
        (at, _adapter(choice.template, call.workload, operand, arguments[at]))
        for operand in op.inputs(call.workload)
        for at in [op.arguments.index(operand.name)]
    ]
    outputs = op.outputs(call.workload)
    plan = _allocating(function, sources, outputs, call, device.type)
    if out is not None:
        direct = takes(choice.template, outputs[0], out)
        plan = (
            _into(function, sources, outputs[0], arguments, out, plan) if direct else _copied(plan)
        )
    return (
        _on_device(plan, device)
        if device.type == "cuda" and torch.cuda.device_count() > 1
        else plan
    )


def _gather(sources: Sources, arguments: Arguments) -> list[Tensor]:
    return [arguments[at] if adapt is None else adapt(arguments[at]) for at, adapt in sources]


def _allocating(
    function: KernelFunction, sources: Sources, outputs: Sequence[Operand], call: Call, target: str
) -> Plan:
    results = [
        (_allocator(operand, shape, target), operand.shape)
        for shape, operand in zip(call.result_shapes, outputs, strict=True)
    ]

    def run_many(arguments: Arguments, out: Tensor | None) -> tuple[Tensor, ...]:
        made = tuple(allocate() for allocate, _ in results)
        flat = (tensor.view(shape) for tensor, (_, shape) in zip(made, results, strict=True))
        function(*_gather(sources, arguments), *flat)
        return made

    (allocate, flat_shape), count = results[0], len(sources)
    inputs_as_given = sources == [(at, None) for at in range(count)]
    result_as_made = flat_shape == call.result_shapes[0]
    flatten = _viewer(flat_shape, outputs[0].strides())

    def run_one(arguments: Arguments, out: Tensor | None) -> Tensor:
        """The usual case, where each microsecond shows beside torch's own call."""
        result = allocate()
        inputs = arguments[:count] if inputs_as_given else _gather(sources, arguments)
        function(*inputs, result if result_as_made else flatten(result))
        return result

    return run_one if len(results) == 1 else run_many


def _copied(allocating: Plan) -> Plan:
    def run(arguments: Arguments, out: Any) -> Any:
        return out.copy_(allocating(arguments, None))

    return run


def _into(
    function: KernelFunction,
    sources: Sources,
    output: Operand,
    arguments: Arguments,
    out: Tensor,
    allocating: Plan,
) -> Plan:
    plain = [at for at, _ in sources if isinstance(arguments[at], Tensor)]
    extents, out_extent = [(at, _extent(arguments[at])) for at in plain], _extent(out)
    flat, copied = out.shape == output.shape, _copied(allocating)

    def run(arguments: Arguments, out: Any) -> Any:
        start = out.data_ptr()
        for at, extent in extents:
            if -extent < arguments[at].data_ptr() - start < out_extent:
                return copied(arguments, out)  # the kernel would overwrite what it has yet to read
        function(*_gather(sources, arguments), out if flat else out.view(*output.shape))
        return out

    return run


def _adapter(
    template: Template[Any], workload: Workload, operand: Operand, tensor: Tensor | PackedWeight
) -> Adapter | None:
    if not operand.shape:
        return None
    if isinstance(tensor, PackedWeight):
        derivation = template.derivation(workload)
        return methodcaller("derived", derivation) if derivation else attrgetter("data")
    shape = operand.shape
    if takes(template, operand, tensor):
        return None if tensor.shape == shape else _viewer(shape, tensor.view(shape).stride())
    allocate = _allocator(operand, tensor.shape, tensor.device.type)
    if operand.dtype == "fp4":  # torch cannot copy it
        as_bytes = torch.uint8
        return lambda t: allocate().view(as_bytes).copy_(t.view(as_bytes)).view(t.dtype).view(shape)
    return lambda t: allocate().copy_(t).view(shape)


def _extent(tensor: Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _allocator(operand: Operand, shape: Sequence[int], target: str) -> Callable[[], Tensor]:
    """A maker of uninitialised tensors on the current device, from torch's allocator."""
    # What torch.compile's own code calls: it takes 1.5 us where torch.empty takes 3.2.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{target}", None)
    strides, dtype = operand.strides(shape), DTYPES[operand.dtype].torch
    if direct is None:
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=target)
    return partial(direct, tuple(shape), strides, dtype)


def _viewer(shape: tuple[int, ...], strides: tuple[int, ...]) -> Adapter:
    """A tensor's memory under another shape: torch.compile's call, a third cheaper than `view`."""
    direct = getattr(torch._C._dynamo.guards, "_reinterpret_tensor", None)
    if direct is None:
        return lambda t: t.as_strided(shape, strides)
    return lambda t: direct(t, shape, strides, 0)


def _with_scratch(function: KernelFunction, size: int, target: str) -> KernelFunction:
    """Allocated at every call, so that streams and graphs never share it."""
    allocate = _allocator(Operand("scratch", (size,), "int8"), (size,), target)
    return lambda *tensors: function(*tensors, allocate())


def _on_device(plan: Plan, device: torch.device) -> Plan:
    """Allocation needs the tensors' GPU to be current, and TVM would make it so for good."""
    index, current = device.index, torch.cuda.current_device

    def guarded(arguments: Arguments, out: Tensor | None) -> Any:
        if current() == index:
            return plan(arguments, out)
        with torch.cuda.device(index):
            return plan(arguments, out)

    return guarded
