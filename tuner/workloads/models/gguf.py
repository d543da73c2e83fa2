"""The workloads of a GGUF file. Each matrix has its own shape and format."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from tuner.ops import get_operator
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.weights.ggml.formats import FORMATS
from tuner.workloads.entries import DECODING_M, STANDARD_M, Entry, Request
from tuner.workloads.models.model import Model, patched
from tuner.workloads.models.products import ggml_products

_GEMM, _QUANT_GEMV, _DEQUANTIZE = map(get_operator, ("gemm", "quant_gemv", "dequantize"))


def entries(request: Request, name: str) -> Iterator[Entry]:
    """An expert is a matrix too. `dequantize` is listed only if it is asked for."""
    from tuner.ops.weights.ggml import files as gguf_files

    if request.layers or request.tp > 1 or request.sparsities:
        raise ValueError("--layers, --tp and --sparsity are not for a GGUF file")
    tensors = gguf_files.entries(name)
    matrices = [entry for entry in tensors.values() if len(entry.shape) > 1]
    if not matrices:
        raise ValueError(f"{name} has no matrices")
    unsupported = defaultdict(list)
    for matrix in matrices:
        if matrix.kind not in (*FORMATS, *FLOATS):
            unsupported[matrix.kind.upper()].append(matrix.name)
    for kind, (first, *others) in unsupported.items():
        request.refusals.append(
            f"{name}: the format {kind} of {first}{f' and {len(others)} more' * bool(others)} is"
            f" not supported; these are: {', '.join(map(str.upper, FORMATS))}, F32, F16, BF16"
        )

    rows = request.rows or DECODING_M + STANDARD_M[request.target]
    layers = (
        (own.kind, own.shape[-2:], f"{own.name.removesuffix('weight')}bias" in tensors)
        for own in matrices
    )
    for kind, (n, k), has_bias in dict.fromkeys(layers):
        shapes = [(m, n, k) for m in rows] if n * k else []
        if kind in FLOATS and request.wants(_GEMM):
            yield from (Entry(_GEMM, shape, kind, origin=name) for shape in shapes)
        for dtype in (request.dtypes or [kind]) if kind in FORMATS else ():
            options = {"w_dtype": kind}
            if _QUANT_GEMV.shorthand(dtype) not in ({}, options):
                continue  # another format was asked for
            is_short = bool(_QUANT_GEMV.shorthand(dtype))
            floats = _QUANT_GEMV.defaults[request.target].dtype if is_short else dtype
            for shape in shapes:
                found = ggml_products(request, shape, floats, kind, has_bias)
                yield from (replace(own, origin=name) for own in found if request.wants(own.op))
            if shapes and _DEQUANTIZE in request.ops:
                yield Entry(_DEQUANTIZE, (n, k), dtype, options, origin=name)
    if not request.ops or {*request.ops} - {_GEMM, _QUANT_GEMV, _DEQUANTIZE}:
        yield from _between_matrices(request, name, rows)


def _between_matrices(request: Request, name: str, rows: Sequence[int]) -> Iterator[Entry]:
    """The norms, the activations and the attention of the model that `from_pretrained` makes."""
    if not find_spec("transformers"):
        return
    from tuner.checkpoints.ggufs import read_gguf

    try:
        config = read_gguf(Path(name).expanduser()).config
    except ValueError:  # it makes none of this file
        return
    floats = [own for own in request.dtypes if find_dtype(own) in FLOATS]
    found = patched(Model(replace(request, dtypes=floats), name, config), rows, request.target)
    yield from (entry for entry in found if entry.op is not _GEMM)
