"""What the templates of `cosine_topk` have in common. Each kind of hardware has both algorithms."""

import math
from abc import abstractmethod

from tuner.ops import Workload
from tuner.ops.cosine_topk.tiling import Layout, Tiling
from tuner.schedules.device import Device
from tuner.schedules.template import C, GeneratedTemplate

# Streaming selects from each tile of scores while it is on the chip. The other stores the scores
# of some queries against all vectors, and then selects from those.
ALGORITHMS = ("streaming", "gemm")
_MOST_STORED_BYTES = 1 << 30


def insertions(k: int, vectors: float) -> float:
    """The expected insertions into a top-k list that sees so many vectors in random order."""
    return min(vectors, k * (1 + math.log(max(vectors / k, 1))))


class CosineTemplate(GeneratedTemplate[C]):
    op = "cosine_topk"

    def __init__(self, algorithm: str) -> None:
        self.name, self.stores_scores = f"{self.family}.cosine_{algorithm}", algorithm == "gemm"

    @abstractmethod
    def tiling(self, config: C, device: Device) -> Tiling: ...

    def layout(self, config: C, workload: Workload, device: Device) -> Layout:
        queries, vectors, _, k = workload.shape.values()
        return self.tiling(config, device).at(queries, vectors, k)

    def flaw(self, config: C, workload: Workload, device: Device) -> str | None:
        layout, parts = self.layout(config, workload, device), self.tiling(config, device).parts
        if 4 * (layout.words - layout.scores_at) > _MOST_STORED_BYTES:
            return "one tile of queries has over 1 GiB of scores"
        if parts > 1 and 4 * (layout.scores_at - layout.distances_at) > _MOST_STORED_BYTES:
            return "the parts' lists take over 1 GiB"
        return None

    def waste(self, config: C, workload: Workload, device: Device) -> str | None:
        layout, parts = self.layout(config, workload, device), self.tiling(config, device).parts
        if parts > layout.vector_tiles:
            return "some parts have no vectors"
        query_tiles = layout.chunk_tiles if self.stores_scores else layout.query_tiles  # at a time
        if parts > 1 and query_tiles * parts > 16 * device.units:
            return "the queries alone fill the device"
        return None

    def scratch_bytes(self, config: C, workload: Workload, device: Device) -> int | None:
        return 4 * int(self.layout(config, workload, device).words)

    def trace_arguments(self, config: C, workload: Workload, device: Device) -> tuple[object, ...]:
        return (self.tiling(config, device),)
