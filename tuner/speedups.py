"""A generated kernel against its rival. Every speed-up that is shown is worked out here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from tuner.ops import Workload
from tuner.schedules import GENERATED
from tuner.schedules.device import Device
from tuner.schedules.vendor.rivals import DENSE_TORCH, MASKED_SDPA, rival_name
from tuner.search_db import Standing

Timed = tuple[str, str, float]  # a backend, a template and its microseconds

# What a public function adds to its CPU kernel, and torch's timed call does not pay. It is under
# 2 us on an idle host, but such a figure would promise false gains on a busy one.
CPU_CALL_US = 3.0
# What an eager call costs the host. A shorter GPU kernel gains only where a CUDA graph replays it.
GPU_LAUNCH_US = 10.0


def call_us(target: str) -> float:
    """What a call from Python takes beyond its kernel. A GPU's kernel runs meanwhile."""
    return CPU_CALL_US if target == "cpu" else 0.0


def needs_graphs(target: str, kernel_us: float, speedup: float | None) -> bool:
    """Whether a gain would be lost in the launch of an eager call."""
    return target == "cuda" and kernel_us < GPU_LAUNCH_US and (speedup or 0) > 1


def sides(race: Sequence[Standing]) -> tuple[float | None, list[Timed]]:
    """The time of a race's first generated kernel, and each other template's first."""
    ours = next((s.latency_us for s in race if s.trial.backend == GENERATED), None)
    firsts = {s.trial.template: s for s in reversed(race) if s.trial.backend != GENERATED}
    return ours, [(s.trial.backend, name, s.latency_us) for name, s in firsts.items()]


class Comparison(NamedTuple):
    """The best generated kernel of a workload, and the fastest call that a user has without it."""

    generated_us: float | None = None  # with the cost of its call
    rival: str | None = None
    rival_us: float | None = None
    speedup: float | None = None
    graphs_only: bool = False

    @classmethod
    def of(
        cls, workload: Workload, device: Device, kernel_us: float | None, theirs: Iterable[Timed]
    ) -> Comparison:
        rival, rival_us = None, None
        for backend, template, us in theirs:
            is_faster = rival_us is None or us < rival_us
            if is_faster and (name := rival_name(backend, template, workload, device)):
                rival, rival_us = name, us
        if kernel_us is None:
            return cls(None, rival, rival_us)
        ours = kernel_us + call_us(device.target)
        speedup = rival_us / ours if rival_us and ours else None
        return cls(ours, rival, rival_us, speedup, needs_graphs(device.target, ours, speedup))

    @property
    def group(self) -> str | None:
        """Those of one group share a mean. A rival that does other work than the rest is apart."""
        if not self.speedup:
            return None
        return self.rival if self.rival in (DENSE_TORCH, MASKED_SDPA) else ""

    def __str__(self) -> str:
        parts = [f"generated {self.generated_us:.1f} us"] if self.generated_us else []
        if self.rival:
            caveat = ", in CUDA graphs only" * self.graphs_only
            ratio = f" ({self.speedup:.2f}x{caveat})" if self.speedup else ""
            parts.append(f"{self.rival} {self.rival_us:.1f} us{ratio}")
        return ", ".join(parts)


class Mean(NamedTuple):
    """The speed-ups of some workloads. Where they have no rival, it has only their count."""

    workloads: int
    rival: str | None = None
    mean: float | None = None
    lowest: float | None = None
    slower: int | None = None
    graphs_only: int = 0

    def __str__(self) -> str:
        if self.mean is None:
            return f"no rival was timed for {self.workloads}, so there is no speed-up"
        caveat = f", {self.graphs_only} faster in CUDA graphs only" * bool(self.graphs_only)
        return (
            f"generated over {self.rival}, geometric mean {self.mean:.3f}x, lowest"
            f" {self.lowest:.3f}x, {self.slower} of {self.workloads} slower{caveat}"
        )


def means(comparisons: Iterable[Comparison]) -> list[Mean]:
    """One for each group of these, which are of one kind of workload."""
    groups: dict[str | None, list[Comparison]] = {}
    for each in comparisons:
        if each.generated_us:
            groups.setdefault(each.group, []).append(each)
    return list(map(_mean, groups.values()))


def named(rivals: Iterable[str | None]) -> str:
    """The rivals of several workloads, each of which was the fastest for some."""
    return " or ".join(sorted(set(filter(None, rivals)), key=str.lower))


def _mean(group: Sequence[Comparison]) -> Mean:
    if not (ratios := [each.speedup for each in group if each.speedup and each.speedup > 0]):
        return Mean(len(group))
    return Mean(
        len(group),
        named(each.rival for each in group),
        geometric_mean(ratios),
        min(ratios),
        sum(ratio < 1 for ratio in ratios),
        sum(each.graphs_only for each in group),
    )
