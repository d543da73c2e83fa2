"""The workloads of a preset or a Hugging Face model, step by step."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from tuner.checkpoints.configs import own_dtype, read_config
from tuner.checkpoints.schemes import Quantization, Scheme, UnsupportedError, quantization
from tuner.checkpoints.source import INSTALL, Source
from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.search_db.records import REACH
from tuner.workloads.entries import DECODING_M, STANDARD_M, WAYS, Entry, Request, needs_conversion
from tuner.workloads.models.calls import Call, Recording
from tuner.workloads.models.engines import paged_forms, with_engine_forms
from tuner.workloads.models.presets import PRESETS, find_preset, preset_recording
from tuner.workloads.models.products import experts_in, products, schemes_of, with_stored_experts
from tuner.workloads.models.sharding import share_of
from tuner.workloads.models.steps import Step, tuned_steps

_LAYER_ALIASES = {"gate+up": "gate_up", "gateup": "gate_up", "w13": "gate_up", "w2": "down"}
_PRODUCTS = ("gemm", "quant_gemv")


def entries(request: Request, name: str) -> Iterator[Entry]:
    """Yield each workload of each step once, with a layer's products together and first."""
    rows = request.rows or DECODING_M + STANDARD_M[request.target]
    if "patch" in (request.via or WAYS):
        yield from patched(Model(request, name), rows, request.target)
    if "compile" in (request.via or WAYS):
        try:
            yield from _compiled(request, name, rows)
        except ValueError as error:
            if request.via:
                raise ValueError(f"{name}: {error}") from None
            if not request.layers:
                request.notes.append(f"{name}: it is not listed for torch.compile: {error}")
    if "vllm" in request.via:
        from tuner.workloads.models import vllm

        fields, suffix = _fields(name)
        request = replace(request, dtypes=request.dtypes or ([suffix] if suffix else []))
        floats = own_dtype(fields, "cuda")
        floats = "bf16" if floats == "fp32" else floats  # as vLLM casts it
        yield from vllm.entries(request, name, fields, quantization(name, fields), floats)


def patched(model: "Model", rows: Sequence[int], target: str) -> Iterator[Entry]:
    found = {}
    for step in tuned_steps(rows, target):
        if model.decodes and step.queries == 1 and not step.decodes:
            continue  # a prompt of one token is a decoding step
        for entry in model.entries(step, REACH):
            if entry.op.name != "attention" or step.keys // REACH <= model.positions:
                found[repr(replace(entry, calls=1))] = entry
    ranks = {layer: at for at, layer in enumerate(model.layers)}
    yield from sorted(found.values(), key=lambda entry: ranks.get(entry.layer, len(ranks)))


def _compiled(request: Request, name: str, rows: Sequence[int]) -> Iterator[Entry]:
    fields, suffix = _fields(name)
    floats = own_dtype(fields, request.target)
    own = suffix or floats
    if not (request.dtypes or suffix):
        own = own if own in quantization(name, fields).floats else "bf16"
    dtypes = request.dtypes or [own]
    if request.layers:
        raise ValueError("our backend fuses layers, so it takes no --layers")
    if needs_conversion(dtypes, request.sparsities):
        if quantization(name, fields).is_stated:
            raise ValueError("it is quantised or sparse already, so patch cannot convert it")
        if not request.via:  # a sweep of types and patterns would wait for a trace of each
            raise ValueError("a model that patch converts is traced only with --via compile")
    if not find_spec("transformers"):
        raise ValueError(f"only transformers can trace it; {INSTALL}")
    from tuner.workloads.models import compiled

    forms = [compiled.form_of(*f, floats) for f in product(dtypes, request.sparsities or [DENSE])]
    for form in forms:
        yield from compiled.entries(request, fields, form, tuned_steps(rows, request.target))


def _preset(name: str) -> tuple[dict[str, Any], str | None] | None:
    return None if Path(name[:255]).exists() else find_preset(name)


def _fields(name: str) -> tuple[dict[str, Any], str | None]:
    others = f", and none of {', '.join(PRESETS)}"
    return _preset(name) or (read_config(Source.of(name, others=others)), None)


