"""A GEMM's kernel with a declared epilogue, and with the declared operator's parameters."""

from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Expr

from tuner.ops import Workload
from tuner.ops.declared.nodes import Node
from tuner.schedules.cpu.simd import polynomials
from tuner.schedules.device import Device
from tuner.schedules.generic.cuda.machine import GpuArithmetic
from tuner.schedules.generic.lowering.arithmetic import Arithmetic
from tuner.schedules.generic.lowering.operands import number, sizes_of
from tuner.schedules.generic.product.space import epilogue_with
from tuner.schedules.knobs import Config


def trace(config: Config, workload: Workload, device: Device, template: Any) -> tirx.PrimFunc:
    graph, product = template.operator.graphs[workload.dtype], template.product(workload)
    numbers = {own.name: number(own) for own in graph.inputs if not own.shape}
    # The sizes are not known before the GEMM has declared its parameters.
    sizes = {Node("size", (), name, "int"): tirx.Var(name, "int64") for name, _ in graph.sizes}
    known = sizes | {node: value for _, node, value in numbers.values()}
    arithmetic = GpuArithmetic() if template.pipeline == "tirx" else Arithmetic()

    def compute(*values: Expr) -> Expr:
        loads = *product.accumulators, *product.operands
        return arithmetic.expression(
            product.epilogue, known | dict(zip(loads, values, strict=True))
        )

    gemm = template.gemm.trace(
        config, template.as_gemm(workload, epilogue_with(product, compute)), device
    )
    operands = (own for own, _ in product.operands.values())
    names = (own.name for own in (product.x, *product.weights, *operands, product.result))
    given = dict(zip(names, gemm.params, strict=True))
    found = sizes_of(graph, {name: list(buffer.shape) for name, buffer in given.items()})
    values = {var: found[node] for node, var in sizes.items()}
    body = tvm_ffi.structural_map(gemm.body, (tirx.Var, lambda var: values.get(var, var)))
    given |= {name: var for name, (var, _, _) in numbers.items()}
    parameters = [given[own.name] for own in (*graph.inputs, product.result)]
    function = tirx.PrimFunc(parameters, body, gemm.ret_type, gemm.attrs)
    return polynomials.expanded(function) if device.target == "cpu" else function
