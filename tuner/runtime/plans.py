"""Plans: all that a call does once its kernel is chosen, settled ahead for one signature."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from tuner.candidates import Candidate
from tuner.ops import Operand, Operator, Workload
from tuner.ops.core import torch_internals
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Call
from tuner.ops.weights.packed import PackedWeight
from tuner.runtime.arguments import Arguments
from tuner.schedules import plain_template
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config
from tuner.schedules.template import KernelFunction, Template, TorchTemplate
from tuner.schedules.toolchain.loader import View, allocating, reshaping

Plan = Callable[[Arguments, Tensor | None], Any]
Adapter = Callable[[Any], Tensor]
Gather = Callable[[Arguments], Sequence[Any]]  # a kernel's inputs, from the caller's arguments

_mark_written, _inference_mode = torch_internals.mark_written, torch.is_inference_mode_enabled


@dataclass(frozen=True)
class Choice:
    """A loaded kernel, and the stored result that it was chosen for."""

    template: Template[Any]
    config: dict[str, Any]
    function: KernelFunction
    candidate: Candidate | None  # None if the stored config no longer fits the template's knobs
    scratch_bytes: int | None = None
    latency_us: float | None = None
    stand_in: Choice | None = None  # serves the calls that this one must not

    def resized(self, workload: Workload, loaded: Workload, device: Device) -> Choice | None:
        """The same kernel for other sizes than it was `loaded` for, if it takes them."""
        candidate = self.candidate
        stand_in = self.stand_in and self.stand_in.resized(workload, loaded, device)
        if self.stand_in and not stand_in:
            stand_in = plain_choice(workload, device)
        if candidate is None or not candidate.serves(workload, loaded, device):
            return stand_in
        function = self.function if candidate.generated else candidate.load(workload, device, None)
        scratch_bytes = candidate.scratch_bytes(workload, device)
        return replace(self, function=function, scratch_bytes=scratch_bytes, stand_in=stand_in)


def plain_choice(workload: Workload, device: Device) -> Choice:
    """torch, as it serves a miss."""
    plain = Candidate(plain_template(workload.op), Config())
    return Choice(plain.template, {}, plain.load(workload, device, None), plain)


def place_of(arguments: Arguments) -> torch.device:
    place: torch.device = next(t.device for t in arguments if hasattr(t, "device"))
    return place


def takes(template: Template[Any], operand: Operand, tensor: Tensor | PackedWeight) -> bool:
    """Whether a kernel can use a tensor's own memory as this operand."""
    if isinstance(tensor, PackedWeight):
        return True
    if tensor.dtype != DTYPES[operand.dtype].torch or tensor.is_neg():
        return False
    try:
        view = tensor if tensor.shape == operand.shape else tensor.view(operand.shape)
    except RuntimeError:  # its leading dimensions do not flatten
        return False
    return template.takes_layout(operand, view.stride(), view.data_ptr() % 16)


def plain_plan(
    op: Operator, call: Call, arguments: Arguments, template: TorchTemplate | None = None
) -> Plan:
    """Run on torch, which also records gradients."""
    function = (template or plain_template(op.name)).function(call.workload)
    kind, autocasting = place_of(arguments).type, torch.is_autocast_enabled

    def run(arguments: Arguments, out: Tensor | None) -> Any:
        if autocasting(kind):  # the result's type must not depend on which kernel won
            with torch.autocast(kind, enabled=False):
                return run(arguments, out)
        result: Any = function(*arguments)
        return result if out is None else out.copy_(result)

    if all(t.is_contiguous() for t in arguments if isinstance(t, Tensor)):
        return run
    like_a_kernel = laid_out(op, call, run)  # torch's results follow their inputs' strides
    return lambda arguments, out: (like_a_kernel if out is None else run)(arguments, out)


def laid_out(op: Operator, call: Call, plan: Plan) -> Plan:
    """With the strides of a kernel's results, whatever ran: compiled code relies on them."""
    outputs = zip(op.returned(call.workload), call.result_shapes, strict=True)
    wanted = [operand.strides(shape) for operand, shape in outputs]

    def fitted(result: Tensor, strides: tuple[int, ...]) -> Tensor:
        steps = zip(result.shape, result.stride(), strides, strict=True)
        if result.stride() == strides or all(n < 2 or ours == its for n, ours, its in steps):
            return result
        return result.new_empty_strided(result.shape, strides).copy_(result)

    if len(wanted) == 1:
        return lambda arguments, out: fitted(plan(arguments, out), wanted[0])
    return lambda arguments, out: tuple(map(fitted, plan(arguments, out), wanted))


