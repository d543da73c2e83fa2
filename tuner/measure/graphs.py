"""Capture CUDA graphs for timing, without emptying the cache as `torch.cuda.graph` does."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.cuda import CUDAGraph


@contextmanager
def capturing(sharing: CUDAGraph | None) -> Iterator[CUDAGraph]:
    """Record the current stream's work in a graph, whose temporaries lie in `sharing`'s memory."""
    graph = CUDAGraph()
    with ExitStack() as stack:
        if gc.isenabled():  # collecting a dead graph would spoil this one
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(sharing.pool() if sharing else None)
        stack.callback(graph.capture_end)  # a capture left open would fail all later work
        yield graph
