"""The knobs of a declared operator's loops on a GPU."""

from dataclasses import dataclass

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.declared.graph import Graph
from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class ThreadsConfig(Config):
    threads_per_row: int = knob(*(2**power for power in range(2, 11)))  # in each block
    vectors: int = knob(1, 2, 4, 8)  # that each thread has in flight
    cluster: int = knob(1, 2, 4, 8)  # blocks that share a row's reductions
    resident: bool = knob(False, True)  # a row is read once, and stays in registers
    splits: int = knob(1, 16, 256)  # parts of each long reduction
    early_start: bool = knob(False, True)  # programmatic dependent launch

    @property
    def threads(self) -> int:
        return max(self.threads_per_row, 128)

    def span(self, graph: Graph) -> int:
        """The elements of a row that its threads work on at once."""
        return self.threads_per_row * self.cluster * self.vectors * lanes_of(graph)


def lanes_of(graph: Graph) -> int:
    """The elements in a vector: 16 bytes of fp32, or of 16 bits if any tensor has as few."""
    tensors = (own for own in (*graph.inputs, *graph.results) if own.shape)
    return 8 if any(DTYPES[own.dtype].itemsize <= 2 for own in tensors) else 4
