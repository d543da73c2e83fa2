"""The launch of a kernel whose threads may take all the registers that they can have."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm.ir import Expr
from tvm.script import tirx as T


@contextmanager
def launch(blocks: Expr, threads: int) -> Iterator[tuple[Expr, Expr]]:
    """Yield the numbers of the block and of the thread."""
    with T.attr({"tirx.device_entry": True}), T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1}):
        yield T.cta_id([blocks]), T.thread_id([threads])
