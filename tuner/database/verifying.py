"""Check and time stored winners again, and renew those that are stale."""

from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loguru import logger

from tuner.candidates import Candidate
from tuner.freshness import is_foreign, is_known_stale, is_stale
from tuner.measure.measurer import TrialError
from tuner.measure.results import Built, Timing
from tuner.ops import Workload
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.reports.tables.listings import (
    WORKLOAD_COLUMNS,
    WORKLOAD_FIELDS,
    describe_kernel,
    kernel_fields,
    key_fields,
)
from tuner.schedules import TEMPLATES, plain_template
from tuner.schedules.device import Device
from tuner.schedules.identity import source_hash
from tuner.schedules.knobs import Config
from tuner.schedules.toolchain.errors import MachineError, ToolchainError
from tuner.search.confirmation import confirm, record_race, verified_at_test_shapes
from tuner.search.history import History
from tuner.search.session import Session
from tuner.search_db import DatabaseError, KernelStore, Standing, Status, Winner
from tuner.workers.compiler import check_toolchain

VERIFIED = Listing(
    (*WORKLOAD_FIELDS, "device", "status", "template", "config", "stored_us", "latency_us",
     "detail"),
    (*WORKLOAD_COLUMNS, Column("stored us", "stored_us", "{:.1f}"),
     Column("now us", "latency_us", "{:.1f}"), Column("status", "status"),
     Column("kernel", lambda row: ": ".join(filter(None, (describe_kernel(row), row["detail"]))))),
)  # fmt: skip
BAD = ("wrong", "regressed", "failed")

_RACE_S, _RACES = 0.25, 3  # a regression must show in each
# Between one run and the next, times drift this much with power and with other work.
_DRIFT = {"cuda": 0.1, "cpu": 0.25}
_DISTURBED = 2  # times slower than now: such a stored time was no measure of its kernel
_MOST_EXCUSED = 2  # of a slowdown that the vendor's kernel shares, and so is the machine's


@dataclass
class _Check:
    stored: dict[Candidate, Standing] = field(default_factory=dict)  # in the race's order
    passed: dict[Candidate, Built] = field(default_factory=dict)
    wrong: dict[Candidate, TrialError] = field(default_factory=dict)


def verify_winner(session: Session, path: Path, workload: Workload) -> Row:
    """Check a winner. Its status is `ok`, `renewed` or in `BAD`; an `ok` one writes nothing."""
    with suppress(DatabaseError):  # it may be read-only
        session.database.settle(session.device.to_json(), workload.to_json())
    session.catch_up(workload)
    history = History(session.database, workload, session.device)
    if (winner := history.winner) is None:
        raise RuntimeError("all its finalists have failed; search again")
    check, first = _checked(session, KernelStore(path), winner, workload), winner.standings[0]
    row = key_fields(winner.device, winner.workload) | kernel_fields(first.trial)
    row |= {"status": "ok", "stored_us": round(first.latency_us, 3)}
    row |= {"latency_us": None, "detail": None}
    timings = _raced(session, workload, check) if check.passed else {}
    if (leader := Candidate.of(first.trial)) in timings:
        row["latency_us"] = round(timings[leader].latency_us, 3)
    was_disturbed = any(
        candidate in timings and standing.latency_us > _DISTURBED * timings[candidate].latency_us
        for candidate, standing in check.stored.items()
    )
    if check.wrong:
        candidate, error = next(iter(check.wrong.items()))
        row |= {"status": "wrong", "detail": f"{candidate.template.name} {error}"}
    elif leader not in check.stored:
        remedy = "name it in TUNER_PLUGINS" if is_foreign(first.trial) else "search again"
        return row | {"status": "failed", "detail": f"it fits no template here; {remedy}"}
    elif slower := _regressed(check, timings, session.device.target):
        then, now = check.stored[slower].latency_us, timings[slower].latency_us
        detail = f"{slower.template.name} took {then:.1f} us, and takes {now:.1f}"
        row |= {"status": "regressed", "detail": detail}
    elif was_disturbed:
        row["detail"] = "a finalist's stored time was over twice today's"
    stale = (s.trial for s in winner.standings if is_known_stale(s.trial))
    is_stale_here = any(Candidate.of(t) is None or Candidate.of(t) in timings for t in stale)
    if check.wrong or was_disturbed or is_stale_here:
        try:
            _renew(session, workload, history, check, timings)
            if was_disturbed:
                _retime(session, workload, history.fresh.keys() - timings.keys())
            row["status"] = "renewed" if row["status"] == "ok" else row["status"]
        except DatabaseError as error:
            logger.warning("{}: the result is not stored: {}", workload, error)
    return row


