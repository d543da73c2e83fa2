"""What the database holds. Devices, workloads and configs are plain JSON here."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple

Json = dict[str, Any]

REACH = 2  # a record serves sizes up to this many times its own, or this many times smaller


def new_id() -> str:
    """Make an id that is unique across databases, so that merging two is a union."""
    return uuid.uuid4().hex


def timestamp(moment: datetime | None = None) -> str:
    """Format a UTC time in a fixed width, so that text order is time order."""
    return (moment or datetime.now(UTC)).isoformat(timespec="microseconds")


class Status(StrEnum):
    """How a trial ended."""

    OK = "ok"
    COMPILE_ERROR = "compile_error"
    WRONG_RESULT = "wrong_result"
    RUN_ERROR = "run_error"
    CRASH = "crash"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Provenance:
    """What made and timed a trial's kernel."""

    source: str  # a hash of the code that shapes the template's kernels
    convention: int
    versions: dict[str, str]  # of the compiler, the vendor libraries and the timing method

    @property
    def code(self) -> str | None:
        """A hash of the generated kernel itself, which is stored among the versions."""
        return self.versions.get("code")


@dataclass(frozen=True)
class Trial:
    """One config measured on one workload and device."""

    backend: str
    template: str
    config: Any  # unchecked until the template's knobs have seen it
    status: str
    provenance: Provenance
    latency_us: float | None = None
    error: str | None = None
    scratch_bytes: int | None = None
    kernel: str | None = None  # its name in the kernel store, if it is generated
    uid: str = field(default_factory=new_id)
    created_at: str = field(default_factory=timestamp)


@dataclass(frozen=True)
class Standing:
    """A finalist's result in a confirmation."""

    trial: Trial
    latency_us: float
    noise: float  # the relative uncertainty of latency_us


@dataclass(frozen=True)
class Winner:
    """The best that is known of a workload on a device. The winner is the first standing."""

    device: Json
    workload: Json
    standings: list[Standing]
    created_at: str
    settled: bool = False

    @property
    def leaders(self) -> list[Standing]:
        """List each template's best standing, in the race's order."""
        firsts: dict[str, Standing] = {}
        for standing in self.standings:
            firsts.setdefault(standing.trial.template, standing)
        return list(firsts.values())

    def overlooks(self, other: Winner) -> bool:
        """Return whether the other's winner is faster, and from a backend that this race lacked."""
        ours, theirs = self.standings[0], other.standings[0]
        met = {standing.trial.backend for standing in self.standings}
        return theirs.trial.backend not in met and theirs.latency_us < ours.latency_us


@dataclass(frozen=True)
class Confirmation:
    """A head-to-head race, winner first."""

    standings: list[Standing]
    versions: dict[str, str]
    settled: bool = False  # a default search of every backend ended with it, expecting no gain
    uid: str = field(default_factory=new_id)
    created_at: str = field(default_factory=timestamp)
    # The uids of the earlier races that its search knew of, and of the trials that it weighed and
    # does not rank. None for a race from before schema 3, which does not say.
    supersedes: list[str] | None = None


class Mark(NamedTuple):
    """Marks how far a database has been read, by its last row of each kind."""

    trial: int = 0
    confirmation: int = 0


@dataclass(frozen=True)
class Batch:
    """Records of a workload on a device. It holds every trial that its confirmations name."""

    device: Json
    workload: Json
    trials: list[Trial]
    confirmations: list[Confirmation]
