"""The tuned layers: the formula that each stands for, and the operators that it calls.

No weight is copied or fused, so none can come apart from the model's own.
"""

import itertools
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from torch import nn

from tuner.api.operators import gelu, gemm, layer_norm, rms_norm, swiglu
from tuner.patching.conditions import PLAIN, is_observed, suits_kernels
from tuner.patching.experts import TunedExperts, TunedLlama4Moe
from tuner.patching.formulas import Formula, X, is_call, parts_of, term
from tuner.patching.forwards import Facts, TunedForward, takes_one_tensor
from tuner.patching.routers import TunedRouter
from tuner.patching.tracing import Trace, attribute

_WEIGHT, _BIAS = term("own", "weight"), term("own", "bias")
_FORMS = ("silu", "none", "tanh")  # SiLU, or else GELU's approximation


class TunedLinear(TunedForward):
    kind, refusal = "linear", "its forward is overridden"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, nn.Linear)

    @staticmethod
    def facts_of(trace: Trace) -> Facts | None:
        for bias in (None, _BIAS):
            if trace.formula == term("linear", X, _WEIGHT, bias) and not trace.tape.has_casts:
                return (bias is not None,)
        return None

    @staticmethod
    def run(module: nn.Module, x: Any, facts: Facts) -> Any:
        weight, bias = attribute(module, "weight"), attribute(module, "bias") if facts[0] else None
        if not suits_kernels(x, weight, bias):
            return None
        shape = weight.shape
        if len(shape) != 2 or not x.ndim or x.shape[-1] != shape[1]:
            return None
        return gemm(x, weight, bias) if bias is None or bias.shape == (shape[0],) else None


class TunedLayerNorm(TunedForward):
    kind, refusal = "norm", "its forward is no plain layer norm over one dimension"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return isinstance(module, nn.LayerNorm)

    @staticmethod
    def facts_of(trace: Trace) -> Facts | None:
        match trace.formula:
            case ("layer_norm", x, (int(width),), weight, bias, float(eps) | int(eps)):
                if x == X and weight in (None, _WEIGHT) and bias in (None, _BIAS) and eps >= 0:
                    return width, weight is not None, bias is not None, float(eps)
        return None

    @staticmethod
    def run(module: nn.Module, x: Any, facts: Facts) -> Any:
        width, has_weight, has_bias, eps = facts
        weight = attribute(module, "weight") if has_weight else None
        bias = attribute(module, "bias") if has_bias else None
        if suits_kernels(x, weight, bias) and _span_rows(x, width, weight, bias):
            return layer_norm(x, weight, bias, eps)
        return None


class TunedRmsNorm(TunedForward):
    kind, refusal = "norm", "its forward is no plain RMS norm with a number for eps"

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        return "norm" in type(module).__name__.lower() and not module._modules

    @staticmethod
    def facts_of(trace: Trace) -> Facts | None:
        match trace.formula:
            case ("rms_norm", x, (int(width),), weight, float(eps) | int(eps)):
                if x == X and weight in (None, _WEIGHT) and eps >= 0:
                    return width, weight is not None, float(eps), 0.0
        numbers = [part for part in parts_of(trace.formula) if type(part) in (int, float)]
        for number, offset in itertools.product(numbers, (None, *numbers, 0)):
            if number >= 0 and trace.formula in _rms_norms(number, offset):
                return None, offset is not None, float(number), float(offset or 0)
        return None

    @staticmethod
    def run(module: nn.Module, x: Any, facts: Facts) -> Any:
        width, has_weight, eps, offset = facts
        weight = attribute(module, "weight") if has_weight else None
        if suits_kernels(x, weight) and _span_rows(x, width, weight, None):
            return rms_norm(x, weight, eps, weight_offset=offset)
        return None


def _span_rows(x: Any, width: int | None, weight: Any, bias: Any) -> bool:
    """Whether a norm's weights have one value for each of a row's, and are not broadcast."""
    if not x.ndim:
        return False
    row = (x.shape[-1],)
    return (
        (width is None or width == row[0])
        and (weight is None or weight.shape == row)
        and (bias is None or bias.shape == row)
    )


def _rms_norms(eps: float, offset: float | None) -> list[Formula]:
    """The ways to write an RMS norm. With no offset, there is no weight."""
    total = term("add", term("mean", term("pow", X, 2), -1, True), eps)
    weight = term("add", _WEIGHT, offset) if offset else _WEIGHT
    scales = term("rsqrt", total), term("pow", total, -0.5)
    if offset is None:
        return [term("mul", X, scale) for scale in scales]
    return [
        term("mul", term("mul", first, second), third)
        for scale in scales
        for first, second, third in itertools.permutations((X, scale, weight))
    ]


class TunedMlp(TunedForward):
    """`down(activation(gate(x)) * up(x))`. Its layers are called, and are tuned by themselves."""

    kind, refusal = (
        "mlp",
        "it is no plain gated MLP with SiLU or GELU, or its activation has a hook",
    )

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        layers = sum(next(child.parameters(), None) is not None for child in module.children())
        linears = sum(isinstance(child, nn.Linear) for child in module.children())
        is_named = any(word in type(module).__name__.lower() for word in ("mlp", "feedforward"))
        return layers in (2, 3) and (is_named or linears == 3) and takes_one_tensor(module)

    @staticmethod
    def facts_of(trace: Trace) -> Facts | None:
        """The activation, whether the gate comes first, and the layers in the order of calls."""
        layers = [step[1] for step in trace.tape.steps if is_call(step, "layer")]
        if len(layers) not in (2, 3) or trace.tape.has_casts:
            return None
        parts = [term("layer", name, X) for name in layers[:-1]]
        if len(parts) == 1:
            parts = [term("piece", term("chunk", parts[0], 2, -1), half) for half in (0, 1)]
        for form, gate_first in itertools.product(_FORMS, (True, False)):
            gate, up = parts if gate_first else parts[::-1]
            gate = term("silu", gate) if form == "silu" else term("gelu", gate, approximate=form)
            if trace.formula == term("layer", layers[-1], term("mul", gate, up)):
                return form, gate_first, *layers
        return None

    @staticmethod
    def run(module: nn.Module, x: Any, facts: Facts) -> Any:
        if type(x) not in PLAIN or is_observed():
            return None
        form, gate_first, *inner, down = facts
        parts = [attribute(module, name)(x) for name in inner]
        first, second = parts if len(parts) == 2 else parts[0].chunk(2, -1)
        gate, up = (first, second) if gate_first else (second, first)
        if suits_kernels(gate, up) and gate.ndim and gate.shape == up.shape:
            mixed = swiglu(gate, up) if form == "silu" else gelu(gate, form) * up
        elif form == "silu":
            mixed = nn.functional.silu(gate) * up
        else:
            mixed = nn.functional.gelu(gate, approximate=form) * up
        return attribute(module, down)(mixed)


LAYERS: tuple[type[TunedForward], ...] = (
    TunedRouter, TunedLinear, TunedLayerNorm, TunedRmsNorm, TunedExperts, TunedLlama4Moe, TunedMlp,
)  # fmt: skip


def _blank(layer: type[TunedForward], original: type[nn.Module]) -> nn.Module:
    """Start a patched module, for the pickles of version 0.1, which name this function."""
    if "transformers" in sys.modules:  # the config that is pickled with it may name our attention
        with suppress(ImportError):
            import_module("tuner.patching.attention.by_name")
    module = object.__new__(original)
    layer(module).install()
    return module
