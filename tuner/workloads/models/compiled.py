"""The workloads of a model that our backend of `torch.compile` has compiled."""

import inspect
import json
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import nn

from tuner.checkpoints.classes import cause_of
from tuner.checkpoints.schemes import quantization
from tuner.frontend.graph.survey import Possibility, is_needed, surveying
from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.weights.lowbit.format import ONLY_WEIGHTS, find_codes
from tuner.ops.weights.sparse.patterns import DENSE, parse_sparsity
from tuner.patching.conversion import Conversion
from tuner.schedules.arch import ARCHS
from tuner.schedules.device import Device, cpu_device
from tuner.search_db.records import REACH
from tuner.workloads.entries import Entry, Request
from tuner.workloads.models.building import fake_model, offline
from tuner.workloads.models.calls import Call, Recording
from tuner.workloads.models.examples import CACHES, Inputs, prefill_inputs
from tuner.workloads.models.fakes import FakeRun
from tuner.workloads.models.packing import convert_layers, pack_layers
from tuner.workloads.models.recording import positions_of
from tuner.workloads.models.sharding import share_of
from tuner.workloads.models.steps import PROBES, Step

_HOPPER = Device("cuda", "", "sm_90", 132, shared_bytes=ARCHS["sm_90"].shared_bytes)
_TRACED = (*FLOATS, "fp8", "int8", *ONLY_WEIGHTS)

Form = tuple[str, Conversion | None]  # a model's floats, and what `patch` makes of its weights


def form_of(dtype: str, sparsity: str, floats: str) -> Form:
    """Read a --dtype and a --sparsity, for a model that is stored in `floats`."""
    asked = find_codes(dtype) or find_dtype(dtype)
    if asked not in _TRACED:
        raise ValueError(
            f"it is traced with a --dtype of {', '.join(_TRACED)}, and not {dtype!r};"
            " for another format, call the model inside tuner.autotune()"
        )
    if asked in ("fp32", *ONLY_WEIGHTS) and parse_sparsity(sparsity) != DENSE:
        raise ValueError(f"--dtype {asked} takes no --sparsity")
    if asked in FLOATS:
        return str(asked), Conversion.of(None, sparsity, False, False)
    floats = "bf16" if asked in ONLY_WEIGHTS and floats == "fp32" else floats
    return floats, Conversion.of(asked, sparsity, False, False)


def entries(
    request: Request, fields: dict[str, Any], form: Form, steps: Iterator[Step]
) -> Iterator[Entry]:
    """Yield what each step calls, and what the backend compares that with."""
    found, positions = _surveyed(json.dumps(fields), *form, request.tp, not request.dtypes)
    device, seen = _HOPPER if request.target == "cuda" else cpu_device(1), set()
    decodes = any(probe.decodes for probe in found)
    for step in steps:
        if step.keys // REACH > positions or (decodes and step.queries == 1 and not step.decodes):
            continue
        for probed in found.get(step.probe, ()):
            call = Call((probed.module,), probed.workload)
            sized = partial(_at, step=step, layer=call.name, tp=request.tp)
            own = Possibility(sized(probed.workload), probed.beside and sized(probed.beside))
            op = get_operator(own.workload.op)
            if own.workload not in seen and request.wants(op) and is_needed(own, device):
                seen.add(own.workload)
                workload, layer = own.workload, call.label * bool(probed.module)
                given = workload.shape, workload.dtype, workload.options, workload.sparsity
                yield Entry(op, *given, layer=layer)


def _at(workload: Workload, step: Step, layer: str, tp: int) -> Workload:
    recording = Recording({step.probe: (Call((), workload),)})
    ((_, sized, _),) = recording.at(step)
    return share_of(layer, sized.resized({"slots": step.keys}), tp)


@lru_cache(8)
def _surveyed(
    config: str, dtype: str, conversion: Conversion | None, tp: int, is_stored: bool
) -> tuple[dict[Step, list[Possibility]], float]:
    found: dict[Step, list[Possibility]] = {}
    with offline(), torch.no_grad():
        model = fake_model(json.loads(config), dtype, tp)
        _drop_repeats(model)
        if conversion:
            convert_layers(model, conversion)
        elif is_stored:
            pack_layers(model, quantization("", json.loads(config)), dtype)
        try:
            for step, inputs in _steps(model):
                with FakeRun():
                    backend = surveying(found.setdefault(step, []))
                    torch.compile(model, backend=backend, dynamic=False)(**inputs)
        except Exception as error:  # whatever the model's own code raises
            raise ValueError(f"it does not compile on fake tensors ({cause_of(error)})") from None
        finally:
            torch.compiler.reset()
    return {step: [*dict.fromkeys(own)] for step, own in found.items()}, positions_of(model)


def _drop_repeats(model: Any) -> None:
    """Tracing takes a second for each layer, so keep those up to one past the last new kind."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    for layers in [own for own in model.modules() if isinstance(own, nn.ModuleList)]:
        if len(layers) == getattr(model.config.get_text_config(), "num_hidden_layers", None):
            forms = [
                (kinds[at : at + 1], [(name, own.shape) for name, own in layer.named_parameters()])
                for at, layer in enumerate(layers)
            ]
            del layers[max(map(forms.index, forms)) + 2 :]


def _steps(model: Any) -> Iterator[tuple[Step, Inputs]]:
    """Decoding has a static cache, since that is what `generate` compiles."""
    taken = inspect.signature(model.forward).parameters
    name = next((name for name in CACHES if name in taken), None)
    for step in PROBES:
        inputs = prefill_inputs(model, step.padded)
        if step.padded and "attention_mask" not in inputs:
            continue
        mask = inputs["attention_mask"] if step.padded else inputs.pop("attention_mask", None)
        if not step.decodes:
            yield step, inputs
        elif name and inputs.get("use_cache") and "input_ids" in inputs:
            inputs[name] = transformers.StaticCache(model.config, step.keys)
            with FakeRun():
                model(**inputs)
            if step.padded:
                inputs["attention_mask"] = nn.functional.pad(mask, (0, 1), value=1)
            yield step, inputs | {"input_ids": inputs["input_ids"][:, -1:]}
