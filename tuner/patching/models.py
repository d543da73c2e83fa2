"""Choose the modules of a model to tune, change them, and report on it."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from tuner.nn import Experts, Linear
from tuner.patching.choice import Choice, Patterns
from tuner.patching.conditions import ATTENTION_MARK, FLOATS, PLAIN
from tuner.patching.conversion import Conversion, obstacles, pattern_in
from tuner.patching.experts import TunedLlama4Moe
from tuner.patching.forwards import TunedForward, free_slot, tuned_forward_of
from tuner.patching.layers import LAYERS
from tuner.patching.stock_experts import stock_experts
from tuner.patching.uses import bypassed_children

# A model's head and its routers, which checkpoints too leave as dense floats.
_SENSITIVE = re.compile(r"(^|\.)(lm_head|embed_out|router|gate|shared_expert_gate)$")

# A module's name, the module, its kind, and either how to change it or why it cannot be changed.
_Candidate = tuple[str, nn.Module, str, Callable[[], None] | str]


@dataclass(frozen=True)
class PatchReport:
    """By the names of `named_modules`: the kind of each changed module, and why others were not."""

    changed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # on layers that keep their weights

    def __str__(self) -> str:
        lines = []
        parts = {"changed": self.changed, "skipped": self.skipped, "note on": self.notes}
        for verb, entries in parts.items():
            groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
            for name, about in entries.items():
                groups[re.sub(r"\b\d+\b", "*", name), about].append(name or "(the model)")
            for (pattern, about), names in groups.items():
                what = names[0] if len(names) == 1 else f"{pattern} ({len(names)})"
                lines.append(f"{verb} {what}: {about}")
        return "\n".join(lines)


def patch(
    model: nn.Module,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    quantize: object = None,
    sparsity: str | None = None,
    prune: bool = False,
    prepack: bool = False,
) -> PatchReport:
    """Make a model's layers call tuned kernels.

    `include` and `exclude` take kinds ("linear", "norm", "mlp", "router", "experts", "attention"),
    and names of modules, which stand for all that is inside them: "lm_head", "layers.0", "*_proj".

    `quantize`, `sparsity` and `prepack` also convert the weights of linear layers and experts, for
    good. One that lacks the pattern is refused, unless `prune` lets it lose its smallest values.
    """
    modules, conversion = _modules(model), Conversion.of(quantize, sparsity, prune, prepack)
    choice, report = Choice(include, exclude, list(modules)), PatchReport()
    changes: list[tuple[nn.Module, Callable[[], None]]] = []
    candidates, converted = [*_layers(modules), *_attention(model)], {}
    if conversion:
        kinds = {name: kind for name, _, kind, _ in candidates}
        found = conversions(modules, conversion, choice, kinds, report.notes)
        converted = {own[0]: own for own in found}
        if not converted:
            notes = (f"{name}: {note}" for name, note in report.notes.items())
            reason = next(notes, "no module that is chosen is an nn.Linear with floats")
            if any(isinstance(own, Linear | Experts) for own in modules.values()):
                reason = f"the model has been converted already, and {reason}"
            raise ValueError(f"no layer can be converted; {reason}")
        candidates = [*({own[0]: own for own in candidates} | converted).values()]
    for name, module, kind, outcome in candidates:
        if isinstance(outcome, str):
            report.skipped[name] = outcome
        elif name in converted or choice.takes(name, kind):
            changes.append((module, outcome))
            report.changed[name] = f"{conversion} {kind}" if name in converted else kind
        else:
            report.skipped[name] = "it is left out by include or exclude"
    for name in report.changed:  # attention may have weights of its own, which no layer takes
        report.skipped.pop(name, None)
        if not conversion and (pattern := pattern_in(modules[name])):
            report.notes[name] = f"its weight fits sparsity={pattern!r}"
    with _undone_on_error(module for module, _ in changes):
        for _, change in changes:
            change()
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, on the model that it changed or on a copy of that."""
    modules = _modules(model).values()
    with _undone_on_error(modules):
        for module in modules:
            if forward := tuned_forward_of(module):
                forward.remove()
            vars(module).pop(ATTENTION_MARK, None)


