"""Which misses may borrow a config, and which loans serve."""

import os

from tuner.ops import Workload, get_operator
from tuner.ops.core.parsing import parse_bool
from tuner.runtime.borrowing.loans import Loan
from tuner.runtime.lookup import Lookup, allowed_backends
from tuner.runtime.misses import miss_policy
from tuner.schedules import GENERATED, plain_template, templates_of
from tuner.schedules.device import Device
from tuner.schedules.toolchain.checks import has_tvm

_MOST_FLOPS = {"cpu": 5e10, "cuda": 2e13}  # the reference is in float64, and the caller waits


def borrowing_is_on() -> bool:
    """TUNER_BORROW, which is true unless it is set."""
    text = os.environ.get("TUNER_BORROW", "").strip()
    try:
        return parse_bool("TUNER_BORROW", text or "true")
    except ValueError:
        raise ValueError(f"TUNER_BORROW is {text!r}; it must be true or false") from None


def may_borrow(lookup: Lookup, workload: Workload, device: Device) -> bool:
    """A bundle serves only what it holds, and `error` asks for nothing but tuned kernels."""
    templates = templates_of(workload.op, [GENERATED])
    return (
        borrowing_is_on()
        and miss_policy() != "error"
        and _is_allowed(GENERATED)
        and not lookup.is_bundle
        and has_tvm()
        and get_operator(workload.op).flops(workload) <= _MOST_FLOPS[device.target]
        and any(template.applies(workload, device) for template in templates)
        and lookup.knows_architecture(workload.op, device)
    )


def is_served(loan: Loan) -> bool:
    plain = plain_template(loan.checked.op)
    return loan.candidate is not None and (loan.beats_torch or not _is_allowed(plain.backend))


def _is_allowed(backend: str) -> bool:
    backends = allowed_backends()
    return backends is None or backend in backends
