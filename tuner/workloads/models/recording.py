"""Record the calls that a patched model makes, by running it on fake tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

import tuner.api.torch_ops  # noqa: F401 (it defines the custom ops)
from tuner.checkpoints.classes import UnbuiltError, cause_of
from tuner.ops import get_operator
from tuner.patching.experts import TunedLlama4Moe
from tuner.patching.forwards import tuned_forward_of
from tuner.patching.models import PatchReport, patch
from tuner.workloads.models.building import fake_model, offline
from tuner.workloads.models.calls import Call, Recording, gathered
from tuner.workloads.models.examples import example_steps
from tuner.workloads.models.experts import Routing, is_experts
from tuner.workloads.models.fakes import FakeRun
from tuner.workloads.models.steps import PROBES, Step


def record(fields: Mapping[str, Any], dtype: str, tp: int) -> Recording:
    """Build a config's model, patch it, and note what each kind of step calls."""
    calls: dict[Step, list[Call]] = {}
    notes, ran = [], set()
    with offline(), torch.no_grad():
        try:
            model = fake_model(fields, dtype, tp)
        except UnbuiltError as error:
            if not isinstance(fields.get("text_config"), dict):
                raise
            model = fake_model(fields["text_config"], dtype, tp)
            notes.append(
                f"only its text_config is listed, as a {type(model).__name__}, since {error}"
            )
        report = patch(model)
        try:
            for step, runnable, inputs in example_steps(model):
                with _Recorder(model) as recorder:
                    runnable(**inputs)
                calls[step] = recorder.calls
                ran |= recorder.ran
        except Exception as error:  # whatever the model's own code raises
            lost = (
                "some of its steps are left out"
                if calls
                else "only its linear layers and norms are listed"
            )
            notes.append(f"{lost}, since it does not run on fake tensors ({cause_of(error)})")
        if not calls:
            with _Recorder(model) as recorder:
                _call_layers(model)
            calls[PROBES[0]], ran = recorder.calls, set(report.skipped)
    notes += _skips(model, report, ran)
    return Recording(gathered(calls), positions_of(model), tuple(notes))


class _Recorder(FakeRun):
    """Notes each call of a custom op, under the innermost module that is running."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.ran: set[str] = set()
        self._model, self._hooks, self._routing = model, ExitStack(), Routing()
        self._running: list[tuple[str, nn.Module]] = [("", model)]

    def __enter__(self) -> "_Recorder":
        # A hook on one of these, or on an activation, would keep its parent from being patched.
        blocks = [own for own in self._model.modules() if TunedLlama4Moe.resembles(own)]
        inner = [
            part for own in filter(tuned_forward_of, blocks) for part in (own.experts, own.router)
        ]
        for path, module in self._model.named_modules():
            if (tuned_forward_of(module) or [*module.parameters()]) and module not in inner:
                self._hooks.enter_context(module.register_forward_pre_hook(partial(self._in, path)))
                self._hooks.enter_context(module.register_forward_hook(self._out))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._hooks.close()
        super().__exit__(*error)

    def _in(self, path: str, module: nn.Module, given: tuple[Any, ...]) -> None:
        self._running.append((path, module))
        self.ran.add(path)
        if is_experts(module) and not tuned_forward_of(module):
            self.calls += self._routing.products(path, module, given)

    def _out(self, *_: Any) -> None:
        self._running.pop()

    def __torch_dispatch__(self, op: Any, kinds: Any, given: Any = (), keywords: Any = None) -> Any:
        path, module = self._running[-1]
        if op.namespace == "tuner":
            ours = get_operator(op.name().removeprefix("tuner::"))
            left_out = [ours.scalars.get(name) for name in ours.arguments[len(given) :]]
            workload = ours.describe([*given, *left_out], keywords or {}).workload
            if TunedLlama4Moe.resembles(module) and ours.name != "moe":
                path += ".router"  # which has no hook
            if 0 not in workload.shape.values():
                self.calls.append(Call((path,), workload))
            self.calls += self._routing.called(path, module, workload)
        else:
            self.calls += self._routing.seen(path, module, op, given, keywords or {})
        return super().__torch_dispatch__(op, kinds, given, keywords)


def _call_layers(model: nn.Module) -> None:
    """Call each patched layer by itself, on rows as wide as its weight."""
    for module in filter(tuned_forward_of, model.modules()):
        if isinstance(weight := getattr(module, "weight", None), torch.Tensor):
            module(weight.new_empty(PROBES[0].tokens, weight.shape[-1]))


def _skips(model: nn.Module, report: PatchReport, ran: set[str]) -> Iterator[str]:
    """Say which of the modules that ran are not listed, and why."""
    paths = defaultdict(list)
    for path, reason in report.skipped.items():
        module = model.get_submodule(path)
        if path in ran and not (is_experts(module) or isinstance(module, nn.Embedding)):
            paths[reason].append(path or "the model")
    for reason, (first, *others) in paths.items():
        yield f"`patch` skips {first}{f' and {len(others)} more' * bool(others)}: {reason}"


def positions_of(model: Any) -> float:
    """Scaled rotary embeddings reach further than the config's own figure."""
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None)
    is_scaled = "'factor'" in str(getattr(config, "rope_parameters", None))
    return stated if type(stated) is int and stated > 0 and not is_scaled else math.inf