def kernel_plan(
    op: Operator, call: Call, choice: Choice, arguments: Arguments, out: Tensor | None
) -> Plan:
    """Run a kernel on tensors laid out like these, copying those that it cannot take."""
    device = place_of(arguments)
    if isinstance(choice.template, TorchTemplate) and out is None:
        return plain_plan(op, call, arguments, choice.template)
    template, outputs = choice.template, op.returned(call.workload)
    written = {op.arguments.index(t.name): t for t in op.outputs(call.workload)[len(outputs) :]}
    if not all(takes(template, operand, arguments[at]) for at, operand in written.items()):
        return plain_plan(op, call, arguments)  # the kernel would write to a copy
    places = [op.arguments.index(operand.name) for operand in op.inputs(call.workload)]
    fits = [
        _fit(template, call.workload, operand, arguments[at])
        for operand, at in zip(op.inputs(call.workload), places, strict=True)
    ]
    gather = _gatherer(places, [adapter for adapter, _ in fits])
    scratch = [] if choice.scratch_bytes is None else [_scratch(choice.scratch_bytes, device)]

    def viewing(results: Sequence[View | None]) -> KernelFunction:
        return _viewing(choice.function, [*(view for _, view in fits), *results])

    made = list(zip(outputs, call.result_shapes, strict=True))
    kernel = viewing([None if t.shape == shape else (t.shape, t.strides()) for t, shape in made])
    function = _with_scratch(kernel, *scratch)
    allocators = [_allocator(operand, shape, device.type) for operand, shape in made]
    if written:
        check = partial(op.check_values, call.workload) if device.type == "cpu" else None
        plan = _in_place(function, gather, allocators, picker([*written]), check)
    else:
        is_direct = len(allocators) == 1 and not any(adapter for adapter, _ in fits)
        direct = allocating(kernel, places, [*allocators, *scratch]) if is_direct else None
        plan = direct or _allocating(function, gather, allocators)
    if out is not None:
        plan = _copied(plan)
        if takes(template, outputs[0], out):
            function = _with_scratch(viewing([_view(outputs[0], out)]), *scratch)
            plan = _into(function, gather, arguments, out, plan)
    if choice.stand_in and template.derivation(call.workload):
        plan = _while_watched(plan, kernel_plan(op, call, choice.stand_in, arguments, out))
    return (
        _on_device(plan, device)
        if device.type == "cuda" and torch.cuda.device_count() > 1
        else plan
    )


def _while_watched(plan: Plan, stand_in: Plan) -> Plan:
    """A kernel that reads a copy of a weight serves only while no write to it can go unseen."""

    def run(arguments: Arguments, out: Tensor | None) -> Any:
        is_watched = all(w.is_watched for w in arguments if isinstance(w, PackedWeight))
        return (plan if is_watched else stand_in)(arguments, out)

    return run


def _gatherer(places: Sequence[int], adapters: Sequence[Adapter | None]) -> Gather:
    if any(adapters):
        sources = list(zip(places, adapters, strict=True))
        return lambda given: [given[at] if fit is None else fit(given[at]) for at, fit in sources]
    return picker(places)


def picker(places: Sequence[int]) -> Gather:
    """Unlike a plain `itemgetter`, it gives a sequence for one place too."""
    if len(places) == 1:
        return itemgetter(slice(places[0], places[0] + 1))
    return itemgetter(*places)


def _viewing(function: KernelFunction, views: Sequence[View | None]) -> KernelFunction:
    """A kernel that takes its tensors in the caller's shapes."""
    viewers = [(at, torch_internals.viewer(*view)) for at, view in enumerate(views) if view]
    if not viewers:
        return function

    def through_torch(*tensors: Tensor) -> object:
        flat = list(tensors)
        for at, view in viewers:
            flat[at] = view(flat[at])
        return function(*flat)

    return reshaping(function, views) or through_torch