def register_attention() -> str:
    """Let transformers take `attn_implementation="tuner"`, and return that name."""
    from tuner.patching.attention import by_name

    return by_name.NAME


def _modules(model: Any) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return dict(model.named_modules())


@contextmanager
def _undone_on_error(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Give the modules their attributes back if the block does not finish, as after Ctrl-C."""
    before = [(module, type(module), dict(vars(module))) for module in modules]
    try:
        yield
    except BaseException:
        for module, kind, saved in before:
            module.__class__, attributes = kind, vars(module)
            attributes.update(saved)
            for name in attributes.keys() - saved.keys():
                del attributes[name]
        raise


def _layers(modules: dict[str, nn.Module]) -> Iterator[_Candidate]:
    """Each module that looks like a tuned layer, or has weights."""
    bypassed = {id(child) for parent in modules.values() for child in bypassed_children(parent)}
    inner = {id(own.experts) for own in modules.values() if TunedLlama4Moe.resembles(own)}
    inner |= {id(c) for own in modules.values() if isinstance(own, Experts) for c in own.children()}
    for name, module in modules.items():
        if id(module) in inner:  # its parent stands for it
            continue
        layer = next((layer for layer in LAYERS if layer.resembles(module)), None)
        if id(module) in bypassed:
            yield name, module, "linear", "its parent reads its weights, and never calls it"
        elif isinstance(module, Linear | Experts):
            yield name, module, "", "it calls tuned kernels already"
        elif layer is not None:
            forward = layer(module)
            yield name, module, layer.kind, _refusal(module, forward) or forward.install
        elif [*module.parameters(recurse=False)] or hasattr(module, "weight"):  # it may be packed
            yield name, module, "", f"there is no tuned {module._get_name()}"


def conversions(
    modules: dict[str, nn.Module],
    conversion: Conversion,
    choice: Choice,
    kinds: dict[str, str],
    notes: dict[str, str],
) -> Iterator[_Candidate]:
    """Each chosen linear layer or module of experts, packed. `notes` gets why others are not.

    A projection is also chosen by its parent's kind, if `kinds` has that.
    """
    for name, obstacle in obstacles(modules):
        if not choice.takes(name, "linear", kinds.get(name.rpartition(".")[0], "")):
            continue
        if obstacle:
            notes[name] = f"it is not converted: {obstacle}"
        elif _SENSITIVE.search(name) and not choice.names(name):
            notes[name] = "it is not converted unless include names it"
        else:
            yield name, modules[name], "linear", conversion.prepared(name, modules[name])
    for name, own in stock_experts(modules):
        if not choice.takes(name, "experts"):
            continue
        if obstacle := own if isinstance(own, str) else conversion.obstacle_to(own):
            notes[name] = f"it is not converted: {obstacle}"
        else:
            yield name, modules[name], "experts", conversion.prepared(name, own)


def _refusal(module: nn.Module, forward: TunedForward) -> str | None:
    """Why a layer, as it is now, would not reach its kernel."""
    if tuned_forward_of(module):
        return "it is patched already"
    if free_slot(module) is None:
        return "its forward is overridden"
    if nn.utils.parametrize.is_parametrized(module):
        return "its weight is parametrised"
    for name, tensor in module.named_parameters(recurse=False):
        if type(tensor) not in PLAIN:
            return f"its {name} is a {type(tensor).__name__}"
        if tensor.dtype not in FLOATS:
            return f"its {name} is {tensor.dtype}"
        if tensor.layout != torch.strided:
            return f"its {name} is {tensor.layout}"
        if forward.kind == "norm" and (tensor.ndim != 1 or len(tensor) < 2):
            return f"its {name} is no vector"
    return None if forward.suits(module) else forward.refusal


def _attention(model: nn.Module) -> Iterator[_Candidate]:
    if "transformers.modeling_utils" not in sys.modules:
        return
    try:
        from tuner.patching.attention.modules import attention_modules
    except ImportError as error:
        for name, module in model.named_modules():
            if type(module).__name__.endswith("Attention") and hasattr(module, "config"):
                yield name, module, "attention", f"it needs a later transformers ({error})"
        return
    for found in attention_modules(model):
        yield found.name, found.module, "attention", found.refusal or found.mark
