"""A quantised GEMV against ggml's own, through ctypes.

GGML_LIBRARIES names a folder with libggml-base.so and the libggml-cpu-*.so of a SIMD build.
"""

import ctypes
import os
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import gguf
import torch

from tools.benchmark import cpu_race
from tuner.measure.operands import Operands
from tuner.ops.core.operator import Tolerance
from tuner.ops.quant_gemv.reference import format_of
from tuner.ops.weights.ggml.weight import QuantWeight

_CONTEXT_BYTES = 1 << 20


class _Settings(ctypes.Structure):
    _fields_: ClassVar = [("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]


@cache
def _libraries() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    """Load ggml's base library, and the CPU back end that scores highest on this machine."""
    folder = Path(os.environ.get("GGML_LIBRARIES", "")).absolute()
    if not (folder / "libggml-base.so").exists():
        raise ValueError(f"{folder} has no libggml-base.so; set GGML_LIBRARIES to ggml's folder")
    base = ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
    builds = (ctypes.CDLL(str(path)) for path in folder.glob("libggml-cpu-*.so"))
    return base, max(builds, key=lambda build: build.ggml_backend_score())


def _call(name: str, *arguments: Any) -> c_void_p:
    function = next(getattr(each, name) for each in _libraries() if hasattr(each, name))
    function.restype = c_void_p
    return c_void_p(function(*arguments))


@cache
def _backend(threads: int) -> c_void_p:
    """Start ggml's CPU back end with a lasting pool of threads, as llama.cpp does."""
    backend, settings = _call("ggml_backend_cpu_init"), ctypes.create_string_buffer(1024)
    _call("ggml_threadpool_params_init", settings, c_int(threads))
    _call("ggml_backend_cpu_set_threadpool", backend, _call("ggml_threadpool_new", settings))
    _call("ggml_backend_cpu_set_n_threads", backend, c_int(threads))
    return backend


def _product(data: Operands, raw: torch.Tensor, memory: c_void_p) -> Any:
    """Make a function that computes y from a weight in this kind of memory."""
    (m, n, k), x = data.workload.shape.values(), data.arguments[0]
    backend, kind = _backend(data.device.units), format_of(data.workload).name.upper()
    contexts = [_call("ggml_init", _Settings(_CONTEXT_BYTES, None, True)) for _ in range(2)]
    types = gguf.GGMLQuantizationType
    w, vector = (
        _call("ggml_new_tensor_2d", context, c_int(types[name]), c_int64(k), c_int64(rows))
        for context, name, rows in zip(contexts, (kind, "F32"), (n, m), strict=True)
    )
    result = _call("ggml_mul_mat", contexts[1], w, vector)
    graph = _call("ggml_new_graph", contexts[1])
    _call("ggml_build_forward_expand", graph, result)
    _call("ggml_backend_alloc_ctx_tensors_from_buft", contexts[0], memory)
    _call("ggml_backend_alloc_ctx_tensors", contexts[1], backend)
    for tensor, source in ((w, raw), (vector, x)):
        place = c_void_p(source.data_ptr()), c_size_t(0), c_size_t(source.nbytes)
        _call("ggml_backend_tensor_set", tensor, *place)
    values = (ctypes.c_float * (m * n)).from_address(_call("ggml_get_data", result).value or 0)
    y = torch.frombuffer(values, dtype=torch.float32)
    compute = _libraries()[0].ggml_backend_graph_compute
    return lambda: (compute(backend, graph), y.view(m, n))[1]


def _peers(data: Operands) -> dict[str, cpu_race.Turn]:
    (_, n, k), format = data.workload.shape.values(), format_of(data.workload).name
    raw = QuantWeight(data.arguments[1], n, k, format).to_bytes()
    copies = [_product(data, raw, _call("ggml_backend_cpu_buffer_type")) for _ in data.rotation]
    return {"ggml": lambda at: copies[at]()}


# ggml rounds x with one scale for 256 values, so the test data is not exact for it.
tune = cpu_race.against(_peers, Tolerance(0, 0.25))
