"""The workloads of a preset or a Hugging Face model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.ops import get_operator
from tuner.ops.core.dtypes import FLOATS, LOW_PRECISION, find_dtype
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.ggml.formats import FORMATS, find_format
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS, parse_sparsity
from tuner.search_db.records import REACH
from tuner.workloads.entries import DECODING_M, STANDARD_M, Entry, Request
from tuner.workloads.models import architectures, other_architectures
from tuner.workloads.models.architectures import FAMILIES, Architecture, Linear
from tuner.workloads.models.configs import Config, read_config
from tuner.workloads.models.presets import find_preset
from tuner.workloads.models.quantization import Quantization, Scheme, UnsupportedError, quantization

_DECODING_KEYS = tuple(4**power for power in range(8))  # each serves from half as many to twice
_SERVED_KEYS = (1024, 4096, 16384)  # of serving engines, whose caches have no padding on the left
_MOST_SEQUENCES = max(DECODING_M)  # that decoding is tuned for
_LAYER_ALIASES = {"gate+up": "gate_up", "gateup": "gate_up", "w13": "gate_up", "w2": "down"}


def entries(request: Request, name: str) -> Iterator[Entry]:
    preset = None if Path(name[:255]).exists() else find_preset(name)
    fields, suffix = preset or (read_config(name), None)
    config = Config(name, fields)
    request = replace(request, dtypes=request.dtypes or [suffix] * bool(suffix))  # type: ignore[list-item]
    known = config.model_type in FAMILIES
    model = (architectures if known else other_architectures).architecture(config, request.tp)
    if not known:
        request.notes.append(f"{name}: of a {config.model_type}, only linear layers are listed")
    elif not request.layers and not request.ops:
        if not model.windows:
            request.notes.append(f"{name}: its attention caps the scores, so none is listed")
        if not model.activation:
            request.notes.append(f"{name}: its activation is no SiLU or GELU, so none is listed")

    own = find_dtype(config.either("dtype", "torch_dtype"))
    own = own if own in FLOATS else get_operator("gemm").defaults[request.target].dtype
    floats = [kind for kind in map(find_dtype, request.dtypes) if kind in FLOATS] or [str(own)]
    listed = itertools.chain(
        _linear_entries(request, config, model, floats[0]),
        *(_other_entries(request, model, dtype) for dtype in floats),
    )
    ops = request.ops or (map(get_operator, ("gemm", "quant_gemv")) if request.layers else ())
    wanted = replace(request, ops=list(ops))
    yield from (replace(entry, origin=name) for entry in listed if wanted.wants(entry.op))


def _entry(op: str, shape: Sequence[int], dtype: str, **options: Any) -> Entry:
    return Entry(get_operator(op), shape, dtype, options)


def _chosen(request: Request, model: Architecture, name: str) -> list[Linear]:
    words = (word.lower().replace("-", "_").removesuffix("_proj") for word in request.layers)
    wanted = [_LAYER_ALIASES.get(word, word) for word in words]
    names = dict.fromkeys(layer.name for layer in model.linears)
    for word in wanted:
        if word not in names:
            raise ValueError(f"{name} has no layer {word!r}; it has {', '.join(names)}")
    return [layer for layer in model.linears if not wanted or layer.name in wanted]


def _schemes(request: Request, stored: Quantization, layer: Linear, depth: int) -> list[Scheme]:
    """Flags overrule the checkpoint, whose scales still hold for its own type."""
    dtypes = request.dtypes
    if not dtypes and [op.name for op in request.ops] == ["quant_gemv"]:
        dtypes = [request.options.get("w_dtype", "q4_k")]
    schemes = [
        stored.scheme if find_dtype(dtype) == stored.scheme.dtype is not None else Scheme(dtype)
        for dtype in dtypes
    ] or stored.schemes(layer, depth)
    patterns = list(map(parse_sparsity, request.sparsities))
    return [
        replace(each, sparsity=name) for each in schemes for name in patterns or [each.sparsity]
    ]


def _linear_entries(
    request: Request, config: Config, model: Architecture, float_dtype: str
) -> Iterator[Entry]:
    try:
        stored = quantization(config)
    except UnsupportedError:
        if not request.dtypes:
            raise
        stored = Quantization()
    for layer in _chosen(request, model, config.name):
        for scheme in _schemes(request, stored, layer, model.depth):
            format = find_format(scheme.dtype)
            if format and (flaw := FORMATS[format].flaw(layer.k)):
                request.refusals.append(f"{config.name}: in its layer {layer.name}, {flaw}")
                continue
            for tokens in request.rows or DECODING_M + STANDARD_M * (not format):
                shape = math.ceil(tokens * layer.share), layer.n, layer.k
                if format:
                    entry = _entry("quant_gemv", shape, float_dtype, w_dtype=format)
                    yield replace(entry, sparsity=scheme.sparsity)
                else:
                    yield from _products(shape, layer.bias, scheme, float_dtype, request)


def _products(
    shape: tuple[int, int, int], bias: bool, scheme: Scheme, float_dtype: str, request: Request
) -> Iterator[Entry]:
    """Yield a layer's GEMM, and the workload that quantises its x."""
    dtype = find_dtype(scheme.dtype) or scheme.dtype or float_dtype
    options: dict[str, Any] = {**scheme.options, "bias": bias}
    if dtype in LOW_PRECISION and not request.dtypes:
        options["out_dtype"] = float_dtype
    yield Entry(get_operator("gemm"), shape, dtype, options, scheme.sparsity)
    if dtype in LOW_PRECISION:
        layout, rows = request.options.get("x_scale", options.get("x_scale")), shape[::2]
        making: dict[str, Any] = {"scale": layout} if scheme.static or layout == "tensor" else {}
        if layout == "block":
            making = {"group_size": BLOCK}
        elif scheme.sparsity != DENSE and PATTERNS[scheme.sparsity].slides:
            making["lift"] = scheme.sparsity
        yield _entry("quantize_rows", rows, float_dtype, out_dtype=dtype, **making)


