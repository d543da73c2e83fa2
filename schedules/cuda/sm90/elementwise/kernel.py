"""The elementwise operators: a thread loads all its vectors, and then computes and stores each."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator
from tuner.ops.elementwise.declaration import formula, signed
from tuner.ops.elementwise.op import Elementwise
from tuner.schedules.cuda.ptx import arithmetic, pdl, vectors
from tuner.schedules.cuda.ptx.memory import View, address, argument, size
from tuner.schedules.cuda.sm90.elementwise.config import HopperElementwiseConfig
from tuner.schedules.device import Device


def trace(config: HopperElementwiseConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    op, dtype, lanes = get_operator(workload.op), workload.dtype, vectors.lanes(workload.dtype)
    assert isinstance(op, Elementwise)
    shape, count = tuple(map(size, op.size_names)), config.vectors
    per_row = shape[-1] // lanes
    total = per_row * shape[0] if len(shape) == 2 else per_row

    def operand(name: str, handle: Any) -> Any:
        strides = (size(f"{name}_stride"), 1) if len(shape) == 2 and name != "out" else None
        return argument(name, handle, shape, dtype, strides)

    def place(tensor: Any, vector: Any) -> Any:
        if not tensor.strides:
            return address(View(tensor.data, (total, lanes), tensor.dtype), vector, 0)
        return address(tensor, T.truncdiv(vector, per_row), T.truncmod(vector, per_row) * lanes)

    @T.prim_func
    def main(a: T.float32) -> None:
        first = operand("first", first_)
        second = operand("second", second_)
        out = operand("out", out_)
        T.device_entry()
        block = T.cta_id([T.truncdiv(total - 1, config.threads * count) + 1])
        thread = T.thread_id([config.threads])
        start: T.int32 = block * (config.threads * count) + thread
        if config.early_start:
            pdl.wait()

        words, results = T.alloc_local((2 * count, 4), "uint32"), T.alloc_local((lanes,), "float32")
        for v in T.unroll(count):
            own = T.meta_var(start + v * config.threads)
            vectors.load(words, v, place(first, own), own < total)
            if len(op.tensors) == 2:
                vectors.load(words, count + v, place(second, own), own < total)
        if config.early_start:
            pdl.launch_dependents()
        for v in T.unroll(count):
            if start + v * config.threads < total:
                for i in T.unroll(lanes):
                    one: T.float32 = vectors.value(words, v, i, dtype)
                    other = T.meta_var(vectors.value(words, count + v, i, dtype))
                    results[i] = formula(workload, one, other, a, arithmetic.sigmoid)
                vectors.pack(words, v, results, dtype)
                vectors.store(place(out, start + v * config.threads), words, v)

    return pdl.launched(signed(op, main), config.early_start)
