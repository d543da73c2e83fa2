"""`cp.async`: each thread copies 16 bytes to shared memory, and waits for its copies in groups."""

from tvm.ir import Expr
from tvm.script import tirx as T


def copy(to: Expr, source: Expr, is_inside: Expr) -> None:
    """Start a copy, or write zeros unless it `is_inside`."""
    size = T.Select(is_inside, T.uint32(16), T.uint32(0))
    T.evaluate(T.ptx["cp.async.cg.shared.global.L2::128B"](to, source, 16, size))


def commit() -> None:
    T.evaluate(T.ptx.cp.async_.commit_group())


def wait(pending: int) -> None:
    """Wait until at most so many groups are in flight, for every thread of the block."""
    T.evaluate(T.ptx.cp.async_.wait_group(pending))
    T.evaluate(T.cuda.cta_sync())
