"""`cp.async`: each thread copies a few bytes to shared memory, and waits for them in groups."""

from tvm.ir import Expr
from tvm.script import tirx as T


def copy(
    to: Expr, source: Expr, is_inside: Expr, nbytes: int = 16, only_if: Expr | None = None
) -> None:
    """Start a copy, or write zeros unless it `is_inside`. Only one of 16 bytes can pass L1 by."""
    size, cache = T.Select(is_inside, T.uint32(nbytes), T.uint32(0)), "cg" if nbytes == 16 else "ca"
    guard = {} if only_if is None else {"pred": only_if}  # a branch would cut a main loop in two
    T.evaluate(T.ptx[f"cp.async.{cache}.shared.global.L2::128B"](to, source, nbytes, size, **guard))


def commit() -> None:
    T.evaluate(T.ptx.cp.async_.commit_group())


def wait_for_own(pending: int) -> None:
    """Wait until at most so many of this thread's groups are in flight."""
    T.evaluate(T.ptx.cp.async_.wait_group(pending))


def wait(pending: int) -> None:
    """Likewise for every thread of the block."""
    wait_for_own(pending)
    T.evaluate(T.cuda.cta_sync())
