"""Grouped products and experts in TensorIR, and the elements that their kernels share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.options import OAI_SLOPE, ExpertsSpec
from tuner.ops.tir.blocks import block_buffer, compute, opaque_block, reduce
from tuner.ops.tir.expressions import activate, as_float, fp8_value
from tuner.ops.tir.parameters import operand_parameter, prim_func
from tuner.ops.weights.lowbit import declaration as lowbit
from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.ops.weights.sparse import declaration as sparse

Given = Mapping[str, Any]  # the parameters, by name


def parameters(
    op: Operator, workload: Workload, size_dtype: str = "int64", align: int | None = None
) -> tuple[Given, list[Any]]:
    """Declare the operands, and return them with the run-time sizes.

    A packed weight's shape has only its blocks, and so the inner size is whole blocks.
    """
    spec = ExpertsSpec.of(workload)
    sizes = {name: tirx.Var(name, size_dtype) for name in op.size_names}
    blocks = {
        name: (tirx.Var(f"{name}_blocks", size_dtype), tirx.Var(f"{name}_steps", size_dtype))
        for name in op.packable * spec.packed
    }
    if "gate_up" in blocks:
        sizes["inner"] = blocks["gate_up"][0] * (BLOCK_ROWS // spec.parts)
    operands = [
        replace(t, shape=(t.shape[0], *blocks[t.name], t.shape[-1])) if t.name in blocks else t
        for t in op.operands(workload.resized(sizes))
    ]
    return {t.name: operand_parameter(t, align) for t in operands}, [*sizes.values()]


class _Blocks:
    """One expert's part of a packed weight. It is read as a `Buffer` is."""

    def __init__(self, w: Any, expert: Any) -> None:
        self._w, self._expert = w, expert

    def __getitem__(self, place: tuple[Any, ...]) -> Any:
        return self._w[(self._expert, *place)]


def scale_place(expert: Any, row: Any, column: Any, spec: ExpertsSpec) -> tuple[Any, ...]:
    """Where the scale of an element is."""
    places = {"tensor": (), "row": (row,), "block": (row // BLOCK, column // BLOCK)}
    return expert, *places[spec.w_scale]


def unscaled(w: Any, expert: Any, row: Any, column: Any, spec: ExpertsSpec) -> Any:
    """An element in fp32, by its place in [E, N, K], before any scale of its own tensor."""
    if spec.low_bit:
        return lowbit.element(_Blocks(w, expert), row, column, spec.low_bit)
    if spec.sparse:
        return as_float(sparse.element(_Blocks(w, expert), row, column, spec.w_dtype))
    stored = w[expert, column, row] if spec.transposed else w[expert, row, column]
    return fp8_value(stored) if spec.w_dtype == "fp8" else as_float(stored)


def weight(given: Given, name: str, expert: Any, row: Any, column: Any, spec: ExpertsSpec) -> Any:
    """The same, with its scale."""
    value = unscaled(given[name], expert, row, column, spec)
    if spec.scaled:
        value *= given[f"{name}_scale"][scale_place(expert, row, column, spec)]
    return value


def biased(total: Any, given: Given, name: str, expert: Any, row: Any) -> Any:
    return total + as_float(given[name][expert, row]) if name in given else total


def gate_up_row(part: Any, j: Any, inner: Any, spec: ExpertsSpec) -> Any:
    """The row of the first weight that has the gate (0) or the up (1) of an inner value."""
    return j * 2 + part if spec.interleaved else part * inner + j


def mixed(part: Callable[[int], Any], spec: ExpertsSpec) -> Any:
    """An inner value, from its gate and any up. NaN stays NaN."""
    gate, up, limit = part(0), part(1) if spec.gated else None, T.float32(spec.limit)
    if spec.limit:
        gate = T.Select(gate > limit, limit, gate)
        up = T.Select(up > limit, limit, T.Select(up < -limit, -limit, up))
    if spec.activation == "swiglu_oai":
        return gate * T.sigmoid(gate * T.float32(OAI_SLOPE)) * (up + T.float32(1))
    if spec.activation == "relu2":
        gate = activate(gate, "relu") * activate(gate, "relu")
    else:
        gate = activate(gate, spec.activation)
    return gate if up is None else gate * up


def is_expert(number: Any, experts: Any) -> Any:
    return tirx.all(number >= 0, T.cast(number, "int64") < T.cast(experts, "int64"))


def _grouped_gemm(given: Given, spec: ExpertsSpec, m: Any, groups: Any, n: Any, k: Any) -> None:
    """A row is in the first group that ends after it."""
    group = block_buffer("int64", m)
    with T.serial(m) as i, opaque_block("group"):
        T.buffer_store(group, groups, [i])
        with T.serial(groups) as back, T.If(i < given["offsets"][groups - 1 - back]), T.Then():
            T.buffer_store(group, groups - 1 - back, [i])

    def own(i: Any) -> Any:
        return T.min(group[i], groups - 1)

    def term(i: Any, j: Any, r: Any) -> Any:
        return as_float(given["x"][i, r]) * weight(given, "w", own(i), j, r, spec)

    def result(i: Any, j: Any) -> Any:
        return T.Select(group[i] < groups, biased(sums[i, j], given, "bias", own(i), j), 0.0)

    sums = reduce("product", (m, n, k), term)
    compute("y", (m, n), result, given["y"])


def _moe(given: Given, spec: ExpertsSpec, *sizes: Any) -> None:
    (tokens, experts, k, hidden, inner), ids = sizes, given["ids"]

    def expert(i: Any, slot: Any) -> Any:
        return T.Select(is_expert(ids[i, slot], experts), ids[i, slot], 0)

    def first(i: Any, slot: Any, row: Any, r: Any) -> Any:
        own = weight(given, "gate_up", expert(i, slot), row, r, spec)
        return as_float(given["x"][i, r]) * own

    def value(i: Any, slot: Any, j: Any) -> Any:
        rows = [gate_up_row(part, j, inner, spec) for part in range(2)]
        own = expert(i, slot)
        return mixed(
            lambda at: biased(sums[i, slot, rows[at]], given, "gate_up_bias", own, rows[at]), spec
        )

    def second(i: Any, slot: Any, j: Any, r: Any) -> Any:
        return values[i, slot, r] * weight(given, "down", expert(i, slot), j, r, spec)

    def share(i: Any, j: Any, slot: Any) -> Any:
        own = biased(results[i, slot, j], given, "down_bias", expert(i, slot), j)
        return T.Select(is_expert(ids[i, slot], experts), own * given["weights"][i, slot], 0.0)

    sums = reduce("gate_up_product", (tokens, k, spec.parts * inner, hidden), first)
    values = compute("activation", (tokens, k, inner), value)
    results = reduce("down_product", (tokens, k, hidden, inner), second)
    totals = reduce("weighted_sum", (tokens, hidden, k), share)
    compute("y", (tokens, hidden), lambda i, j: totals[i, j], given["y"])


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    @prim_func
    def main() -> None:
        given, sizes = parameters(op, workload)
        (_moe if op.name == "moe" else _grouped_gemm)(given, ExpertsSpec.of(workload), *sizes)

    return main