def _other_entries(request: Request, model: Architecture, dtype: str) -> Iterator[Entry]:
    if model.heads is None:
        return
    heads, kv_heads, dim = model.heads
    for m in request.rows or DECODING_M + STANDARD_M:
        for residual in (False, True):
            yield _entry("rms_norm", (m, model.hidden), dtype, residual=residual)
        for count in (heads, kv_heads) * model.head_norms:
            yield _entry("rms_norm", (m * count, dim), dtype)
        yield _entry("add", (m * model.hidden,), dtype)
        for layer in (layer for layer in model.linears if layer.name == "down"):
            rows = math.ceil(m * layer.share)
            if model.activation == "silu":
                yield _entry("swiglu", (rows, layer.k), dtype)
            elif model.activation:
                yield _entry("gelu", (rows * layer.k,), dtype, approximate=model.activation)
        if model.gating:
            experts, chosen, renormalize = model.gating
            yield _entry("topk_gating", (m, experts, chosen), dtype, renormalize=renormalize)
        for batch, queries, keys, masks in _attention_forms(model, m):
            shape = batch, heads, kv_heads, queries, keys, dim
            yield _entry("attention", shape, dtype, causal=True, **masks)


def _attention_forms(model: Architecture, m: int) -> Iterator[tuple[int, int, int, dict[str, Any]]]:
    """Yield the batch, queries, keys and options of each attention call on m tokens."""
    padded = {"kv_starts": True, "kv_lens": True}  # what `tuner.patch` gives for any mask
    prefills = [(batch, m // batch) for batch in DECODING_M if m // batch > 1]
    for window in model.windows:
        windowed = {"window": window} if window else {}
        for batch, length in prefills:
            if length // REACH <= model.positions:
                yield batch, length, length, padded | windowed
                if length // REACH < (window or math.inf):  # transformers gives no mask here
                    yield batch, length, length, {}
        if m > 1 and window:
            yield 1, m, m, windowed
        for keys in _DECODING_KEYS * (m <= _MOST_SEQUENCES):
            if keys // REACH <= min(model.positions, window or math.inf):
                yield m, 1, keys, padded | windowed
            if keys in _SERVED_KEYS:
                yield m, 1, keys, {"kv_lens": True} | windowed
