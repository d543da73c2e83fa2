"""Programmatic dependent launch: a kernel starts while the one before it is still finishing.

Until `wait`, the previous kernel may still be writing any operand, or reading the
output's memory. So before it a kernel may only set itself up and prefetch into L2, which returns
no data and cannot go stale.
"""

from tvm.script import tirx as T


@T.inline
def wait() -> None:
    """Wait for the previous kernel to finish. Every thread that reaches memory must call this."""
    T.ptx.griddepcontrol.wait()


@T.inline
def launch_dependents() -> None:
    """Let the next kernel start. One thread of a block calls this, after its last load is issued.

    The next kernel's prefetches then fill the gap in which memory would idle. Any earlier, they
    only compete with this kernel's own loads.
    """
    T.ptx.griddepcontrol.launch_dependents()


@T.inline
def wait_and_launch_dependents(early_start: bool) -> None:
    """With `early_start`, do both at once. This suits a successor that prefetches nothing."""
    if early_start:
        wait()
        launch_dependents()
