"""Programmatic dependent launch: a kernel starts while the one before it is still finishing.

Until `wait`, the previous kernel may still be writing any operand, or reading the
output's memory. So before it a kernel may only set itself up and prefetch into L2, which returns
no data and cannot go stale.
"""

from tvm.script import tirx as T


@T.inline
def wait() -> None:
    """Every thread calls this."""
    T.ptx.griddepcontrol.wait()


@T.inline
def launch_dependents() -> None:
    """One thread of each block is enough. It belongs after the block's last load has started.

    The next kernel's prefetches then fill the gap in which memory would idle. Any earlier, they
    only compete with this kernel's own loads.
    """
    T.ptx.griddepcontrol.launch_dependents()


@T.inline
def wait_and_launch_dependents(early_start: bool) -> None:
    """Both at once, for a kernel whose successor prefetches nothing."""
    if early_start:
        wait()
        launch_dependents()
