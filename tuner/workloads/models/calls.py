"""What a model called in the steps that were run, and from that, what it calls in any other."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tuner.ops import Workload, get_operator
from tuner.ops.attention.variant import variant_options
from tuner.workloads.models.steps import Step

_ATTENTION = get_operator("attention")


@dataclass(frozen=True)
class Call:
    """Holds the calls of one workload that like modules make in a step."""

    paths: tuple[str, ...]  # the module that makes each, as `named_modules` names it
    workload: Workload
    experts: tuple[int, int] | None = None  # those that a token goes to, and all that share it
    on_request: bool = False  # whether only a serving engine makes it, and not a patched model
    window: int | None = None  # of attention, even in a step that is too short to show it
    stored: tuple[str, ...] = ()  # the modules that a checkpoint has in place of `paths`

    @property
    def pattern(self) -> str:
        return re.sub(r"\b\d+\b", "*", self.paths[0])

    @property
    def label(self) -> str:
        """The layer's name within its block."""
        return self.pattern.split("*.", 1)[-1].removeprefix("model.") or "model"

    @property
    def name(self) -> str:
        """The layer's name as --layers takes it."""
        if re.search(r"router|\.(shared_expert_)?gate$", self.paths[0]):
            return "router"
        return self.paths[0].rpartition(".")[2].lower().removesuffix("_proj")


@dataclass(frozen=True)
class Recording:
    """Holds a model's calls in each of the `PROBES` that it can take."""

    calls: Mapping[Step, tuple[Call, ...]]
    positions: float = math.inf  # the longest sequence, if the config says
    notes: tuple[str, ...] = ()  # on what is not listed

    def at(self, step: Step, reach: int = 1) -> Iterator[tuple[Call, Workload, int]]:
        """Yield a step's calls, each with its workload and how often each of its modules makes it.

        With a `reach`, the step stands for those that are up to so many times shorter.
        """
        for call in self.calls.get(step.probe, ()):
            workload, times = call.workload, 1
            if workload.op == _ATTENTION.name:
                yield call, _attention_at(call, step, step.keys // reach), times
                continue
            chosen, count = call.experts or (1, 1)
            # An expert gets its average share of the tokens, if there are enough for all.
            share = step._replace(tokens=math.ceil(step.tokens * chosen / count))
            names = get_operator(workload.op).request_sizes
            sizes = {name: _scaled(name, workload.shape[name], share) for name in names}
            yield call, workload.resized(sizes), min(step.tokens * chosen, count)


def gathered(calls: Mapping[Step, Sequence[Call]]) -> dict[Step, tuple[Call, ...]]:
    """Give each attention its window, and merge the calls that differ only in their depth."""
    windows: dict[tuple[str, ...], Any] = {
        call.paths: call.workload.options["window"]
        for own in calls.values()
        for call in own
        if "window" in call.workload.options
    }
    merged = {}
    for step, own in calls.items():
        paths: defaultdict[Call, list[str]] = defaultdict(list)
        for call in own:
            like = replace(call, paths=(call.pattern,), window=windows.get(call.paths))
            paths[like] += call.paths
        merged[step] = tuple(replace(like, paths=tuple(each)) for like, each in paths.items())
    return merged


def _scaled(name: str, size: int, step: Step) -> int:
    """Take a size from the probe to a step. It is a multiple of what it grows with."""
    probe = step.probe
    # Only rows can stand for a whole cache, where a flat size may have any factor.
    cached = [(probe.batch * probe.keys, step.batch * step.keys)] * (step.decodes and name == "m")
    factors = (
        *cached, (probe.tokens, step.tokens), (probe.batch, step.batch),
        (probe.queries, step.queries), (1, 1),
    )  # fmt: skip
    return next(size // before * after for before, after in factors if size % before == 0)


def _attention_at(call: Call, step: Step, shortest: int) -> Workload:
    workload, probe, window = call.workload, step.probe, call.window
    batch, _, _, queries, keys, _ = workload.shape.values()
    lengths = {probe.keys: step.keys, probe.queries: step.queries}
    if step.decodes:  # an encoder's keys are one fewer, and a cache keeps no more than its window
        lengths[probe.keys - 1] = step.keys
    keys = min(step.keys, window) if step.decodes and window else lengths.get(keys, keys)
    batch = batch // probe.batch * step.batch if batch % probe.batch == 0 else batch
    workload = workload.resized(
        {"batch": batch, "queries": lengths.get(queries, queries), "keys": keys}
    )
    if not window or step.padded or (step.decodes and shortest < window):
        return workload
    # Without padding, transformers makes a mask only once a sequence fills the window.
    bounds = {"kv_starts": True, "kv_lens": True, "window": window} if shortest >= window else {}
    options = {"causal": True, **bounds, **variant_options(workload)}
    return _ATTENTION.checked(workload.shape, workload.dtype, options)
