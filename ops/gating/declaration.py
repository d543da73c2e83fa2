"""Top-k gating in TensorIR."""

from typing import Any

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Workload
from tuner.ops.gating.options import LEAST_TOTAL, MOST_EXPERTS, GatingSpec
from tuner.ops.tir.expressions import as_float, size_bits
from tuner.ops.tir.parameters import operand_parameters, size_vars

_LARGEST = 0x7F7FFFFF  # the bits of the largest fp32
ABSENT = 1 - 2**31  # the key of an expert that is taken, or is not there


def key_of(logit: Any) -> Any:
    """An int32 that orders as finite logits do. Both zeros are 0, and NaN is the least."""
    size = T.min(size_bits(logit), _LARGEST)
    signed = T.Select(T.reinterpret("int32", logit) < 0, -size, size)
    return T.Select(size_bits(logit) > 0x7F800000, -_LARGEST, signed)


def logit_of(key: Any) -> Any:
    return T.Select(key < 0, -T.reinterpret("float32", -key), T.reinterpret("float32", key))


@T.inline
def _keep_top_groups(keys: Any, count: Any, spec: GatingSpec) -> None:
    """Take the keys away from the experts of every other group."""
    scores = T.sblock_alloc_buffer((spec.groups,), "int32", scope="local")
    two = T.sblock_alloc_buffer((2,), "int32", scope="local")
    size = T.meta_var(count // spec.groups)
    for group in T.serial(spec.groups):
        two[0] = ABSENT
        two[1] = ABSENT
        for j in T.serial(size):
            two[1] = T.max(two[1], T.min(two[0], keys[group * size + j]))
            two[0] = T.max(two[0], keys[group * size + j])
        scores[group] = key_of(logit_of(two[0]) + logit_of(two[1])) if spec.bias else two[0]
    for group in T.serial(spec.groups):
        two[0] = 0  # its rank
        for other in T.serial(spec.groups):
            is_tied = T.meta_var(T.And(scores[other] == scores[group], other < group))
            two[0] += T.cast(T.Or(scores[other] > scores[group], is_tied), "int32")
        if two[0] >= spec.top_groups:
            for j in T.serial(size):
                keys[group * size + j] = ABSENT


def declare(op: Operator, workload: Workload) -> tirx.PrimFunc:
    """Each of k rounds takes the first expert with the largest key."""
    tokens, experts, k = sizes = size_vars(*op.size_names)
    spec = GatingSpec.of(workload)
    is_softmax = spec.scoring == "softmax"
    is_divided = not is_softmax or spec.bias  # whether `powers` are the scores themselves

    @T.prim_func(s_tir=True)
    def main() -> None:
        T.func_attr({"tirx.noalias": True})
        given = T.meta_var(operand_parameters(op, workload, sizes))
        logits, weights, ids = T.meta_var([given[name] for name in ("logits", "weights", "ids")])
        for i in T.serial(tokens):
            with T.sblock("token"):
                vi = T.axis.remap("S", [i])
                T.reads(logits[vi, 0:experts], *([given["bias"][0:experts]] if spec.bias else []))
                T.writes(weights[vi, 0:k], ids[vi, 0:k])
                keys = T.sblock_alloc_buffer((MOST_EXPERTS,), "int32", scope="local")
                powers = T.sblock_alloc_buffer((MOST_EXPERTS,), "float32", scope="local")
                best = T.sblock_alloc_buffer((2,), "int32", scope="local")  # a key and its expert
                total = T.sblock_alloc_buffer((1,), "float32", scope="local")
                count = T.meta_var(T.cast(experts, "int32"))
                best[0] = ABSENT
                for j in T.serial(count):
                    keys[j] = key_of(as_float(logits[vi, j]))
                    best[0] = T.max(best[0], keys[j])
                for j in T.serial(count):
                    if is_softmax:
                        powers[j] = T.exp(logit_of(keys[j]) - logit_of(best[0]))
                    else:
                        powers[j] = T.float32(1) / (T.float32(1) + T.exp(-logit_of(keys[j])))
                if spec.bias:
                    if is_softmax:
                        total[0] = T.float32(0)
                        for j in T.serial(count):
                            total[0] += powers[j]
                        for j in T.serial(count):
                            powers[j] /= total[0]
                    for j in T.serial(count):
                        keys[j] = key_of(powers[j] + given["bias"][j])
                if spec.groups > 1:
                    _keep_top_groups(keys, count, spec)
                if spec.bias or spec.groups > 1:
                    best[0] = ABSENT
                    for j in T.serial(count):
                        best[0] = T.max(best[0], keys[j])
                total[0] = T.float32((LEAST_TOTAL if spec.renormalize else 1) * is_divided)
                for rank in T.serial(k):
                    best[1] = MOST_EXPERTS
                    for j in T.serial(count):
                        best[1] = T.min(best[1], T.Select(keys[j] == best[0], j, MOST_EXPERTS))
                    ids[vi, rank] = best[1]
                    weights[vi, rank] = powers[best[1]]
                    if spec.renormalize:
                        total[0] += powers[best[1]]
                    keys[best[1]] = ABSENT
                    best[0] = ABSENT
                    for j in T.serial(count):
                        best[0] = T.max(best[0], keys[j])
                if not (spec.renormalize or is_divided):
                    for j in T.serial(count):
                        total[0] += powers[j]
                for rank in T.serial(k):
                    weights[vi, rank] /= total[0]
                    if spec.scale != 1:
                        weights[vi, rank] *= T.float32(spec.scale)

    return main
