"""Products with low-bit weights, which a graph holds as bytes and a `packing`."""

from collections.abc import Sequence
from typing import Any

from tuner.frontend.graph.editor import Invocation
from tuner.ops.gemm.options import spec_of
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.ops.weights.lowbit.format import BLOCK_ROWS
from tuner.ops.weights.lowbit.weight import LowBitWeight


def is_low_bit(packing: str) -> bool:
    return packing.partition(" ")[0] in (LowBitWeight.kind, QuantWeight.kind)


def shared_format(products: Sequence[Invocation]) -> dict[str, Any]:
    """The options for one kernel on all these GEMMs' weights. It raises if there can be none."""
    workloads = [own.workload for own in products]
    format, *others = {spec_of(own).expanded for own in workloads}
    if others or (format and any(own.shape["n"] % BLOCK_ROWS for own in workloads)):
        raise ValueError("low-bit weights are joined only in one format, and in whole blocks")
    return format.options if format else {}
