"""Rotary position embeddings in TensorIR."""

from functools import partial
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.tir.blocks import compute
from tuner.ops.tir.expressions import as_float
from tuner.ops.tir.parameters import operand_parameters, prim_func, size_vars


def turned(
    workload: Workload, pairs: Any, x: Any, cos: Any, sin: Any, token: Any, head: Any, j: Any
) -> Any:
    if workload.options.get("interleaved"):
        is_first, pair, other = (j & 1) == 0, j // 2, j ^ 1
    else:
        is_first = j < pairs
        pair, other = T.Select(is_first, j, j - pairs), T.Select(is_first, j + pairs, j - pairs)
    own, across = as_float(x[token, head, j]), as_float(x[token, head, other])
    across *= as_float(sin[token, pair])
    value = own * as_float(cos[token, pair]) + T.Select(is_first, -across, across)
    return T.if_then_else(j < 2 * pairs, value, own)


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    *_, pairs = sizes = size_vars(*op.size_names)

    @prim_func
    def main() -> None:
        q, k, cos, sin, q_out, k_out = operand_parameters(op, workload, sizes).values()
        compute("q", q.shape, partial(turned, workload, pairs, q, cos, sin), q_out)
        compute("k", k.shape, partial(turned, workload, pairs, k, cos, sin), k_out)

    return main