class Model:
    """Holds a model's calls, as far as the flags choose them and in the types that they give."""

    def __init__(self, request: Request, name: str, config: dict[str, Any] | None = None) -> None:
        """A `config` is that of a file which has none in JSON."""
        preset, (fields, suffix) = _preset(name), (config, None) if config else _fields(name)
        request = replace(request, dtypes=request.dtypes or ([suffix] if suffix else []))
        self._request, self._name = request, name
        try:
            stored = quantization(name, fields)
        except UnsupportedError as error:
            if not request.dtypes:
                raise ValueError(f"{error}; give --dtype to tune it in another type") from None
            stored = Quantization()
        own = own_dtype(fields, request.target)
        if own not in stored.floats and not request.dtypes:
            request.notes.append(f"{name}: its weights take no x in {own}, so it is listed in bf16")
            own = "bf16"
        self._floats = [d for d in map(find_dtype, request.dtypes) if d in FLOATS] or [own]
        try:
            whole = _recording(json.dumps(fields), bool(preset), self._floats[0], request.tp)
            self._recording = self._chosen(with_stored_experts(whole, request, stored))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if not request.layers:
            request.notes.extend(f"{name}: {note}" for note in whole.notes)
        calls = dict.fromkeys(call for own in self._recording.calls.values() for call in own)
        weighted = (call for call in calls if call.workload.op in ("gemm", "moe"))
        self._schemes = {call: schemes_of(call, request, stored) for call in weighted}
        self.positions, self.decodes = whole.positions, any(step.decodes for step in whole.calls)
        ordered = sorted(filter(_is_product, calls), key=lambda call: _place(call, request.layers))
        self.layers = list(dict.fromkeys(call.label for call in ordered))  # the linear ones

    def entries(self, step: Step, reach: int = 1) -> Iterator[Entry]:
        """Yield a step's calls in the order of their layers."""
        request = self._request
        ops = [op.name for op in request.ops] or _PRODUCTS * bool(request.layers)
        for call, workload, times in self._recording.at(step, reach):
            for entry, count in self._typed(call, workload):
                if not ops or entry.op.name in ops:
                    yield replace(entry, origin=self._name, layer=call.label, calls=count * times)

    def _typed(self, call: Call, workload: Workload) -> Iterator[tuple[Entry, int]]:
        if workload.op == "moe":
            for scheme, count in self._schemes[call].items():
                found = [*experts_in(workload, scheme)]
                if not found and self._request.converts:  # `patch` leaves them as floats
                    found = [*experts_in(workload, Scheme())]
                yield from ((entry, count) for entry in found)
            return
        if not _is_product(call):
            op = get_operator(workload.op)
            for dtype in self._floats if workload.dtype == self._floats[0] else [workload.dtype]:
                yield Entry(op, workload.shape, dtype, workload.options), len(call.paths)
                if op.name == "attention" and "causal" in workload.options and self._request.ops:
                    own = replace(workload, dtype=dtype), call.window, self._request.target
                    yield from ((entry, len(call.paths)) for entry in paged_forms(*own))
            return
        workload = share_of(call.name, workload, self._request.tp)
        place = f"{self._name}: in its layer {call.name}"
        for scheme, count in self._schemes[call].items():
            for entry in products(workload, scheme, self._request, place):
                yield entry, count

    def _chosen(self, recording: Recording) -> Recording:
        """A call on request is chosen by --layers, or by -op if the model has no other of that."""
        calls = {step: with_engine_forms(own) for step, own in recording.calls.items()}
        every = [call for own in calls.values() for call in own]
        names = dict.fromkeys(call.name for call in every if _is_product(call))
        for name in (wanted := _layer_names(self._request.layers)):
            if name not in names:
                raise ValueError(f"it has no layer {name!r}; it has {', '.join(names) or 'none'}")
        uncalled = {op.name for op in self._request.ops}
        uncalled -= {call.workload.op for call in every if not call.on_request}

        def is_chosen(call: Call) -> bool:
            if wanted and _is_product(call):
                return call.name in wanted
            return not call.on_request or call.workload.op in uncalled

        kept = {step: tuple(filter(is_chosen, own)) for step, own in calls.items()}
        if not any(recording.calls.values()):
            raise ValueError("; ".join(["it calls no tuned operator", *recording.notes]))
        return replace(recording, calls=kept)


def _is_product(call: Call) -> bool:
    return call.workload.op == "gemm"


def _layer_names(words: Sequence[str]) -> list[str]:
    names = (word.lower().replace("-", "_").removesuffix("_proj") for word in words)
    return [_LAYER_ALIASES.get(name, name) for name in names]


def _place(call: Call, words: Sequence[str]) -> int:
    return _layer_names(words).index(call.name) if words else 0


@lru_cache(8)
def _recording(config: str, is_preset: bool, dtype: str, tp: int) -> Recording:
    """Cached by the config's text, since a command may list a model for two targets."""
    if is_preset:
        return preset_recording(json.loads(config), dtype, tp)
    if not find_spec("transformers"):
        raise ValueError(f"only transformers can say what it calls; {INSTALL}")
    from tuner.workloads.models.recording import record

    return record(json.loads(config), dtype, tp)