def _allocating(
    function: KernelFunction, gather: Gather, allocators: Sequence[Callable[[], Tensor]]
) -> Plan:
    allocate = allocators[0]

    def run_one(arguments: Arguments, out: Tensor | None) -> Tensor:
        result = allocate()
        function(*gather(arguments), result)
        return result

    def run_many(arguments: Arguments, out: Tensor | None) -> tuple[Tensor, ...]:
        results = tuple(map(operator.call, allocators))
        function(*gather(arguments), *results)
        return results

    return run_one if len(allocators) == 1 else run_many


def _in_place(
    function: KernelFunction,
    gather: Gather,
    allocators: Sequence[Callable[[], Tensor]],
    written: Gather,
    check: Callable[[Arguments], None] | None,
) -> Plan:
    """For a kernel that has one new result or none, and then some arguments as its others."""

    def run(arguments: Arguments, out: Tensor | None) -> Any:
        if check:
            check(arguments)
        results, changed = tuple(map(operator.call, allocators)), written(arguments)
        _mark_written([tensor for tensor in changed if not tensor.is_inference()])
        function(*gather(arguments), *results, *changed)
        return results[0] if results else ()

    return run


def _copied(plan: Plan) -> Plan:
    def run(arguments: Arguments, out: Any) -> Any:
        return out.copy_(plan(arguments, None))

    return run


def _into(
    function: KernelFunction, gather: Gather, arguments: Arguments, out: Tensor, copied: Plan
) -> Plan:
    extents = [(at, -_extent(t)) for at, t in enumerate(arguments) if isinstance(t, Tensor)]
    out_extent = _extent(out)

    def run(arguments: Arguments, out: Any) -> Any:
        start = out.data_ptr()
        for at, before in extents:
            if before < arguments[at].data_ptr() - start < out_extent:
                return copied(arguments, out)  # the kernel would overwrite what it has yet to read
        if not out.is_inference():
            _mark_written((out,))  # so that autograd notices, if it has saved `out`
        elif not _inference_mode():
            return copied(arguments, out)  # which torch refuses
        function(*gather(arguments), out)
        return out

    return run


def _fit(
    template: Template[Any], workload: Workload, operand: Operand, tensor: Tensor | PackedWeight
) -> tuple[Adapter | None, View | None]:
    """What makes an argument into memory that the kernel takes, and how it must see that."""
    if not operand.shape:
        return None, None
    if isinstance(tensor, PackedWeight):
        derivation = template.derivation(workload)
        return methodcaller("derived", derivation) if derivation else attrgetter("data"), None
    if takes(template, operand, tensor):
        return None, _view(operand, tensor)
    allocate, shape = _allocator(operand, tensor.shape, tensor.device.type), operand.shape
    if operand.dtype == "fp4":  # torch cannot copy it
        raw = torch.uint8
        return lambda t: allocate().view(raw).copy_(t.view(raw)).view(t.dtype).view(shape), None
    if (tensor.dtype, operand.dtype) == (torch.int64, "int32"):  # a plain copy would wrap
        return lambda t: allocate().copy_(t.clamp(-(2**31), 2**31 - 1)).view(shape), None
    return lambda t: allocate().copy_(t).view(shape), None


def _view(operand: Operand, tensor: Tensor) -> View | None:
    shape = operand.shape
    return None if tensor.shape == shape else (shape, tensor.view(shape).stride())


def _extent(tensor: Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _allocator(operand: Operand, shape: Sequence[int], target: str) -> Callable[[], Tensor]:
    """A maker of uninitialised tensors on the current device, from torch's allocator."""
    dtype = DTYPES[operand.dtype].torch
    return torch_internals.allocator(shape, operand.strides(shape), dtype, target)


def _scratch(size: int, device: torch.device) -> Callable[[], Tensor]:
    """Memory is allocated at every call, so that streams and graphs never share it."""
    if size:
        return _allocator(Operand("scratch", (size,), "int8"), (size,), device.type)
    return repeat(torch.empty(0, dtype=torch.int8, device=device)).__next__


def _with_scratch(
    function: KernelFunction, allocate: Callable[[], Tensor] | None = None
) -> KernelFunction:
    return (lambda *tensors: function(*tensors, allocate())) if allocate else function


def _on_device(plan: Plan, device: torch.device) -> Plan:
    """Allocation needs the tensors' GPU to be current."""
    index, current = device.index, torch.cuda.current_device

    def guarded(arguments: Arguments, out: Tensor | None) -> Any:
        if current() == index:
            return plan(arguments, out)
        with torch.cuda.device(index):
            return plan(arguments, out)

    return guarded
