"""Search many workloads in turn, within one time budget."""

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path

from tuner.measure.memory import floor_us
from tuner.ops import Workload
from tuner.schedules import GENERATED, TEMPLATES, templates_of
from tuner.schedules.device import Device
from tuner.schedules.toolchain.errors import MachineError, ToolchainError
from tuner.search.baselines import time_baselines, untimed_baselines
from tuner.search.budget import Budget
from tuner.search.confirmation import confirm
from tuner.search.history import History
from tuner.search.outcomes import Outcome, Progress, Result
from tuner.search.session import Session, open_session
from tuner.search.settings import Settings
from tuner.search.space import SearchSpace
from tuner.search.trials import Trials
from tuner.search_db import Winner
from tuner.speedups import Comparison, sides
from tuner.workers.compiler import check_toolchain

_MOST_OPEN = 8
_MOST_OVERTAKEN = 256
_LOOKING_S = 2  # past the budget, for telling which workloads are tuned already
_FIRST_TRIALS = 8  # of every workload, before any gets more of a time budget


def search(
    workloads: Sequence[Workload],
    device: Device,
    path: Path,
    settings: Settings,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    started: float | None = None,
) -> list[Outcome]:
    """Tune each workload, resuming from what the database at `path` holds.

    The time budget counts from `started`, on `time.monotonic`'s clock, or else from now.
    """
    end = (started or time.monotonic()) + (settings.time_budget_s or math.inf)
    with open_session(path, device, settings, write=True) as session:
        return search_in(session, workloads, end, on_progress)


