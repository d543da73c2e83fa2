"""When a workload's search stops. Every such rule is here, in the order in which it applies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the command line reads GENERATED_TRIALS, and must not wait for XGBoost
    from tuner.candidates import Candidate
    from tuner.ops import Workload
    from tuner.search.history import History
    from tuner.search.model.transfer import TransferData
    from tuner.search.proposer import Proposer
    from tuner.search.settings import Settings

GENERATED_TRIALS = 32  # for each workload, unless the user gives a number
_LEAST_TRIALS, _PATIENCE, _LEAST_GAIN = 5, 3, 0.01


@dataclass(frozen=True)
class Race:
    """How the race of the finalists, which ends a search, is run and stored."""

    is_short: bool = False  # it then has fewer finalists, and less time
    is_final: bool = False  # a later default search has nothing to add; stored as `settled`

    @property
    def seconds(self) -> float:
        return 0.04 if self.is_short else 0.25


class Budget:
    """Counts one workload's trials, and decides how many more it gets."""

    def __init__(
        self, settings: Settings, workload: Workload, transfer: Callable[[], TransferData]
    ) -> None:
        """`transfer` reads the database, so it is called only when a rule needs it."""
        self._trials, self._workload, self._transfer = settings.trials, workload, transfer
        self._may_stop_early = settings.stop_early and settings.trials is None
        self._is_default = self._may_stop_early and not (settings.backends or settings.templates)
        self.planned = self.done = self._generated_left = 0
        self._vendors: list[Candidate] = []
        self._vendors_turn = True

    def is_already_final(self, history: History) -> bool:
        """Return whether an earlier default search has left this one nothing to do."""
        winner = history.winner
        return bool(self._is_default and winner and winner.settled and history.is_current)

    @cached_property
    def stops_early(self) -> bool:
        """A search that was given no number of trials is cut short if it has tuned neighbours."""
        return self._may_stop_early and self.has_neighbours()

    def has_neighbours(self, coming: Iterable[Workload] = ()) -> bool:
        """Return whether this device has tuned enough similar workloads to trust the cost model."""
        return self._transfer().is_familiar(self._workload, coming)

    def should_wait(self, coming: Iterable[Workload]) -> bool:
        """Return whether it would stop early only once these other workloads are tuned."""
        return self._may_stop_early and not self.stops_early and self.has_neighbours(coming)

    def plan(self, candidates: Sequence[Candidate], tried: Collection[Candidate]) -> None:
        """Decide how many trials to run. Those that earlier runs have `tried` count too."""
        untried = [candidate for candidate in candidates if candidate not in tried]
        self._vendors = [candidate for candidate in untried if not candidate.generated]
        self._generated_left = len(untried) - len(self._vendors)
        if self._trials is not None:
            # Ours and the vendors' each get a trial, even if the other kind has spent the budget.
            absent = {c.generated for c in untried} - {c.generated for c in tried}
            self.planned = min(max(self._trials - len(tried), len(absent)), len(untried))
            return
        left = max(GENERATED_TRIALS - sum(c.generated for c in tried), 0)
        self._generated_left = min(left, self._generated_left)
        if self._vendors and self.stops_early:
            offered = [candidate for candidate in candidates if not candidate.generated]
            known, unknown = self._transfer().worthwhile(self._workload, offered)
            self._vendors = [c for c in (*known, *unknown) if c not in tried]
        self.planned = self._generated_left + len(self._vendors)

    def compile_ahead(self, jobs: int) -> int:
        """Return how many kernels to queue: few, since each trial improves the next choice."""
        depth = min(jobs + 1, max((self._trials or GENERATED_TRIALS) // 2, 2))
        return min(depth, 3) if self.stops_early else depth

    def take_vendor(self) -> Candidate | None:
        """Allot the next trial to a vendor's config, or to ours (None). The two take turns."""
        is_vendors = bool(self._vendors) and (self._vendors_turn or not self._generated_left)
        self._vendors_turn = not is_vendors
        self._generated_left -= not is_vendors
        return self._vendors.pop(0) if is_vendors else None

    def stop_if_converged(self, proposer: Proposer) -> None:
        """Cancel the generated trials that are not queued yet, if they would gain nothing."""
        if self._generated_left and self.has_converged(proposer):
            self.planned -= self._generated_left
            self._generated_left = 0

    def has_converged(self, proposer: Proposer) -> bool:
        """Return whether the last trials gained nothing, and a trusted model expects no more."""
        times = proposer.latencies
        return (
            self._may_stop_early
            and proposer.trusts_model
            and len(times) >= _LEAST_TRIALS
            and min(times[-_PATIENCE:]) > min(times[:-_PATIENCE]) * (1 - _LEAST_GAIN)
            and proposer.ranker.gain() < _LEAST_GAIN
        )

    @property
    def is_spent(self) -> bool:
        return self.done >= self.planned

    def race(self) -> Race:
        """The race is final if a default search, of every backend, has run its whole plan."""
        return Race(is_short=self.stops_early, is_final=self._is_default and self.is_spent)
