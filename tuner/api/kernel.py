"""`tuner.load`: a kernel that is chosen once."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tuner.ops import Operator, Workload, get_operator
from tuner.ops.core.operator import Call
from tuner.ops.core.parsing import ShapeLike
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.runtime.arguments import Arguments, Options, as_number
from tuner.runtime.borrowing.serving import borrow
from tuner.runtime.catalog import open_catalog
from tuner.runtime.dispatch import TUNE, Dispatcher, device_of
from tuner.runtime.misses import miss_reporter
from tuner.runtime.plans import Choice, Plan, kernel_plan, place_of, plain_choice
from tuner.schedules.device import Device, find_device, parse_target
from tuner.search_db import database_path


class Kernel:
    """One workload's kernel. Call it with the tensors of the operator's public function.

    The sizes that change per request (M, for gemm) may differ from those it was loaded for.
    """

    def __init__(self, workload: Workload, device: Device, choice: Choice) -> None:
        self.workload = workload
        self.backend: str = choice.template.backend
        self.template: str = choice.template.name
        self.config: dict[str, Any] = choice.config
        self.latency_us: float | None = choice.latency_us  # as tuned; None for a miss
        self._op = get_operator(workload.op)
        self._options = tuple(self._op.call_options(workload).items())
        self._numbers = self._op.numbers(workload)
        self._dispatcher = _FixedDispatcher(workload, device, choice)

    def __call__(self, *tensors: Any, out: Tensor | None = None, **named: Any) -> Any:
        names = self._op.arguments
        if len(tensors) != len(names) or named:
            tensors += tuple(named.pop(name, None) for name in names[len(tensors) :])
            if named or len(tensors) > len(names):
                raise TypeError(f"a {self._op.name} kernel takes only {', '.join(names)} and out")
        if self._numbers:
            tensors = tuple(
                self._number(at, name, given) if name in self._numbers else given
                for at, (name, given) in enumerate(zip(names, tensors, strict=True))
            )
        return self._dispatcher.call(self._op, tensors, out, self._options)

    def _number(self, at: int, name: str, given: object) -> float:
        if given is None and at > self._op.lead:
            return self._numbers[name]
        return as_number(name, given, name in self._op.positive)

    def __repr__(self) -> str:
        return f"<Kernel {self.workload}: {self.template} {self.config}>"


class _FixedDispatcher(Dispatcher):
    def __init__(self, workload: Workload, device: Device, choice: Choice) -> None:
        super().__init__()
        self._workload, self._device, self._choice = workload, device, choice

    def _tuned_plan(
        self,
        signature: object,
        op: Operator,
        call: Call,
        arguments: Arguments,
        out: Tensor | None,
        options: Options,
    ) -> Plan:
        loaded, choice = self._workload, self._choice
        device = device_of(place_of(arguments))
        if device.arch != self._device.arch:
            raise ValueError(f"the tensors are on {device}; this kernel is for {self._device}")
        if call.workload != loaded:
            free = {name: call.workload.shape[name] for name in op.request_sizes}
            resized = choice.resized(call.workload, loaded, device)
            if resized is None or loaded.resized(free) not in (
                call.workload,
                *op.compatible_workloads(call.workload),
            ):
                raise ValueError(f"the tensors make {call.workload}; this kernel is for {loaded}")
            choice = resized
        return kernel_plan(op, call, choice, arguments, out)


def load(
    op: str,
    shape: ShapeLike,
    dtype: str | torch.dtype,
    *,
    sparsity: str = DENSE,
    device: str | torch.device | None = None,
    **options: object,
) -> Kernel:
    """Choose and load a workload's kernel now, so that no later call reads the database.

    `device` defaults to the current GPU, or else the CPU. A miss is reported here, once.
    """
    kind, _, number = ("" if device is None else str(device)).partition(":")
    hardware, index = find_device(parse_target(kind) if kind else None), 0
    workload = get_operator(op).workload(shape, dtype, options, sparsity, hardware.target)
    if hardware.target == "cuda":
        if number and not (number.isdecimal() and int(number) < torch.cuda.device_count()):
            raise ValueError(f"device is {device!r}; there are {torch.cuda.device_count()} GPUs")
        index = int(number) if number else torch.cuda.current_device()
        hardware = device_of(torch.device("cuda", index))
    catalog = open_catalog(database_path())
    if tune := TUNE.get():
        tune(catalog, workload, hardware, index)
    choice = catalog.choose(workload, hardware)
    if choice is None:
        cause = catalog.why_missed(workload, hardware)
        choice = borrow(catalog, workload, hardware, index)
        miss_reporter(workload, hardware, catalog.path, cause, borrows=bool(choice))()
        choice = choice or plain_choice(workload, hardware)
    if choice.template.plans_each_shape(workload, hardware):
        choice = replace(choice, stand_in=catalog.stand_in(workload, hardware))
    return Kernel(workload, hardware, choice)
