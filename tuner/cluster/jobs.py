"""Which workloads are still to be given out. Each kind of device tunes all of them."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuner.ops import Workload
from tuner.schedules.device import Device
from tuner.search.outcomes import Outcome, Result

_LARGEST_JOB = 8  # neighbours, which learn from each other and overlap their compiling
_MOST_LOSSES = 3


@dataclass
class _Kind:
    waiting: deque[Workload]
    outcomes: dict[Workload, Outcome] = field(default_factory=dict)
    losses: Counter[Workload] = field(default_factory=Counter)


class Jobs:
    """Hands out workloads to the hosts. Any number of threads may share it."""

    def __init__(self, workloads: Sequence[Workload], hosts: int, end: float) -> None:
        self._workloads, self._hosts, self._end = workloads, hosts, end
        self._kinds: dict[Device, _Kind] = {}
        self._changed = threading.Condition()
        self.stopped = False

    def take(self, device: Device) -> tuple[list[Workload], float | None]:
        """Return a job and its seconds, waiting while one may come back. Empty means done."""
        with self._changed:
            kind = self._kinds.setdefault(device, _Kind(deque(self._workloads)))
            self._changed.wait_for(
                lambda: self.stopped or kind.waiting or len(kind.outcomes) == len(self._workloads)
            )
            if self.stopped or not kind.waiting:
                return [], None
            left, peers = len(kind.waiting), max(self._hosts // len(self._kinds), 1)
            # Jobs shrink towards the end, so that the hosts finish together.
            size = 1 if kind.losses[kind.waiting[0]] else min(-(-left // (2 * peers)), _LARGEST_JOB)
            seconds = (self._end - time.monotonic()) * min(size * peers / left, 1)
            job = [kind.waiting.popleft() for _ in range(size)]
            return job, None if seconds == math.inf else seconds

    def finish(self, device: Device, outcomes: Sequence[Outcome]) -> None:
        with self._changed:
            self._kinds[device].outcomes |= {outcome.workload: outcome for outcome in outcomes}
            self._changed.notify_all()

    def lose(self, device: Device, job: Sequence[Workload], reason: str) -> None:
        """Put a lost job's workloads back, unless they seem to be what kills the hosts."""
        with self._changed:
            kind = self._kinds[device]
            kind.losses.update(job)
            for workload in reversed(job):
                if kind.losses[workload] < _MOST_LOSSES:
                    kind.waiting.appendleft(workload)
                else:
                    kind.outcomes[workload] = Outcome(workload, Result.FAILED, reason)
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self.stopped = True
            self._changed.notify_all()

    @property
    def done(self) -> float:
        """Count the finished workloads, averaged over the kinds of device."""
        with self._changed:
            return sum(len(kind.outcomes) for kind in self._kinds.values()) / len(self._kinds)

    def outcomes(self) -> dict[Device, list[Outcome]]:
        """Return each device's outcomes, in the workloads' order."""
        return {
            device: [
                kind.outcomes.get(each) or Outcome(each, Result.FAILED, f"no {device} is left")
                for each in self._workloads
            ]
            for device, kind in self._kinds.items()
        }
