"""The elementwise operators: a thread loads all its vectors, and then computes and stores each."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload, get_operator
from tuner.ops.elementwise.declaration import parameters
from tuner.ops.elementwise.op import Elementwise
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT
from tuner.schedules.cuda.ptx import arithmetic, pdl, vectors
from tuner.schedules.cuda.ptx.memory import View, address
from tuner.schedules.cuda.signature import entry, size
from tuner.schedules.cuda.sm90.elementwise.config import ElementwiseConfig
from tuner.schedules.device import Device


def trace(config: ElementwiseConfig, workload: Workload, device: Device) -> PrimFunc:
    op, dtype, lanes = get_operator(workload.op), workload.dtype, vectors.lanes(workload.dtype)
    assert isinstance(op, Elementwise)
    shape, count = tuple(map(size, op.size_names)), config.vectors
    per_row = shape[-1] // lanes
    total = per_row * shape[0] if len(shape) == 2 else per_row

    def place(tensor: Buffer, vector: Expr) -> Expr:
        if not tensor.strides:
            return address(View(tensor.data, (total, lanes), tensor.dtype), vector, 0)
        return address(tensor, T.truncdiv(vector, per_row), T.truncmod(vector, per_row) * lanes)

    def load(given: dict[str, Buffer], words: Buffer, v: Expr, vector: Expr) -> None:
        for at, name in enumerate(op.tensors):
            vectors.load(words, at * count + v, place(given[name], vector), vector < total)

    def result(given: dict[str, Buffer | Expr], words: Buffer, v: Expr, i: Expr) -> Expr:
        loaded = (vectors.value(words, at * count + v, i, dtype) for at in range(len(op.tensors)))
        values = given | dict(zip(op.tensors, loaded, strict=True))
        return op.formula(workload, arithmetic.activate, *map(values.get, op.arguments))

    @T.prim_func
    def main() -> None:
        given = T.meta_var(parameters(op, dtype, shape, TMA_ALIGNMENT))
        T.device_entry()
        block = T.cta_id([T.truncdiv(total - 1, config.threads * count) + 1])
        thread = T.thread_id([config.threads])
        start: T.int32 = block * (config.threads * count) + thread
        if config.early_start:
            pdl.wait()

        words = T.alloc_local((len(op.tensors) * count, 4), "uint32")
        results = T.alloc_local((lanes,), "float32")
        for v in T.unroll(count):
            load(given, words, v, start + v * config.threads)
        if config.early_start:
            pdl.launch_dependents()
        for v in T.unroll(count):
            if start + v * config.threads < total:
                for i in T.unroll(lanes):
                    results[i] = result(given, words, v, i)
                vectors.pack(words, v, results, dtype)
                vectors.store(place(given["out"], start + v * config.threads), words, v)

    return entry(main, workload, config.early_start)
