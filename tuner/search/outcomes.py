"""How a workload's search ends, and what is reported meanwhile."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from loguru import logger

from tuner.ops import Workload
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.speedups import Comparison, means

_MOST_LISTED = 10


class Result(StrEnum):
    TUNED = "tuned"
    UNCHANGED = "already tuned"
    OUT_OF_TIME = "not reached"
    SKIPPED = "skipped"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    workload: Workload
    result: Result
    detail: str = ""
    comparison: Comparison = Comparison()  # noqa: RUF009 (it is a tuple)

    @property
    def is_bad(self) -> bool:
        return self.result in (Result.SKIPPED, Result.FAILED)

    def log(self) -> None:
        logger.log("WARNING" if self.is_bad else "INFO", str(self))

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.workload), self.result, self.detail)))


@dataclass(frozen=True)
class Progress:
    """A sweep reports this state after each trial."""

    workload: Workload
    done: float  # workloads, counting a part of this one
    worked: float  # the same, less those that needed no trials
    comparison: Comparison  # of this workload's trials so far
    seconds_left: float | None  # in the time budget


def summary(outcomes: Sequence[Outcome], seconds: float) -> list[str]:
    """Describe what went wrong and why, each operator's speed-up, and the count of each result."""
    bad = [outcome for outcome in outcomes if outcome.is_bad]
    lines = list(map(str, bad[:_MOST_LISTED])) if len(outcomes) > 1 else []
    if len(bad) > _MOST_LISTED:
        lines.append(f"and {len(bad) - _MOST_LISTED} more that failed or were skipped")
    kinds = defaultdict(list)
    for outcome in outcomes:
        kind = "sparse " * (outcome.workload.sparsity != DENSE) + outcome.workload.op
        kinds[kind].append(outcome.comparison)
    lines += (f"{kind}: {mean}" for kind, own in kinds.items() for mean in means(own))
    counts = Counter(outcome.result for outcome in outcomes)
    return [
        *lines,
        f"{', '.join(f'{n} {result}' for result, n in counts.items())} in {seconds:.0f} s",
    ]
