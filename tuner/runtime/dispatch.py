"""From a call's tensors to its plan, which is made once for each signature."""

import operator
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.ops import Operator, Workload
from tuner.ops.core.operator import Call
from tuner.ops.core.torch_internals import (
    dispatch_modes,
    is_intercepted,
    is_jit_tracing,
    variable,
)
from tuner.ops.weights.packed import PackedWeight
from tuner.runtime.arguments import Arguments, Options, check_out, check_tensors, is_overridden
from tuner.runtime.borrowing.rules import borrowing_is_on
from tuner.runtime.borrowing.serving import borrow
from tuner.runtime.catalog import Catalog, capturing, open_catalog
from tuner.runtime.misses import miss_policy, miss_reporter
from tuner.runtime.plans import Plan, kernel_plan, laid_out, place_of, plain_plan, takes
from tuner.runtime.shortcuts import Shortcuts
from tuner.runtime.traced import traced
from tuner.schedules.device import Device, cpu_device, cuda_device
from tuner.schedules.template import Template
from tuner.search_db import database_path

_MAX_PLANS = 1 << 15
_RECHECK_S = 0.5  # how often a miss looks for a new record

# Set inside `tuner.autotune`, to what tunes a workload on a device with an index.
TUNE: ContextVar[Callable[[Catalog, Workload, Device, int], None] | None] = ContextVar(
    "tuner.autotune", default=None
)

_tuning, _grad_enabled, _threads = TUNE.get, torch.is_grad_enabled, torch.get_num_threads
_compiling = torch.compiler.is_dynamo_compiling
# All that a plan depends on, besides the call itself.
_SETTINGS: tuple[Callable[[], object], ...] = (
    partial(variable, b"TUNER_DB"), partial(variable, b"TUNER_BACKENDS"), _tuning, _grad_enabled,
    _threads,
)  # fmt: skip


def device_of(device: torch.device) -> Device:
    return cuda_device(device.index) if device.type == "cuda" else cpu_device(_threads())


def _signature(settings: object, operands: Arguments) -> tuple[object, ...]:
    parts = [settings]
    for t in operands:
        if t is None or t.__class__ is float:
            parts.append(t.__class__)
        elif isinstance(t, PackedWeight):
            parts += (t.format, t.data.device)
        else:
            parts += (
                t.__class__, t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15,
                t.requires_grad, t.is_neg(),
            )  # fmt: skip
    return tuple(parts)


def _described(op: Operator, arguments: Arguments, out: Tensor | None, options: Options) -> Call:
    check_tensors(op, arguments, out)
    call = op.describe(arguments, dict(options))
    if out is not None:
        check_out(op, call, out)
        if _needs_gradient((*arguments, out)):
            raise ValueError("out cannot be used where a gradient is needed; use torch.no_grad()")
    return call


def _needs_gradient(operands: Arguments) -> bool:
    return _grad_enabled() and any(getattr(t, "requires_grad", False) for t in operands)


def _on_torch(op: Operator, arguments: Arguments, out: Tensor | None, options: Options) -> Any:
    """A call that torch must see whole. It is no miss, and no plan is kept for it."""
    call = _described(op, arguments, out, options)
    return plain_plan(op, call, arguments)(arguments, out)


