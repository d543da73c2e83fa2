"""Plans: all that a call does once its kernel is chosen, settled ahead for one signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tuner.candidates import Candidate
from tuner.ops import Operand, Operator, Workload
from tuner.ops.dtypes import DTYPES
from tuner.ops.operator import Call
from tuner.schedules import plain_template
from tuner.schedules.device import Device
from tuner.schedules.template import KernelFunction, Template, TorchTemplate

Arguments = Sequence[Any]  # the public function's tensors, with None for those left out
Plan = Callable[[Arguments, Tensor | None], Any]
Adapter = Callable[[Tensor], Tensor]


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


def takes(template: Template[Any], operand: Operand, tensor: Tensor) -> bool:
    """Whether a kernel can use a tensor's own memory as this operand."""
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
    template, function = choice.template, choice.function
    device = arguments[0].device
    if isinstance(template, TorchTemplate) and out is None:
        return plain_plan(op, call, device)
    sources = []
    for operand in op.inputs(call.workload):
        at = op.arguments.index(operand.name)
        sources.append((at, _adapter(template, operand, arguments[at])))
    outputs = op.outputs(call.workload)
    results = [
        (shape, DTYPES[operand.dtype].torch, None if shape == operand.shape else operand.shape)
        for shape, operand in zip(call.result_shapes, outputs, strict=True)
    ]
    if choice.scratch_bytes is not None:
        function = _with_scratch(function, choice.scratch_bytes, device)
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        function = _on_device(function, device)

    def gather(arguments: Arguments) -> list[Tensor]:
        return [arguments[at] if adapt is None else adapt(arguments[at]) for at, adapt in sources]

    def run(arguments: Arguments, out: Tensor | None) -> Any:
        made = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, _ in results]
        flat = [t if r[2] is None else t.view(r[2]) for t, r in zip(made, results, strict=True)]
        function(*gather(arguments), *flat)
        if out is not None:
            return out.copy_(made[0])
        return made[0] if len(made) == 1 else tuple(made)

    (shape, dtype, flat_shape), count = results[0], len(sources)
    if out is not None:
        if not takes(template, outputs[0], out):
            return run
        extents, out_extent = [(at, _extent(arguments[at])) for at, _ in sources], _extent(out)

        def run_into(arguments: Arguments, out: Any) -> Any:
            start = out.data_ptr()
            for at, extent in extents:
                if -extent < arguments[at].data_ptr() - start < out_extent:
                    return run(arguments, out)  # the kernel would overwrite what it has yet to read
            function(*gather(arguments), out if flat_shape is None else out.view(flat_shape))
            return out

        return run_into
    if len(results) > 1 or dtype != arguments[0].dtype:
        return run
    as_given = sources == [(at, None) for at in range(count)]

    def run_one(arguments: Arguments, out: None) -> Tensor:
        """The usual case, where each microsecond shows beside torch's own call."""
        result: Tensor = arguments[0].new_empty(shape)
        inputs = arguments[:count] if as_given else gather(arguments)
        function(*inputs, result if flat_shape is None else result.view(*flat_shape))
        return result

    return run_one  # type: ignore[return-value]


def _adapter(template: Template[Any], operand: Operand, tensor: Tensor) -> Adapter | None:
    shape = operand.shape
    if not takes(template, operand, tensor):
        return lambda t: t.clone(memory_format=torch.contiguous_format).view(shape)
    return None if tensor.shape == shape else lambda t: t.view(*shape)


def _extent(tensor: Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _with_scratch(function: KernelFunction, size: int, device: torch.device) -> KernelFunction:
    """From torch's allocator at every call, so that streams and graphs never share it."""
    return lambda *tensors: function(*tensors, torch.empty(size, dtype=torch.uint8, device=device))


def _on_device(function: KernelFunction, device: torch.device) -> KernelFunction:
    """TVM makes its tensors' GPU current, and would leave it so."""

    def guarded(*tensors: Tensor) -> object:
        if torch.cuda.current_device() == device.index:
            return function(*tensors)
        with torch.cuda.device(device):
            return function(*tensors)

    return guarded
