"""Stored winners, for races in this process against code that is no template."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch

from tools.benchmark import late
from tools.benchmark.results import RACE_S, Result
from tuner.candidates import Candidate
from tuner.measure import timing
from tuner.measure.operands import Operands
from tuner.measure.results import Timing
from tuner.ops import Workload, get_operator
from tuner.search.session import Session
from tuner.search.sweep import search_in
from tuner.speedups import call_us


def tune(
    race: Callable[[Session, Workload], Result],
    target: str | None,
    session: Session,
    workloads: Sequence[Workload],
) -> dict[Workload, Callable[[], Result]]:
    """Tune workloads, and return for each a function that races it. `target` is what that needs."""
    if target not in (None, session.device.target):
        raise ValueError(f"this suite is for --target {target}")
    search_in(session, workloads)
    for workload in workloads:
        with suppress(RuntimeError):  # its race reports that it has no winner
            late.start_building(session, winner(session, workload), workload)
    return {workload: partial(race, session, workload) for workload in workloads}


def winner(session: Session, workload: Workload, generated: bool = True) -> Candidate:
    for stored in session.database.winners(**session.device.to_json(), **workload.to_json()):
        for own in filter(None, (Candidate.of(standing.trial) for standing in stored.standings)):
            is_wanted = own.generated == generated and session.settings.takes(own.template)
            if is_wanted and own.accepts(workload, session.device):
                return own
    raise RuntimeError(f"{workload} has no winner")


def load(session: Session, workload: Workload, candidate: Candidate) -> Callable[..., object]:
    device = session.device
    kernel = candidate.load(workload, device, session.build(candidate, workload).library)
    size = candidate.scratch_bytes(workload, device)
    scratch = [] if size is None else [torch.empty(size, dtype=torch.int8, device=device.target)]
    return lambda *tensors: kernel(*tensors, *scratch)


def load_ours(
    session: Session, workload: Workload, knobs: Mapping[str, str]
) -> Callable[..., object]:
    """Load the best generated kernel, with these knobs changed."""
    best = winner(session, workload)
    return load(session, workload, Candidate(best.template, best.config.changed(knobs)))


def checked(
    session: Session, data: Operands, *changes: Mapping[str, str]
) -> list[Callable[..., object]]:
    """Load the best generated kernel with each change of knobs, and check its result."""
    kernels = [load_ours(session, data.workload, knobs) for knobs in changes]
    for kernel in kernels:
        data.poison_outputs()
        kernel(*data.arguments)
        data.check(get_operator(data.workload.op).tolerance(data.workload))
    return kernels


def launches(kernels: Sequence[Callable[..., object]]) -> list[timing.Launch]:
    return [partial(lambda kernel, own: kernel(*own), kernel) for kernel in kernels]


def race(
    session: Session,
    data: Operands,
    ours: Sequence[timing.Launch],
    peers: Mapping[str, timing.Launch],
) -> Result:
    """Race our kernel, as tuned and without an early start, against the fastest of the peers."""
    timers = [timing.make_timer(launch, data) for launch in (*ours, *peers.values())]
    samples = timing.time_together(timers, RACE_S)
    times = [Timing.of(own).latency_us for own in samples]
    return result(session, data.workload, times[:2], dict(zip(peers, times[2:], strict=True)))


def result(
    session: Session, workload: Workload, ours: Sequence[float], peers: Mapping[str, float]
) -> Result:
    """Make a result from a race's microseconds. Ours pay for their call, as in any listing."""
    vendor, best = min(peers, key=peers.__getitem__), winner(session, workload)
    called = (us + call_us(session.device.target) for us in ours)
    generated_us, late_us, vendor_us = (round(us, 3) for us in (*called, peers[vendor]))
    row = {
        "generated_us": generated_us, "late_us": late_us, "vendor_us": vendor_us, "vendor": vendor,
        "device": str(session.device), "template": best.template.name,
        "config": best.config.to_json(),
        "scratch_bytes": best.scratch_bytes(workload, session.device) or 0,
    }  # fmt: skip
    return Result.of(workload, row)
