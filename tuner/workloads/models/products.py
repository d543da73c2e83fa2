"""A model's product in the types and sparsities that its checkpoint or the flags give it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner.checkpoints.schemes import Quantization, Scheme
from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import FLOATS, LOW_PRECISION, find_dtype
from tuner.ops.gemm.options import BLOCK, mnk
from tuner.ops.quant_gemv.op import prefers_gemm
from tuner.ops.weights.ggml.formats import FORMATS, find_format
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS, parse_sparsity
from tuner.workloads.entries import Entry, Request
from tuner.workloads.models.calls import Call, Recording

_KEPT = ("lm_head", "embed_out", "router")  # as floats, when `patch` converts a model


def schemes_of(call: Call, request: Request, stored: Quantization) -> Counter[Scheme]:
    """Count a call's modules by their scheme. Flags overrule the checkpoint, but for its scales."""
    dtypes, sparsities = request.dtypes, request.sparsities
    if call.name in _KEPT and not (request.layers or request.ops):
        dtypes, sparsities = [own for own in dtypes if find_dtype(own) in FLOATS], []
    if not dtypes and [op.name for op in request.ops] == ["quant_gemv"]:
        dtypes = [request.options.get("w_dtype", "q4_k")]
    counts = Counter(dict.fromkeys(map(stored.scheme_for, dtypes), len(call.paths)))
    if not counts and call.name == "router":
        counts[Scheme()] = len(call.paths)
    counts = counts or Counter(map(stored.scheme_of, _checkpoint_paths(call)))
    patterns = list(map(parse_sparsity, sparsities))
    return Counter({
        replace(scheme, sparsity=name): count
        for scheme, count in counts.items()
        for name in patterns or [scheme.sparsity]
    })  # fmt: skip


def with_stored_experts(recording: Recording, request: Request, stored: Quantization) -> Recording:
    """A checkpoint's experts that `moe` does not take are listed as a product for each."""
    every = {call for calls in recording.calls.values() for call in calls}
    parts = {call for call in every if call.experts and call.workload.op == "gemm"}
    are_taken = {
        bool([*experts_in(call.workload, own)])
        for call in every
        if call.workload.op == "moe"
        for own in schemes_of(call, request, stored)
    }
    ops = {op.name for op in request.ops}
    lists_parts = (False in are_taken and not request.converts) or (ops and "moe" not in ops)

    def listed(calls: Sequence[Call]) -> Iterator[Call]:
        for call in calls:
            yield replace(call, on_request=False) if lists_parts and call in parts else call

    return replace(recording, calls={at: (*listed(own),) for at, own in recording.calls.items()})


def _checkpoint_paths(call: Call) -> Iterator[str]:
    """A checkpoint has a module for each expert, with its gate and its up apart."""
    if call.workload.op == "moe":  # Llama 4's is called by the block around its experts
        yield from (f"{path.removesuffix('.experts')}.experts.0.down_proj" for path in call.paths)
        return
    for path in call.stored or call.paths:
        yield re.sub(r"\.([a-z]+)(_up)?_proj$", r".0.\1_proj", path) if call.experts else path


def experts_in(workload: Workload, scheme: Scheme) -> Iterator[Entry]:
    """Yield what experts call once they are loaded or converted, if `moe` takes that scheme."""
    op, given = get_operator("moe"), dict[str, Any](workload.options)
    dtype = find_dtype(scheme.dtype) or scheme.dtype or workload.dtype
    if scheme.codes or dtype in LOW_PRECISION:
        w_scale = "block" if scheme.w_scale == "block" else "row"
        given |= scheme.options if scheme.codes else {"w_dtype": dtype, "w_scale": w_scale}
        dtype = workload.dtype
    elif implied := op.shorthand(dtype):
        dtype, given = "bf16" if workload.dtype == "fp32" else workload.dtype, given | {**implied}
    if "w_dtype" in given or scheme.sparsity != DENSE:
        given.pop("transposed", None)
    entry = Entry(op, workload.shape, dtype, given, scheme.sparsity)
    with suppress(ValueError):
        entry.workload("cpu")
        yield entry


def products(workload: Workload, scheme: Scheme, request: Request, place: str) -> Iterator[Entry]:
    """Yield a layer's product in a scheme, and the workload that quantises its x."""
    (m, _, k), shape, floats = mnk(workload), mnk(workload), workload.dtype
    if format := find_format(scheme.dtype):
        if flaw := FORMATS[format].flaw(k):
            request.refusals.append(f"{place}, {flaw}")
            return
        wanted = ggml_products(request, shape, floats, format, "bias" in workload.options)
        yield from (replace(entry, sparsity=scheme.sparsity) for entry in wanted)
        return
    dtype = find_dtype(scheme.dtype) or scheme.dtype or floats
    given: dict[str, Any] = {**workload.options, **scheme.options}
    if implied := get_operator("gemm").shorthand(dtype):
        dtype, given = "bf16" if floats == "fp32" else floats, given | {**implied}
    if dtype in LOW_PRECISION and not request.dtypes:
        given["out_dtype"] = floats
    yield Entry(get_operator("gemm"), shape, dtype, given, scheme.sparsity)
    if dtype in LOW_PRECISION:
        layout = request.options.get("x_scale", given.get("x_scale"))
        making: dict[str, Any] = {"scale": layout} if scheme.static or layout == "tensor" else {}
        if layout == "block":
            making = {"group_size": BLOCK}
        elif scheme.sparsity != DENSE and PATTERNS[scheme.sparsity].slides:
            making["lift"] = scheme.sparsity
        yield Entry(get_operator("quantize_rows"), (m, k), floats, {"out_dtype": dtype, **making})


def ggml_products(
    request: Request, shape: tuple[int, int, int], floats: str, format: str, has_bias: bool
) -> Iterator[Entry]:
    """Yield what a layer calls, and the GEMV too for any rows that are asked for."""
    options = {"w_dtype": format}
    is_gemm = prefers_gemm(shape[0], request.target, find_dtype(floats) != "fp32")
    if request.rows or not is_gemm:
        yield Entry(get_operator("quant_gemv"), shape, floats, options)
    if is_gemm:
        yield Entry(get_operator("gemm"), shape, floats, {**options, "bias": has_bias})
