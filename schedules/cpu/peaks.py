"""Two loops that do nothing else, and so measure a CPU's peak rates. They compute no operator."""

from collections.abc import Callable
from functools import cache

import torch
import tvm
from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.weights.prepacked.format import per_word
from tuner.schedules.cpu.simd import prefetch, words
from tuner.schedules.device import Device, vector_lanes, vector_registers
from tuner.schedules.toolchain import build
from tuner.schedules.toolchain.loader import load_kernel
from tuner.schedules.toolchain.scratch import scratch_folder

_STEPS = 1 << 20
_LINE, _AHEAD_LINES = 16, 128


def _loaded(function: tirx.PrimFunc, device: Device) -> Callable[..., object]:
    module = tvm.compile(function, build.cpu_target(device), tir_pipeline="stack").mod
    with scratch_folder() as folder:
        path = folder / "peak.so"
        path.write_bytes(build.linked(module))
        return load_kernel(path, "cpu")


@cache
def arithmetic(device: Device, dtype: str) -> tuple[Callable[[], object], int]:
    """Return a function of multiply-adds in registers on every thread, and its operation count."""
    lanes, count = vector_lanes(device), vector_registers(device) * 3 // 4
    wide, multiply_add = "int32" if dtype == "int8" else "float32", words.MULTIPLY_ADD[dtype]

    @T.prim_func(s_tir=True)
    def main(given_: T.handle, acc_: T.handle) -> None:
        T.func_attr({"tirx.noalias": True})
        given = T.match_buffer(given_, (_LINE, lanes), "int32")
        acc = T.match_buffer(acc_, (device.units, count, lanes), wide)
        for thread in T.parallel(device.units, annotations=words.imports(dtype)):
            own = T.alloc_buffer((count, lanes), wide)
            for i in T.unroll(count):
                for lane in T.vectorized(lanes):
                    own[i, lane] = acc[thread, i, lane]
            for step in T.serial(_STEPS):
                for i in T.unroll(count):
                    for lane in T.vectorized(lanes):
                        word = T.meta_var(given[step % _LINE, lane])
                        own[i, lane] = multiply_add(own[i, lane], word, word)
            for i in T.unroll(count):
                for lane in T.vectorized(lanes):
                    acc[thread, i, lane] = own[i, lane]

    kernel, given = _loaded(main, device), torch.rand(_LINE, lanes).add(1).view(torch.int32)
    acc = torch.zeros(device.units, count, lanes, dtype=getattr(torch, wide))
    return lambda: kernel(given, acc), 2 * per_word(dtype) * _STEPS * acc.numel()


@cache
def reading(device: Device) -> Callable[[torch.Tensor], object]:
    """Return a function that reads a contiguous tensor once, a part on each thread."""
    lines = tirx.Var("lines", "int64")

    @T.prim_func(s_tir=True)
    def main(data_: T.handle, acc_: T.handle) -> None:
        T.func_attr({"tirx.noalias": True})
        data = T.match_buffer(data_, (device.units, lines, _LINE), "int32")
        acc = T.match_buffer(acc_, (device.units, 2, _LINE), "int32")
        for thread in T.parallel(device.units):
            for line in T.serial(lines):
                T.evaluate(prefetch.hint(data[thread, line + _AHEAD_LINES, 0], level=1))
                for lane in T.vectorized(_LINE):
                    acc[thread, 0, lane] += data[thread, line, lane]

    kernel, acc = _loaded(main, device), torch.zeros(device.units, 2, _LINE, dtype=torch.int32)

    def read(tensor: torch.Tensor) -> object:
        raw, span = tensor.flatten().view(torch.uint8), device.units * _LINE * 4
        whole = raw[: len(raw) // span * span].view(torch.int32)
        return kernel(whole.view(device.units, -1, _LINE), acc)

    return read
