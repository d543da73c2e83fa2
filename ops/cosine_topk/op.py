"""Nearest-neighbour search: for each query, the k vectors at the least cosine distance."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.ops.core.arguments import check_alike, check_like
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Operator, Tensors, Tolerance
from tuner.ops.core.workload import Workload

if TYPE_CHECKING:
    from torch import Generator, Tensor


MOST_CHOSEN = 128
MOST_ROWS = 2**31 - 2**16  # ids are int32, and a kernel's last tile reaches past the end


class CosineTopk(Operator):
    """Vectors come in rising order of distance; of two equals, the lower index is first."""

    name, aliases = "cosine_topk", ("cosine",)
    summary = "the k least of 1 - cos(queries[queries, dim], vectors[vectors, dim]), and where"
    size_names = ("queries", "vectors", "dim", "k")
    request_sizes = ("queries", "vectors")
    dtypes = FLOATS
    defaults = {
        "cuda": Defaults(
            "fp32", [(1200, 1024, 128, 10), (5000, 5000, 512, 10), (16, 100_000, 384, 10)]
        ),
        "cpu": Defaults("fp32", [(1200, 1024, 128, 10), (16, 20_000, 384, 10)]),
    }
    arguments = ("queries", "vectors")

    def flaw(self, workload: Workload) -> str | None:
        queries, vectors, _, k = workload.shape.values()
        if not 1 <= k <= min(vectors, MOST_CHOSEN):
            limits = f"from 1 to {MOST_CHOSEN}, and at most the {vectors} vectors"
            return f"k is {k}; it must be {limits}"
        if max(queries, vectors) > MOST_ROWS:
            return f"cosine_topk takes at most {MOST_ROWS:,} queries, and as many vectors"
        return None

    def call_options(self, workload: Workload) -> dict[str, object]:
        return {"k": workload.shape["k"]}

    def test_shapes(self, workload: Workload) -> list[Workload]:
        smallest = workload.resized({"queries": 1, "vectors": workload.shape["k"]})
        shapes = dict.fromkeys([*super().test_shapes(workload), smallest])
        return [w for w in shapes if w != workload]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        shape = workload.shape
        return tuple(Operand(n, (shape[n], shape["dim"]), workload.dtype) for n in self.arguments)

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        shape = workload.shape["queries"], workload.shape["k"]
        return Operand("distances", shape, "fp32"), Operand("ids", shape, "int32")

    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        from tuner.ops.cosine_topk.reference import distances_to, nearest

        _, ids = nearest(inputs[0], inputs[1], workload.shape["k"])
        return distances_to(inputs[0], inputs[1], ids), ids.double()

    def excusing_ties(
        self, workload: Workload, inputs: Tensors, outputs: Tensors, expected: Tensors
    ) -> Tensors:
        """A row's ids may be others, at nearly the same distances. Exact ties excuse nothing."""
        (distances, ids), (least, first) = outputs, expected
        rows = (ids != first).any(1).nonzero()[:, 0]
        if not len(rows):
            return expected
        from tuner.ops.cosine_topk.reference import distances_to

        own, last = ids[rows], workload.shape["vectors"] - 1
        gaps = (distances_to(inputs[0][rows], inputs[1], own.clamp(0, last)) - least[rows]).abs()
        ordered = (distances[rows].diff() > 0) | ((distances[rows].diff() == 0) & (own.diff() > 0))
        distinct = own.sort().values.diff() > 0
        excused = (ordered & distinct).all(1) & ((own >= 0) & (own <= last)).all(1)
        excused &= (gaps.amax(1) > 1e-12) & (gaps.amax(1) <= 2 * self.tolerance(workload).absolute)
        return least, first.index_put((rows[excused],), own[excused].double())

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        import torch

        queries, vectors = inputs
        limits = torch.finfo(vectors.dtype)
        for rows in inputs:
            rows.normal_(generator=generator)
            rows[3::64] *= limits.max / 8
            rows[4::64] *= limits.tiny * 8
            rows[5::64] = 0
            rows[6::64, -1], rows[7::64, 0] = math.nan, math.inf
        twins = vectors[2::7]  # ties, within tiles and between them
        twins.copy_(vectors[: len(twins)].clone())
        found = queries[1::16][: len(vectors)]
        found.copy_(vectors[len(vectors) - len(found) :])

    def tolerance(self, workload: Workload) -> Tolerance:
        return Tolerance(0, DTYPES["fp32"].epsilon * (8 + math.sqrt(workload.shape["dim"]) / 2))

    def flops(self, workload: Workload) -> int:
        queries, vectors, dim, _ = workload.shape.values()
        return 2 * queries * vectors * (dim + 2)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        queries, vectors = arguments
        (dtype, shape), (_, matrix) = map(check_alike, ({"queries": queries}, {"vectors": vectors}))
        check_like("vectors", vectors, "queries", queries, matrix)
        if not shape:
            raise ValueError("queries has shape (); it must be [..., dim]")
        if matrix[1:] != shape[-1:]:
            raise ValueError(
                f"vectors has shape {matrix}; it must be [N, {shape[-1]}] to match queries"
            )
        k = options["k"]
        assert isinstance(k, int)
        sizes = dict(zip(self.size_names, (math.prod(shape[:-1]), *matrix, k), strict=True))
        return Call(self.checked(sizes, dtype, {}), ((*shape[:-1], k),) * 2)
