"""A lowering that keeps register tiles off the heap.

TVM puts every buffer of 1 KB or more on the heap. LLVM must then store the accumulators at each
step of a loop that also prefetches.
"""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

_MOST_BYTES = 2048  # all the vector registers


def _kept(allocation: Any) -> Any:
    shape = allocation.buffer.shape
    sizes = (int(size) if isinstance(size, tirx.IntImm) else math.inf for size in shape)
    if math.prod(sizes) * allocation.buffer.dtype.itemsize > _MOST_BYTES:
        return allocation
    marks = {**allocation.annotations, "disable_lower_builtin": tirx.IntImm("bool", 1)}
    return tirx.AllocBuffer(allocation.buffer, marks)


@tirx.transform.prim_func_pass(opt_level=0)
def _keep_on_stack(func: tirx.PrimFunc, module: object, context: object) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, _kept)))


def pipeline() -> tuple[Any, ...]:
    usual, *finishing = PIPELINE_MAP["s_tir"]()
    return tvm.transform.Sequential([usual, _keep_on_stack]), *finishing