class Dispatcher:
    """Keeps a plan for each signature: all about a call that could change how it runs."""

    def __init__(self, for_custom_ops: bool = False) -> None:
        self._for_custom_ops = for_custom_ops
        self._plans: dict[object, Plan] = {}
        self._lock = threading.RLock()
        blockers = dispatch_modes, is_jit_tracing, is_intercepted
        self._shortcuts = Shortcuts(
            () if for_custom_ops else blockers, _SETTINGS, self._by_signature
        )

    def call(
        self, op: Operator, arguments: Arguments, out: Tensor | None, options: Options = ()
    ) -> Any:
        if _compiling() and not self._for_custom_ops:
            return traced(op, arguments, out, options)
        return self._shortcuts.take(op, arguments, out, options)

    def _by_signature(
        self, op: Operator, arguments: Arguments, out: Tensor | None, options: Options
    ) -> Any:
        # Tensors may be fake under a mode, or a tracer may be watching.
        if (dispatch_modes() or is_jit_tracing()) and not self._for_custom_ops:
            return traced(op, arguments, out, options)
        if is_intercepted() and not self._for_custom_ops:
            return _on_torch(op, arguments, out, options)
        operands = arguments if out is None else (*arguments, out)
        try:
            settings = op, options, out is None, *map(operator.call, _SETTINGS)
            signature = _signature(settings, operands)
            plan = self._plans.get(signature)
        except (AttributeError, RuntimeError, TypeError):
            check_tensors(op, arguments, out)
            if any(map(is_overridden, operands)):  # it may have no memory to give the address of
                return _on_torch(op, arguments, out, options)
            # An option may be a list, or the like.
            op.parse_options({name: value for name, value in options if value is not None})
            raise
        if plan is None:
            with self._lock:
                plan = self._plan(signature, op, arguments, out, options)
        return plan(arguments, out)

    def forget(self) -> None:
        """Choose again at the next call of each signature."""
        self._plans.clear()
        self._shortcuts.clear()

    def _plan(
        self, signature: Any, op: Operator, arguments: Arguments, out: Any, options: Options
    ) -> Plan:
        call = _described(op, arguments, out, options)
        miss_policy()  # a mistyped value must not wait for the first miss to show
        borrowing_is_on()
        place, operands = place_of(arguments), arguments if out is None else (*arguments, out)
        is_plain = (
            _needs_gradient(arguments)
            or any(map(is_overridden, operands))
            or 0 in call.workload.shape.values()
        )
        if is_plain:
            plan = plain_plan(op, call, arguments)
        else:
            plan = self._tuned_plan(signature, op, call, arguments, out, options)
        if self._for_custom_ops:
            plan = laid_out(op, call, plan)
        if not is_plain and capturing(device_of(place)):  # it may be a fallback, left unbuilt
            return plan
        if len(self._plans) >= _MAX_PLANS:
            self.forget()
        self._plans[signature] = plan
        self._shortcuts.add(plan, op, arguments, out, options)
        return plan

    def _tuned_plan(
        self,
        signature: object,
        op: Operator,
        call: Call,
        arguments: Arguments,
        out: Tensor | None,
        options: Options,
    ) -> Plan:
        workload, place = call.workload, place_of(arguments)
        device, catalog = device_of(place), open_catalog(database_path())
        if (tune := _tuning()) and not capturing(device):
            tune(catalog, workload, device, place.index or 0)

        def spares_weights(arguments: Arguments, template: Template[Any]) -> bool:
            """Copying a weight at every call costs more than any kernel gains."""
            weights = (operand for operand in op.inputs(workload) if operand.weight)
            return all(takes(template, w, arguments[op.arguments.index(w.name)]) for w in weights)

        stamp = catalog.stamp()
        if choice := catalog.choose(workload, device, partial(spares_weights, arguments)):
            return kernel_plan(op, call, choice, arguments, out)
        cause = catalog.why_missed(workload, device)
        untuned: tuple[Plan, Callable[[], None]] | None = None
        recheck_at = time.monotonic() + _RECHECK_S

        def settled(arguments: Arguments, out: Tensor | None) -> tuple[Plan, Callable[[], None]]:
            """This waits for the first call, which holds no lock, since borrowing takes seconds."""
            suits = partial(spares_weights, arguments)
            loan = borrow(catalog, workload, device, place.index or 0, suits)
            report = miss_reporter(workload, device, catalog.path, cause, borrows=bool(loan))
            if loan:
                return kernel_plan(op, call, loan, arguments, out), report
            return plain_plan(op, call, arguments), report

        def miss(arguments: Arguments, out: Tensor | None) -> Any:
            nonlocal recheck_at, untuned
            if time.monotonic() > recheck_at:
                recheck_at = time.monotonic() + _RECHECK_S
                if catalog.stamp() != stamp:
                    with self._lock:
                        plan = self._plan(signature, op, arguments, out, options)
                    return plan(arguments, out)
            plan, report = untuned = untuned or settled(arguments, out)
            report()
            return plan(arguments, out)

        return miss


DISPATCHER, FOR_CUSTOM_OPS = Dispatcher(), Dispatcher(for_custom_ops=True)
