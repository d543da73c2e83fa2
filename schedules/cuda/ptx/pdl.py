"""Programmatic dependent launch: a kernel starts while the one before it is still finishing.

Until `wait_for_previous`, the previous kernel may still be writing any operand, or reading the
output's memory. So before it a kernel may only set itself up and prefetch into L2, which returns
no data and cannot go stale.
"""

from collections.abc import Sequence

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator


def entry(
    main: tirx.PrimFunc, workload: Workload, early_start: bool, extras: Sequence[str] = ()
) -> tirx.PrimFunc:
    """A traced kernel, with its workload's signature and its way of launching."""
    return launched(get_operator(workload.op).signed(main, workload, extras), early_start)


def launched(kernel: tirx.PrimFunc, early_start: bool) -> tirx.PrimFunc:
    if not early_start:
        return kernel
    # TVM spells it so.
    return kernel.with_attr("tirx.kernel_launch_params", ["tirx.use_programtic_dependent_launch"])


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