def search_in(
    session: Session,
    workloads: Sequence[Workload],
    end: float = math.inf,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> list[Outcome]:
    """Tune each workload as `search` does, in a session that is already open."""
    return _Sweep(session, workloads, end, on_progress).run()


class _Sweep:
    def __init__(
        self,
        session: Session,
        workloads: Sequence[Workload],
        end: float,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._session, self._workloads, self._end = session, workloads, end
        self._on_progress = on_progress
        self._open: dict[int, Trials] = {}  # by position: begun, and not yet confirmed
        self._outcomes: dict[int, Outcome] = {}
        self._confirm_s = 1.0  # what the last confirmation took is kept back for the next
        self._worked = 0
        self._savings: dict[int, float] = {}  # of those that the budget has cut short
        self._check_machine = cache(self._check)
        self._unopened: deque[int] = deque()  # of an overlapped run
        self._space = lru_cache(4 * _MOST_OPEN)(self._new_space)
        self._prepared: set[int] = set()  # ahead of their turns
        self._budgets: dict[int, Budget] = {}  # of unopened ones, as of the last that ended

    def run(self) -> list[Outcome]:
        if self._end < math.inf:
            self._run_within_budget()
        else:
            with self._session.measurer.meanwhile(self._prepare_ahead):
                self._run_overlapped()
        return [self._outcomes[position] for position in range(len(self._workloads))]

    def _run_overlapped(self) -> None:
        """While one workload's kernels compile, the others' trials go ahead.

        Each change of workload costs its operands, so one gets its turn when all it needs is built.
        """
        unopened, jobs = self._unopened, self._session.pool.jobs
        unopened.extend(_interleaved(self._workloads))
        while unopened or self._open:
            compiling = {position: trials.compiling for position, trials in self._open.items()}
            if ready := [position for position, count in compiling.items() if not count]:
                self._attempt(ready[0], self._advance)
            elif (position := self._next(has_room=sum(compiling.values()) < jobs)) is not None:
                unopened.remove(position)
                self._attempt(position, self._opened)
            else:
                self._attempt(min(compiling), self._advance)

    def _next(self, has_room: bool) -> int | None:
        """Pick the first workload that gains nothing by waiting for the open ones.

        While long searches fill the compilers, only one that will stop early may overtake them.
        """
        has_room &= len(self._open) < _MOST_OPEN
        stopping = sum(trials.budget.stops_early for trials in self._open.values())
        if not has_room and stopping >= min(len(self._open), _MOST_OPEN):
            return None
        settings, load = self._session.settings, cache(self._session.transfer.load)
        coming = [trials.workload for trials in self._open.values()]
        for position in itertools.islice(self._unopened, _MOST_OVERTAKEN):
            workload = self._workloads[position]
            if position not in self._budgets:
                self._budgets[position] = Budget(settings, workload, partial(load, workload.op))
            budget = self._budgets[position]
            if budget.stops_early or (has_room and not budget.should_wait(coming)):
                return position
        return None

    def _run_within_budget(self) -> None:
        """Give all a few trials, longest first, then share the time by what each may save."""
        count = len(self._workloads)
        order = list(range(count))
        if not self._session.settings.in_order:
            order.sort(key=lambda at: -floor_us(self._workloads[at]))
        most = _FIRST_TRIALS if count > 1 else math.inf
        for done, position in enumerate(order):
            self._attempt(position, partial(self._alone, share=1 / (count - done), most=most))
        savings = sorted(self._savings.items(), key=lambda pair: -pair[1]) * (count > 1)
        for done, (position, saving) in enumerate(savings):
            seconds, least = self._end - time.monotonic(), 3 * self._confirm_s
            if seconds < least:
                break
            share = max(saving / sum(other for _, other in savings[done:]), least / seconds)
            self._attempt(position, partial(self._alone, share=share))

    def _attempt(self, position: int, step: Callable[[int], Outcome | None]) -> None:
        workload = self._workloads[position]
        try:
            outcome = step(position)
        except ToolchainError:
            raise
        except MachineError as error:  # the next search takes it up again
            outcome = Outcome(workload, Result.SKIPPED, str(error))
        except RuntimeError as error:
            outcome = Outcome(workload, Result.FAILED, str(error))
        if outcome is not None:
            self._open.pop(position, None)
            self._budgets.clear()
            # A second turn that did nothing leaves the first one's outcome.
            if position not in self._outcomes or outcome.is_bad or outcome.result == Result.TUNED:
                outcome.log()
                self._outcomes[position] = outcome

    def _opened(self, position: int) -> Outcome | None:
        """Open a workload's search. Return its outcome, or None if there is work to do."""
        workload = self._workloads[position]
        if time.monotonic() >= self._end + _LOOKING_S:
            return Outcome(workload, Result.OUT_OF_TIME, "the time budget is spent")
        self._session.database.settle(self._session.device.to_json(), workload.to_json())
        self._session.catch_up(workload)
        trials = Trials(self._session, self._space(position))
        if not trials.candidates:
            target = self._session.device.target
            return Outcome(workload, Result.FAILED, f"no chosen template takes it on {target}")
        untimed = untimed_baselines(self._session, workload, trials.history)
        if not trials.budget.planned and not trials.history.unconfirmed and not untimed:
            return _verdict(trials, self._session.device, trials.history.winner, Result.UNCHANGED)
        if time.monotonic() >= self._end:
            return Outcome(workload, Result.OUT_OF_TIME, "the time budget is spent")
        self._check_machine()
        self._open[position] = trials
        self._report(trials)
        return None

    def _advance(self, position: int) -> Outcome | None:
        """Run trials until one would wait for a compiler. If one is waiting now, run it first."""
        trials = self._open[position]
        run = partial(trials.run, math.inf, math.inf, lambda: self._report(trials))
        if trials.compiling:
            run(patient=True, most=trials.budget.done + 1)
        run(patient=False)
        return self._finish(position) if trials.budget.is_spent else None

    def _alone(self, position: int, share: float, most: float = math.inf) -> Outcome:
        """Search one workload by itself, in a share of the time that is left."""
        now = time.monotonic()
        deadline = now + (self._end - now) * share - self._confirm_s
        return self._opened(position) or self._finish(position, deadline, most)

    def _finish(self, position: int, deadline: float = math.inf, most: float = math.inf) -> Outcome:
        session, trials = self._session, self._open[position]
        trials.run(deadline, self._end, lambda: self._report(trials), patient=True, most=most)
        may_time = time.monotonic() < self._end and (trials.best_us(True) or trials.best_us(False))
        timed = may_time and time_baselines(session, trials.workload, trials.history)
        if not trials.budget.done and not trials.history.unconfirmed and not timed:
            return Outcome(trials.workload, Result.OUT_OF_TIME, "the time budget is spent")
        now = time.monotonic()
        confirm(session, trials.workload, trials.budget.race())
        self._confirm_s = time.monotonic() - now
        self._worked += position not in self._outcomes
        if trials.saving_us:
            self._savings[position] = trials.saving_us
        winner = History(session.database, trials.workload, session.device).winner
        return _verdict(trials, session.device, winner, Result.TUNED)

    def _new_space(self, position: int) -> SearchSpace:
        workload, session = self._workloads[position], self._session
        templates = [t for t in templates_of(workload.op) if session.settings.takes(t)]
        return SearchSpace(templates, workload, session.device)

    def _prepare_ahead(self) -> bool:
        """Work out a few of a later workload's features. Its errors wait for its turn."""
        soon = itertools.islice(self._unopened, _MOST_OPEN)
        if (position := next((at for at in soon if at not in self._prepared), None)) is None:
            return False
        with suppress(Exception):
            if self._space(position).advance():
                return True
        self._prepared.add(position)
        return True

    def _report(self, trials: Trials) -> None:
        left = None if self._end == math.inf else max(self._end - time.monotonic(), 0)
        part = sum(t.budget.done / max(t.budget.planned, 1) for t in self._open.values())
        ours, device = trials.best_us(generated=True), self._session.device
        best = Comparison.of(trials.workload, device, ours, trials.vendor_times)
        done = min(len(self._outcomes) + part, len(self._workloads))
        self._on_progress(Progress(trials.workload, done, self._worked + part, best, left))

    def _check(self) -> None:
        session = self._session
        session.database.check_writable()
        if any(t.backend == GENERATED and session.settings.takes(t) for t in TEMPLATES.values()):
            check_toolchain(session.device)


def _interleaved(workloads: Sequence[Workload]) -> list[int]:
    """Spread each operator's workloads evenly: some wait for compilers, and others for the GPU."""
    positions = defaultdict(list)
    for position, workload in enumerate(workloads):
        positions[workload.op].append(position)
    shares = {at: done / len(own) for own in positions.values() for done, at in enumerate(own)}
    return sorted(shares, key=shares.__getitem__)


def _verdict(trials: Trials, device: Device, winner: Winner | None, success: Result) -> Outcome:
    """A workload has failed if it has no winner, or if every generated kernel tried has failed."""
    ours, theirs = sides(winner.standings if winner else [])
    if winner is None or (trials.tried_generated and ours is None):
        kind = "generated kernel" if winner else "trial"
        cause = ", on torch too, so the operator and its reference disagree" * trials.are_all_wrong
        reason = f"every {kind} failed{cause}; see `tuner db show`"
        return Outcome(trials.workload, Result.FAILED, reason)
    comparison = Comparison.of(trials.workload, device, ours, theirs)
    return Outcome(trials.workload, success, str(comparison), comparison)