def _checked(session: Session, store: KernelStore, winner: Winner, workload: Workload) -> _Check:
    """Verify every finalist, since any may serve, at all the sizes that a search checks."""
    check, device = _Check(), session.device
    for standing in winner.standings:
        if (candidate := Candidate.of(standing.trial)) and candidate.accepts(workload, device):
            check.stored.setdefault(candidate, standing)
    libraries = {
        candidate: _served(store, standing, candidate.kernel_name(workload, device))
        for candidate, standing in check.stored.items()
    }
    for candidate in [c for c in libraries if c.generated and not libraries[c]]:
        if _can_build(store, device) or candidate is next(iter(libraries)):
            session.pool.build(candidate, workload, device)  # side by side
        else:  # so it cannot serve here either
            del libraries[candidate]
    libraries.setdefault(Candidate(plain_template(workload.op), Config()))

    def note(candidate: Candidate, error: TrialError) -> None:
        if error.status == Status.COMPILE_ERROR:  # which shows nothing wrong with what was stored
            raise MachineError(f"cannot compile {candidate.template.name} {error}")
        if candidate in check.stored:
            check.wrong[candidate] = error

    check.passed = verified_at_test_shapes(session, workload, libraries, note)
    return check


def _served(store: KernelStore, standing: Standing, todays: str | None) -> Path | None:
    """Find the kernel to check: the verified one, or today's build if the source has changed."""
    trial = standing.trial
    is_todays = trial.provenance.source == source_hash(TEMPLATES[trial.template])
    verified = store.find(trial.kernel) if is_todays and not is_stale(trial) else None
    return verified or store.find(todays)


def _can_build(store: KernelStore, device: Device) -> bool:
    try:
        check_toolchain(device)
        store.check_writable()
    except (ToolchainError, OSError):
        return False
    return True


def _raced(session: Session, workload: Workload, check: _Check) -> dict[Candidate, Timing]:
    for _ in range(_RACES):
        measured = session.measurer.race(list(check.passed.values()), workload, _RACE_S)
        timings = dict(zip(check.passed, measured, strict=True))
        if not _regressed(check, timings, session.device.target):
            break
    return timings


def _regressed(check: _Check, timings: Mapping[Candidate, Timing], target: str) -> Candidate | None:
    """Return the winner or our best kernel if it is slower than noise and drift explain."""
    slowdowns = {
        candidate: timings[candidate].latency_us / standing.latency_us
        for candidate, standing in check.stored.items()
        if candidate in timings
    }
    ours = [candidate for candidate in slowdowns if candidate.generated]
    for candidate in dict.fromkeys([*slowdowns][:1] + ours[:1]):
        others = (s for c, s in slowdowns.items() if not c.generated and c != candidate)
        excused = min(max(next(others, 1), 1), _MOST_EXCUSED)
        noise = check.stored[candidate].noise + timings[candidate].noise
        if slowdowns[candidate] > excused * (1 + _DRIFT[target] + noise):
            return candidate
    return None


def _renew(
    session: Session,
    workload: Workload,
    history: History,
    check: _Check,
    timings: Mapping[Candidate, Timing],
) -> None:
    """Store a new race of fresh trials, without the kernels that were wrong."""
    trials = {c: session.record(c, workload, error) for c, error in check.wrong.items()}
    trials |= {c: session.record(c, workload, timing.latency_us) for c, timing in timings.items()}
    if timings:
        record_race(session, workload, history, timings, trials)


def _retime(session: Session, workload: Workload, others: Set[Candidate]) -> None:
    """The trials that chose the finalists were as disturbed as their race, so choose them anew."""
    for candidate, trial in History(session.database, workload, session.device).fresh.items():
        if candidate in others and trial.latency_us:
            with suppress(TrialError):  # it stays as it was
                built = session.build(candidate, workload)
                session.verify(built, workload)
                timing = session.measurer.time(built, workload, None)
                session.record(candidate, workload, timing.latency_us)
    confirm(session, workload)
