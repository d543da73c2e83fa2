"""A GEMM's kernel with a declared epilogue, and with the declared operator's parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.ir import Call, Expr, TensorLoad
from tvm.script import tirx as T

from tuner.ops import Workload
from tuner.ops.declared.nodes import ONE, Node, walk
from tuner.ops.weights.expanded import rows_in
from tuner.schedules.common import polynomials
from tuner.schedules.device import Device
from tuner.schedules.generic.cuda.arithmetic import GpuArithmetic
from tuner.schedules.generic.lowering.arithmetic import SCALAR_CALLS, Arithmetic
from tuner.schedules.generic.lowering.operands import number, sizes_of
from tuner.schedules.generic.product.space import epilogue_with
from tuner.schedules.knobs import Config

_MARK, _OUTSIDE = "declared_epilogue", "declared_value"


def trace(config: Config, workload: Workload, device: Device, template: Any) -> tirx.PrimFunc:
    graph = template.operator.graph(workload)
    product = template.operator.product(workload)
    assert product
    numbers = {own.name: number(own) for own in graph.inputs if not own.shape}
    # The GEMM's function may name only its own parameters, so calls stand for the others in it.
    types = {Node("size", (), name, "int"): "int64" for name, _ in graph.sizes}
    types |= {node: value.ty.dtype for _, node, value in numbers.values()}
    known = {
        node: T.call_pure_extern(dtype, _OUTSIDE, at)
        for at, (node, dtype) in enumerate(types.items())
    }

    def compute(arithmetic: Arithmetic, *values: Expr) -> Expr:
        loads = *product.accumulators, *product.operands
        return arithmetic.expression(
            product.epilogue, known | dict(zip(loads, values, strict=True))
        )

    # A schedule's block must be one store, so its epilogue is written out after scheduling.
    is_scheduled = template.pipeline != "tirx"
    finish = (
        partial(T.call_pure_extern, "float32", _MARK)
        if is_scheduled
        else partial(compute, GpuArithmetic())
    )
    gemm = template.gemm.trace(
        config,
        template.as_gemm(workload, epilogue_with(product.form(workload.shape), finish)),
        device,
    )
    names = [own.name for own in (*product.parameters, product.result)]
    given = dict(zip(names, gemm.params[: len(names)], strict=True))
    extras = gemm.params[len(names) :]  # that a sparse GEMM has beyond its operands
    shapes = {name: list(buffer.shape) for name, buffer in given.items()}
    for name in (own.name for own in product.weights if len(shapes[own.name]) > 2):  # packed
        shapes[name] = [shapes[name][0] * rows_in(len(shapes[name])), shapes[product.x.name][1]]
    found = sizes_of(graph, shapes)
    found |= {node: value for _, node, value in numbers.values()}
    body, write = gemm.body, lambda store: _Bound(compute).written_out(store)
    if device.target == "cpu":
        write = partial(_on_cpu, compute)
        body = tvm_ffi.structural_map(body, (tirx.For, write))
    body = tvm_ffi.structural_map(body, (tirx.BufferStore, write))
    body = tvm_ffi.structural_map(body, (Call, partial(_put_in, [found[own] for own in known])))
    if any(node.op in SCALAR_CALLS for node in walk(product.epilogue)):
        body = tvm_ffi.structural_map(body, (tirx.For, _unvectorized))
    for own in (own for own in graph.inputs if own.shape == (ONE,)):
        body, given[own.name] = _with_one_value(body, given[own.name])
    given |= {name: var for name, (var, _, _) in numbers.items()}
    parameters = [given[own.name] for own in (*graph.inputs, product.result)]
    function = tirx.PrimFunc([*parameters, *extras], body, gemm.ret_type, gemm.attrs)
    return polynomials.expanded(function) if device.target == "cpu" else function


class _Bound(Arithmetic):
    """It names each value, or the expression would double at every one that is used twice."""

    def __init__(self, compute: Callable[..., Expr]) -> None:
        self._compute = compute
        self._statements: list[tirx.Stmt] = []

    def written_out(self, store: tirx.BufferStore) -> tirx.Stmt:
        """The store with the epilogue in place of its mark, after the statements that it needs."""
        expanded = tvm_ffi.structural_map(store, (Call, self._expanded))
        needed, self._statements = self._statements, []
        return tirx.SeqStmt([*needed, expanded]) if needed else store

    def _expanded(self, call: Call) -> Expr:
        is_mark = _calls(call, _MARK)
        return self._compute(self, *map(self._operand, call.args[1:])) if is_mark else call

    def kept(self, value: Expr) -> Expr:
        var = tirx.Var("value", value.ty.dtype)
        self._statements.append(tirx.Bind(var, value))
        return var

    def _operand(self, value: Expr) -> Expr:
        """In a binding, TVM would read a bf16 as the integer that its bits spell."""
        if isinstance(value, tirx.Cast) and value.value.ty.dtype == "bfloat16":
            value = self.decoded(T.reinterpret("uint16", value.value), "bf16")
        return self.kept(value)


class _Stored(_Bound):
    """TVM's analyses put each value back in for its name, and a CPU's exp has 40 uses of its x.

    So a CPU keeps its values in arrays, with an element for each lane of any vectorised loop.
    """

    def __init__(self, compute: Callable[..., Expr], loop: tirx.For | None) -> None:
        super().__init__(compute)
        self._lane: Expr = 0 if loop is None else loop.loop_var
        self._lanes: Expr = 1 if loop is None else loop.extent
        self.arrays: list[tirx.Stmt] = []

    def kept(self, value: Expr) -> Expr:
        if value.ty.dtype != "float32":
            return super().kept(value)
        array = tirx.decl_buffer((self._lanes,), "float32", "value", scope="local")
        self.arrays.append(tirx.AllocBuffer(array))
        self._statements.append(tirx.BufferStore(array, value, [self._lane]))
        return array[self._lane]


def _calls(call: Call, name: str) -> bool:
    return bool(call.args) and getattr(call.args[0], "value", None) == name


def _put_in(values: Sequence[Expr], call: Call) -> Expr:
    return values[int(call.args[1])] if _calls(call, _OUTSIDE) else call


def _with_one_value(body: tirx.Stmt, vector: tirx.Buffer) -> tuple[tirx.Stmt, tirx.Buffer]:
    """Read a tensor of one value wherever this vector is read, and return that tensor too."""
    one = tirx.decl_buffer((1,), vector.dtype, vector.name, data_alignment=vector.dtype.bits // 8)

    def redirected(load: TensorLoad) -> Expr:
        return one[0] if load.source.same_as(vector) else load

    return tvm_ffi.structural_map(body, (TensorLoad, redirected)), one


def _on_cpu(compute: Callable[..., Expr], part: tirx.For | tirx.BufferStore) -> tirx.Stmt:
    """Write out the epilogues in a vectorised loop or in a store, after their arrays."""
    loop = part if isinstance(part, tirx.For) else None
    if loop is not None and loop.kind != tirx.ForKind.VECTORIZED:
        return part
    stored = _Stored(compute, loop)
    part = tvm_ffi.structural_map(part, (tirx.BufferStore, stored.written_out))
    return tirx.SeqStmt([*stored.arrays, part]) if stored.arrays else part


def _unvectorized(loop: tirx.For) -> tirx.For:
    """TVM would give a call of the C library a loop of its own, apart from the names it reads."""
    calls: list[Call] = []
    if loop.kind == tirx.ForKind.VECTORIZED:
        tvm_ffi.structural_map(loop.body, (Call, lambda call: calls.append(call) or call))  # type: ignore[func-returns-value]
    if not any(getattr(call.op, "name", "").endswith("call_pure_extern") for call in calls):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
